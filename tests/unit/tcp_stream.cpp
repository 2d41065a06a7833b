#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "headrace/transport/tcp/stream_reader.hpp"
#include "headrace/transport/tcp/stream_writer.hpp"
#include "headrace/transport/tcp/zero_copy_sends.hpp"
#include "support/catch.hpp"

using namespace headrace::detail;
using namespace headrace::detail::tcp;

namespace {

struct Recorder {
  Segments target;
  std::vector<std::uint64_t> frames;
  std::size_t chunks = 0;

  bool on_frame(FrameHeader header, ConstBytes body) {
    frames.push_back(body.size() == header.control ? header.word : 0);
    return true;
  }
  [[nodiscard]] ChunkTarget claim(ChunkHeader header, std::size_t /*length*/) const {
    return {target, header.offset};
  }
  void on_placed() { ++chunks; }
};

/// Moves up to `limit` bytes between a flat run and the vectors, and gives the count.
std::size_t transfer(const IoVectors& vectors, std::byte* flat, std::size_t limit, bool into_vectors) {
  std::size_t done = 0;
  for (std::size_t index = 0; index < vectors.count && done < limit; ++index) {
    const iovec& item = vectors.items[index];
    const std::size_t size = std::min(item.iov_len, limit - done);
    if (into_vectors) {
      std::memcpy(item.iov_base, flat + done, size);
    } else {
      std::memcpy(flat + done, item.iov_base, size);
    }
    done += size;
  }
  return done;
}

}  // namespace

TEST_CASE("frames and chunks survive short writes and short reads at any byte") {
  const std::size_t longest_call = GENERATE(7U, 100U, 5000U);
  const std::size_t min_zero_copy = GENERATE(std::size_t{300}, std::numeric_limits<std::size_t>::max());
  std::mt19937_64 random{longest_call};
  std::vector<std::byte> source(60000);
  for (std::byte& value : source) value = static_cast<std::byte>(random());
  std::vector<std::byte> destination(source.size());
  Recorder sink;
  for (std::size_t at = 0; at < source.size(); at += 250)
    sink.target.append({&destination[at], 250, nullptr});

  StreamWriter writer;
  StreamReader reader;
  IoVectors vectors;
  std::vector<std::byte> wire(longest_call);
  std::vector<std::uint64_t> frames;
  std::size_t posted = 0;
  std::size_t chunks = 0;
  std::size_t written = 0;
  while (posted < source.size() || !writer.empty()) {
    if (posted < source.size() && writer.chunk_count() < 8) {
      const std::size_t size = std::min<std::size_t>(1 + random() % 900, source.size() - posted);
      writer.add(ChunkHeader{1, posted}, Piece{&source[posted], size, nullptr});
      writer.add(FrameHeader{size % 50, frames.emplace_back(++chunks)}, std::span{source}.first(size % 50));
      posted += size;
      for (auto pieces = random() % 4; pieces != 0 && posted < source.size(); --pieces) {
        const std::size_t more = std::min<std::size_t>(1 + random() % 500, source.size() - posted);
        posted += writer.extend(Piece{&source[posted], more, nullptr}, false);
      }
    }
    writer.gather(vectors, min_zero_copy, 4000);
    const std::size_t count = transfer(vectors, wire.data(), 1 + random() % longest_call, false);
    written += writer.advance(count).payload_bytes;
    for (std::size_t read = 0; read < count; reader.parse(sink)) {
      reader.gather(vectors, true);
      const std::size_t got = transfer(vectors, &wire[read], count - read, true);
      reader.advance(got, sink);
      read += got;
    }
  }
  CHECK(sink.frames == frames);
  CHECK(sink.chunks == chunks);
  CHECK(written == source.size());
  CHECK((destination == source));
}

TEST_CASE("a chunk takes a bounded number of pieces, however short they are") {
  std::byte source{};
  const Piece piece{&source, 1, nullptr};
  StreamWriter writer;
  writer.add(ChunkHeader{1, 0}, piece);
  std::size_t pieces = 1;
  while (writer.extend(piece, false) != 0) ++pieces;
  CHECK(pieces == 256);
}

TEST_CASE("an oversized frame is refused from its header alone") {
  StreamReader reader;
  Recorder sink;
  IoVectors vectors;
  reader.gather(vectors, false);
  store(static_cast<std::byte*>(vectors.items[0].iov_base), std::uint32_t{1} << 29);
  reader.advance(frame_prefix, sink);
  CHECK(reader.parse(sink) == StreamReader::Status::malformed);
}

TEST_CASE(
    "a zero-copy chunk is released only when every send up to it has had its notification, in whatever "
    "order") {
  ZeroCopySends sends;
  // This goes past the point where the sequence numbers wrap.
  for (int count = 0; count < 65535; ++count) {
    const std::uint16_t sequence = sends.next_sequence();
    sends.on_sent(1);
    sends.on_notification(sequence);
  }
  std::vector<std::uint16_t> sequences;
  for (const std::size_t bytes : {10U, 20U, 30U}) {
    sequences.push_back(sends.next_sequence());
    sends.on_sent(bytes);
    if (bytes != 10) sends.on_chunk_written();
  }
  CHECK(sends.on_notification(sequences[1]) == 20);
  CHECK_FALSE(sends.pop_released_chunk());
  CHECK(sends.on_notification(sequences[0]) == 10);
  CHECK(sends.pop_released_chunk());
  CHECK_FALSE(sends.pop_released_chunk());
  CHECK(sends.on_notification(sequences[0]) == 0);
  CHECK(sends.on_notification(sequences[2]) == 30);
  CHECK(sends.pop_released_chunk());
  CHECK_FALSE(sends.any_pending());
}
