#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "headrace/seam/packing.hpp"
#include "headrace/transport/shm/ring.hpp"
#include "support/catch.hpp"

using namespace headrace::detail;
using namespace headrace::detail::shm;

namespace {

struct Pair {
  std::vector<std::byte> ring = std::vector<std::byte>(ring_size);
  std::vector<std::byte> consumed = std::vector<std::byte>(8);
  RingWriter writer{ring.data(), consumed.data()};
  RingReader reader{ring.data(), consumed.data()};

  RingReader::Record next() {
    for (;;) {
      const RingReader::Record record = reader.peek();
      if (record.kind == RecordKind::none) return record;
      reader.pop(record);
      if (reader.should_publish()) reader.publish();
      if (record.kind != RecordKind::padding) return record;
    }
  }
};

}  // namespace

TEST_CASE("a ring that is filled and drained by turns delivers every record intact") {
  std::mt19937_64 random{4};
  Pair pair;
  std::uint64_t written = 0;
  std::uint64_t read = 0;
  std::size_t wrong = 0;
  for (int turn = 0; turn < 100; ++turn) {
    for (std::size_t size = 0; pair.writer.fits(size); size = random() % (turn % 2 == 0 ? 100 : max_body)) {
      const std::vector<std::byte> body(size, static_cast<std::byte>(written));
      pair.writer.write(RecordKind::frame, FrameHeader{written++, size}, body);
    }
    for (auto record = pair.next(); record.kind != RecordKind::none; record = pair.next(), ++read) {
      const auto header = load<FrameHeader>(record.header);
      const auto intact = std::count(record.body.begin(), record.body.end(), static_cast<std::byte>(read));
      wrong += header.control != read || header.word != static_cast<std::size_t>(intact);
    }
    REQUIRE(pair.writer.fits(max_body));
  }
  CHECK(wrong == 0);
  CHECK(read == written);
  CHECK(pair.writer.position() > 50 * ring_size);
}

TEST_CASE("payload that imitates the next lap's records is not taken for them") {
  Pair pair;
  std::vector<std::byte> body(max_body);
  for (std::size_t line = cache_line; line < max_body; line += cache_line) {
    store(&body[line - record_prefix], stamp_at(ring_size + line) | std::uint64_t{2} << 56);
  }
  pair.writer.write(RecordKind::frame, FrameHeader{}, body);
  REQUIRE(pair.next().body.size() == max_body);
  std::size_t phantoms = 0;
  while (pair.writer.position() < ring_size + max_body) {
    REQUIRE(pair.writer.fits(0));
    pair.writer.write(RecordKind::frame, FrameHeader{}, {});
    pair.next();
    phantoms += pair.reader.ready();
  }
  CHECK(phantoms == 0);
}

TEST_CASE("one-line frames never take old payload for a record, nor overrun the reader") {
  Pair pair;
  std::vector<std::byte> body(max_body);
  for (std::size_t line = cache_line; line < max_body; line += cache_line)
    store(&body[line - record_prefix], word_at(ring_size + line, RecordKind::frame, 0));
  pair.writer.write(RecordKind::frame, FrameHeader{}, body);
  REQUIRE(pair.next().body.size() == max_body);

  std::uint64_t written = 0;
  std::size_t quick = 0;
  const auto write = [&] {
    const bool went = pair.writer.write_line({1, written}, {});
    quick += went;
    if (!went && !pair.writer.fits(0)) return false;
    if (!went) pair.writer.write(RecordKind::frame, FrameHeader{1, written}, {});
    ++written;
    return true;
  };
  std::size_t phantoms = 0;
  while (pair.writer.position() < ring_size + max_body && write()) {
    REQUIRE(pair.reader.peek_line().kind == RecordKind::frame);
    pair.next();
    phantoms += pair.reader.ready();
  }
  CHECK(phantoms == 0);
  CHECK(quick > written / 2);

  std::uint64_t expected = written;
  while (write()) {
  }
  for (auto record = pair.next(); record.kind != RecordKind::none; record = pair.next())
    REQUIRE(load<FrameHeader>(record.header).word == expected++);
  CHECK(expected == written);
}

TEST_CASE("a batch is published only when it is closed, and then holds its frames in order") {
  struct Frames {
    std::uint64_t next = 0;
    bool on_frame(FrameHeader header, ConstBytes body) {
      const bool intact = header.word == next && body.size() == next % 200 &&
                          std::ranges::count(body, static_cast<std::byte>(next)) == std::ssize(body);
      next += intact;
      return intact;
    }
  } frames;
  Pair pair;
  for (std::uint64_t written = 0; pair.writer.position() < 3 * ring_size;) {
    REQUIRE(pair.writer.fits(max_batch));
    pair.writer.open_batch();
    while (
        pair.writer.add_to_batch({0, written}, std::vector(written % 200, static_cast<std::byte>(written))))
      ++written;
    REQUIRE(pair.next().kind == RecordKind::none);
    pair.writer.close_batch();
    const RingReader::Record batch = pair.next();
    REQUIRE(batch.kind == RecordKind::batch);
    REQUIRE(unpack_frames(batch.body.subspan(first_line_body), max_body, frames).bytes ==
            batch.body.size() - first_line_body);
    REQUIRE(frames.next == written);
  }
}

TEST_CASE("long payloads come whole, from the second line, however they were copied in") {
  std::mt19937_64 random{5};
  std::vector<std::byte> bytes(2 * max_payload);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  Pair pair;
  for (std::uint64_t number = 0; number < 2000; ++number) {
    const ConstBytes payload{&bytes[random() % max_payload], random() % (max_payload + 1)};
    REQUIRE(pair.writer.fits(first_line_body + payload.size()));
    pair.writer.write_long(RecordKind::long_frame, FrameHeader{0, number}, payload, number % 2 == 0);
    const RingReader::Record record = pair.next();
    REQUIRE(record.kind == RecordKind::long_frame);
    REQUIRE(load<FrameHeader>(record.header).word == number);
    REQUIRE(std::ranges::equal(record.body.subspan(first_line_body), payload));
    REQUIRE_FALSE(pair.reader.ready());
  }
}

TEST_CASE("a record that claims to pass the end of the ring is malformed") {
  Pair pair;
  store(pair.ring.data(), stamp_at(0) | std::uint64_t{ring_size} << 32 | std::uint64_t{2} << 56);
  CHECK(pair.reader.peek().kind == RecordKind::malformed);
}
