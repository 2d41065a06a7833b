// The parts that the tools' figures rest on, and whose faults a healthy run would not show.
#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "../common/histogram.hpp"
#include "../common/pattern.hpp"

namespace {

void expect(bool ok, const std::string& what) {
  if (!ok) throw std::logic_error("expected " + what);
}

std::string complaint(const std::vector<std::byte>& bytes, std::uint64_t message) {
  try {
    bench::check_pattern(bytes, message);
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void pattern_shows_every_wrong_byte() {
  for (std::size_t size = 1; size <= 40; ++size) {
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

}  // namespace

int main() {
  try {
    pattern_shows_every_wrong_byte();
    histogram_gives_percentiles();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
