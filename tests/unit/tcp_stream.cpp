#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "headrace/transport/tcp/inbox.hpp"
#include "headrace/transport/tcp/loans.hpp"
#include "headrace/transport/tcp/outbox.hpp"
#include "support/catch.hpp"

using namespace headrace::detail;
using namespace headrace::detail::tcp;

namespace {

struct Recorder {
  Segments target;
  std::vector<std::uint64_t> frames;
  std::size_t chunks = 0;

  bool on_frame(FrameHeader head, ConstBytes body) {
    frames.push_back(body.size() == head.control ? head.word : 0);
    return true;
  }
  [[nodiscard]] ChunkTarget claim(ChunkHeader place, std::size_t /*length*/) const {
    return {target, place.offset};
  }
  void on_placed() { ++chunks; }
};

/// Moves up to `limit` bytes between a flat run and the vectors, and gives the count.
std::size_t transfer(const Vectors& vectors, std::byte* flat, std::size_t limit, bool into_vectors) {
  std::size_t done = 0;
  for (std::size_t index = 0; index < vectors.count && done < limit; ++index) {
    const iovec& item = vectors.items[index];
    const std::size_t size = std::min(item.iov_len, limit - done);
    into_vectors ? std::memcpy(item.iov_base, flat + done, size)
                 : std::memcpy(flat + done, item.iov_base, size);
    done += size;
  }
  return done;
}

}  // namespace

TEST_CASE("frames and chunks survive short writes and short reads at any byte") {
  const std::size_t longest_call = GENERATE(7U, 100U, 5000U);
  const std::size_t least_in_place = GENERATE(std::size_t{300}, std::numeric_limits<std::size_t>::max());
  std::mt19937_64 random{longest_call};
  std::vector<std::byte> source(60000);
  for (std::byte& value : source) value = static_cast<std::byte>(random());
  std::vector<std::byte> destination(source.size());
  Recorder sink;
  for (std::size_t at = 0; at < source.size(); at += 250)
    sink.target.append({&destination[at], 250, nullptr});

  Outbox outbox;
  Inbox inbox;
  Vectors vectors;
  std::vector<std::byte> wire(longest_call);
  std::vector<std::uint64_t> frames;
  std::size_t posted = 0;
  std::size_t chunks = 0;
  std::size_t written = 0;
  while (posted < source.size() || !outbox.empty()) {
    if (posted < source.size() && outbox.chunk_count() < 8) {
      const std::size_t size = std::min<std::size_t>(1 + random() % 900, source.size() - posted);
      outbox.add(ChunkHeader{1, posted}, Piece{&source[posted], size, nullptr});
      outbox.add(FrameHeader{size % 50, frames.emplace_back(++chunks)}, std::span{source}.first(size % 50));
      posted += size;
      for (auto pieces = random() % 4; pieces != 0 && posted < source.size(); --pieces) {
        const std::size_t more = std::min<std::size_t>(1 + random() % 500, source.size() - posted);
        posted += outbox.extend(Piece{&source[posted], more, nullptr}, false);
      }
    }
    outbox.gather(vectors, least_in_place, 4000);
    const std::size_t count = transfer(vectors, wire.data(), 1 + random() % longest_call, false);
    written += outbox.advance(count).payload;
    for (std::size_t read = 0; read < count; inbox.parse(sink)) {
      inbox.gather(vectors, true);
      const std::size_t got = transfer(vectors, &wire[read], count - read, true);
      inbox.advance(got, sink);
      read += got;
    }
  }
  CHECK(sink.frames == frames);
  CHECK(sink.chunks == chunks);
  CHECK(written == source.size());
  CHECK((destination == source));
}

TEST_CASE("an oversized frame is refused from its header alone") {
  Inbox inbox;
  Recorder sink;
  Vectors vectors;
  inbox.gather(vectors, false);
  store(static_cast<std::byte*>(vectors.items[0].iov_base), std::uint32_t{1} << 29);
  inbox.advance(frame_prefix, sink);
  CHECK(inbox.parse(sink) == Inbox::Status::malformed);
}

TEST_CASE("a zero-copy chunk is free only when every loan up to it is back, in whatever order") {
  Loans loans;
  // Past the point where the serial numbers wrap.
  for (int count = 0; count < 65535; ++count) {
    const std::uint16_t serial = loans.next_serial();
    loans.lend(1);
    loans.give_back(serial);
  }
  std::vector<std::uint16_t> serials;
  for (const std::size_t bytes : {10U, 20U, 30U}) {
    serials.push_back(loans.next_serial());
    loans.lend(bytes);
    if (bytes != 10) loans.chunk_written();
  }
  CHECK(loans.give_back(serials[1]) == 20);
  CHECK_FALSE(loans.take_free_chunk());
  CHECK(loans.give_back(serials[0]) == 10);
  CHECK(loans.take_free_chunk());
  CHECK_FALSE(loans.take_free_chunk());
  CHECK(loans.give_back(serials[0]) == 0);
  CHECK(loans.give_back(serials[2]) == 30);
  CHECK(loans.take_free_chunk());
  CHECK_FALSE(loans.any());
}
