// The parts that the tools' figures rest on, and whose faults a healthy run would not show.
#include <algorithm>
#include <cstdint>
#include <iostream>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "../common/histogram.hpp"
#include "../common/layout.hpp"
#include "../common/pattern.hpp"
#include "../common/text.hpp"

namespace {

void expect(bool ok, const std::string& what) {
  if (!ok) throw std::logic_error("expected " + what);
}

std::string complaint(std::span<const std::byte> bytes, std::uint64_t message, std::size_t offset = 0) {
  try {
    bench::check_pattern(bytes, message, offset);
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void pattern_shows_every_wrong_byte() {
  for (std::size_t size = 1; size <= 110; ++size) {
    std::vector<std::byte> bytes(size);
    bench::fill_pattern(bytes, 7);
    expect(complaint(bytes, 7).empty(), "a whole message to pass");
    expect(!complaint(bytes, 8).empty(), "the message before to fail");
    for (std::size_t at = 0; at < size; ++at) {
      bytes[at] ^= std::byte{1};
      expect(complaint(bytes, 7).ends_with("at byte " + std::to_string(at)), "a flipped bit to be located");
      bytes[at] ^= std::byte{1};
    }
  }
}

void pattern_is_the_same_in_pieces() {
  std::vector<std::byte> bytes(203);
  const std::span whole{bytes};
  bench::fill_pattern(whole.first(72), 7);
  bench::fill_pattern(whole.subspan(72), 7, 72);
  expect(complaint(bytes, 7).empty(), "pieces to make the whole");
  expect(complaint(whole.subspan(104), 7, 104).empty(), "a piece to pass in its place");
  expect(complaint(whole.subspan(104), 7, 96).ends_with("at byte 96"), "a shifted piece to fail");
}

void pattern_may_be_cut_at_any_byte() {
  std::vector<std::byte> bytes(61);
  const std::span whole{bytes};
  for (std::size_t cut = 0; cut < bytes.size(); ++cut) {
    std::ranges::fill(bytes, std::byte{});
    bench::fill_pattern(whole.first(cut), 7);
    bench::fill_pattern(whole.subspan(cut), 7, cut);
    expect(complaint(bytes, 7).empty() && complaint(whole.subspan(cut), 7, cut).empty(), "any cut to pass");
    for (std::size_t at = cut; at < bytes.size(); ++at) {
      bytes[at] ^= std::byte{1};
      expect(complaint(whole.subspan(cut), 7, cut).ends_with("at byte " + std::to_string(at)),
             "a flipped bit after a cut to be located");
      bytes[at] ^= std::byte{1};
    }
  }
}

void layout_shuffles_each_side_in_its_own_way() {
  const bench::Layout source{1005, 10, bench::Side::source};
  const bench::Layout destination{1005, 10, bench::Side::destination};
  expect(source.pieces() == 101 && source.extent() == 1010 && source[100].size == 5, "a short last piece");
  std::set<std::size_t> places;
  std::size_t unmoved = 0;
  std::size_t alike = 0;
  for (std::size_t index = 0; index < source.pieces(); ++index) {
    const bench::Layout::Piece piece = source[index];
    expect(piece.in_message == index * 10 && piece.in_memory % 10 == 0 && piece.in_memory < 1010,
           "each piece in one of the places");
    places.insert(piece.in_memory);
    unmoved += piece.in_memory == piece.in_message ? 1U : 0U;
    alike += piece.in_memory == destination[index].in_memory ? 1U : 0U;
  }
  expect(places.size() == 101, "no two pieces in one place");
  expect(unmoved < 10 && alike < 10, "two different shuffles");
}

void histogram_gives_percentiles() {
  bench::Histogram histogram;
  for (std::uint64_t value = 1; value <= 1000; ++value) histogram.add(value);
  expect(histogram.percentile(0.5) == 500 && histogram.percentile(0.99) == 990, "exact small percentiles");

  for (const std::uint64_t value : {2047UL, 2048UL, 4095UL, 4096UL, 123'456'789UL, UINT64_MAX}) {
    histogram.clear();
    histogram.add(value);
    const std::uint64_t median = histogram.percentile(0.5);
    expect(median <= value && value - median <= value / 1000, std::to_string(value) + " within 0.1%");
  }
}

void a_peers_text_stays_text() {
  expect(bench::plain_text("a\x1b[2J\n\x7f\x9b") == "a?[2J???", "no control character");
  expect(bench::json_string("\"}\\\n\xff") == R"("\"}\\??")", "one valid JSON string");
}

}  // namespace

int main() {
  try {
    pattern_shows_every_wrong_byte();
    pattern_is_the_same_in_pieces();
    pattern_may_be_cut_at_any_byte();
    layout_shuffles_each_side_in_its_own_way();
    histogram_gives_percentiles();
    a_peers_text_stays_text();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
