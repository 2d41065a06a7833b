#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "headrace/core/bytes.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/transport/seam.hpp"
#include "headrace/transport/tcp/record.hpp"

namespace headrace::detail::tcp {

/// What a rail has yet to write. Frames are copied here, and go out at the next chunk boundary.
class Outbox {
 public:
  /// How the gathered bytes are to be sent.
  struct Step {
    /// They are all payload of one chunk, and may go by SEND_ZC from this memory.
    const Piece* in_place = nullptr;
    /// Such a payload follows at once.
    bool more = false;
  };

  // Pages that are never written cost nothing, and growing later would allocate in the steady state.
  Outbox() { frames_.reserve(64 * kib); }

  [[nodiscard]] bool empty() const noexcept { return frames_.empty() && chunks_.empty(); }
  [[nodiscard]] std::size_t frame_bytes() const noexcept { return frames_.size(); }
  [[nodiscard]] std::size_t chunk_count() const noexcept { return chunks_.size(); }

  void add_raw(ConstBytes bytes) { frames_.append(bytes); }

  void add(FrameHead head, ConstBytes body) {
    std::byte* const record = frames_.reserve(header_size + body.size());
    store(record, static_cast<std::uint32_t>(body.size()));
    store(record + 4, head);
    copy_bytes(record + header_size, body.data(), body.size());
    frames_.commit(header_size + body.size());
  }

  void add(ChunkPlace place, const Piece& source, bool lent = false) {
    Chunk chunk{{}, source};
    store(chunk.header.data(), static_cast<std::uint32_t>(source.size) | chunk_mark | (lent ? lent_mark : 0));
    store(chunk.header.data() + 4, place);
    chunks_.push(chunk);
  }

  /// Lists the next bytes of the stream, up to about `limit`. A payload of `least_in_place` or more is
  /// listed alone, since the headers around it do not stay put for a zero-copy send.
  Step gather(Vectors& vectors, std::size_t least_in_place, std::size_t limit) {
    vectors.clear();
    for (std::size_t index = 0;; ++index) {
      if (index == (written_ == 0 ? 0 : 1)) vectors.add(frames_.content().data(), frames_.size());
      if (index == chunks_.size() || vectors.room() < 3 || vectors.bytes >= limit) return {};
      const Chunk& chunk = chunks_[index];
      const std::size_t skip = index == 0 ? written_ : 0;
      const bool alone = chunk.source.size >= least_in_place;
      if (skip < header_size) {
        vectors.add(chunk.header.data() + skip, header_size - skip);
        if (alone) return {.more = true};
      }
      const std::size_t done = std::max(skip, header_size) - header_size;
      vectors.add(chunk.source.data + done, chunk.source.size - done);
      if (alone) return {.in_place = &chunk.source};
    }
  }

  struct Progress {
    std::size_t chunks = 0;
    std::size_t payload = 0;
  };

  /// The kernel took the first `count` gathered bytes.
  Progress advance(std::size_t count) noexcept {
    Progress progress;
    if (written_ != 0) advance_chunk(count, progress);
    const std::size_t of_frames = std::min(count, frames_.size());
    frames_.consume(of_frames);
    count -= of_frames;
    while (count != 0) advance_chunk(count, progress);
    return progress;
  }

 private:
  struct Chunk {
    std::array<std::byte, header_size> header{};
    Piece source;
  };

  void advance_chunk(std::size_t& count, Progress& progress) noexcept {
    const std::size_t total = header_size + chunks_.front().source.size;
    const std::size_t before = written_;
    written_ = std::min(total, before + count);
    count -= written_ - before;
    progress.payload += std::max(written_, header_size) - std::max(before, header_size);
    if (written_ < total) return;
    chunks_.pop();
    written_ = 0;
    ++progress.chunks;
  }

  ByteQueue frames_;
  Fifo<Chunk> chunks_;
  std::size_t written_ = 0;  // of the first chunk's record
};

}  // namespace headrace::detail::tcp
