#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/transport/tcp/record.hpp"
#include "headrace/transport/tcp/socket_op.hpp"

namespace headrace::detail::tcp {

/// Holds what a rail has yet to write, and does no I/O itself. Frames are copied here, and go out at the next
/// chunk boundary. A chunk's payload stays in its source.
class StreamWriter {
 public:
  /// Frames are written once there are this many bytes of them, without waiting for the doorbell.
  static constexpr std::size_t burst_bytes = 256 * kib;

  /// Says how the gathered bytes are to be sent.
  struct SendMode {
    /// If this is set, they are all payload of one chunk, and may go by SEND_ZC from this memory.
    const Piece* zero_copy_source = nullptr;
    /// Such a payload, of this size, follows at once.
    std::size_t following = 0;
  };

  struct Progress {
    std::size_t chunks = 0;
    std::size_t payload_bytes = 0;
  };

  // Pages that are never written cost nothing, and growing later would allocate in the steady state.
  StreamWriter() { frames_.reserve(burst_bytes); }

  [[nodiscard]] bool empty() const noexcept { return frames_.empty() && parts_.empty(); }
  [[nodiscard]] std::size_t frame_bytes() const noexcept { return frames_.size(); }
  [[nodiscard]] std::size_t chunk_count() const noexcept { return chunk_count_; }
  [[nodiscard]] bool frames_are_next() const noexcept { return !frames_.empty() && !mid_chunk_; }

  void add_raw(ConstBytes bytes) { frames_.append(bytes); }

  void add(FrameHeader header, ConstBytes body) {
    std::byte* const record = frames_.reserve(frame_prefix + body.size());
    frames_.commit(frame_prefix + body.size());
    pack_frame(record, header, body);
  }

  void add(ChunkHeader header, const Piece& source, bool zero_copy = false) {
    HEADRACE_ASSERT(source.size <= max_chunk, "a chunk's length leaves the flag bits free");
    ChunkPart part{{}, chunk_header_size, true, source};
    store(part.header.data(),
          static_cast<std::uint32_t>(source.size) | chunk_flag | (zero_copy ? zero_copy_flag : 0));
    store(part.header.data() + 4, header);
    parts_.push(part);
    last_chunk_parts_ = 1;
    ++chunk_count_;
  }

  /// Adds a prefix of `source` to the chunk that has just been added, and returns its length.
  std::size_t extend(Piece source, bool zero_copy) {
    HEADRACE_ASSERT(last_chunk_parts_ < parts_.size() || (last_chunk_parts_ == parts_.size() && !mid_chunk_),
                    "a chunk is extended only before its header is written");
    std::byte* const header = parts_[parts_.size() - last_chunk_parts_].header.data();
    const auto length_and_flags = load<std::uint32_t>(header);
    source.size = std::min(source.size, max_chunk - record_length(length_and_flags));
    if (source.size == 0 || last_chunk_parts_ == max_chunk_parts) return 0;
    store(header,
          (length_and_flags + static_cast<std::uint32_t>(source.size)) | (zero_copy ? zero_copy_flag : 0));
    parts_.back().ends_chunk = false;
    parts_.push({{}, 0, true, source});
    ++last_chunk_parts_;
    return source.size;
  }

  /// Lists the next bytes of the stream, up to about `limit`. A payload of `min_zero_copy` bytes or more is
  /// listed alone, since the headers around it may move while the kernel holds a zero-copy send.
  SendMode gather(IoVectors& vectors, std::size_t min_zero_copy, std::size_t limit) {
    vectors.clear();
    bool frames_listed = false;
    for (std::size_t index = 0;; ++index) {
      const bool at_boundary = index == 0 ? !mid_chunk_ : parts_[index - 1].ends_chunk;
      if (at_boundary && !frames_listed) {
        vectors.add(frames_.content().data(), frames_.size());
        frames_listed = true;
      }
      if (index == parts_.size() || vectors.room() < 3 || vectors.bytes >= limit) return {};
      const ChunkPart& part = parts_[index];
      const std::size_t written = index == 0 ? part_written_ : 0;
      const bool zero_copy = part.source.size >= min_zero_copy;
      if (written < part.header_size) vectors.add(part.header.data() + written, part.header_size - written);
      if (zero_copy && vectors.bytes != 0) return {.following = part.source.size};
      const std::size_t payload_written = std::max(written, part.header_size) - part.header_size;
      vectors.add(part.source.data + payload_written, part.source.size - payload_written);
      if (zero_copy) return {.zero_copy_source = &part.source};
    }
  }

  /// Records that the kernel has taken the first `count` gathered bytes.
  Progress advance(std::size_t count) noexcept {
    Progress progress;
    while (mid_chunk_ && count != 0) advance_part(count, progress);
    const std::size_t of_frames = std::min(count, frames_.size());
    frames_.consume(of_frames);
    count -= of_frames;
    while (count != 0) advance_part(count, progress);
    return progress;
  }

 private:
  /// This bounds the memory that describes a queue of very short pieces.
  static constexpr std::size_t max_chunk_parts = 256;

  /// One contiguous piece of a chunk's payload. Only the first has the header in front of it.
  struct ChunkPart {
    std::array<std::byte, chunk_header_size> header{};
    std::size_t header_size = 0;
    bool ends_chunk = true;
    Piece source;
  };

  /// Takes from `count` the bytes that belong to the first part.
  void advance_part(std::size_t& count, Progress& progress) noexcept {
    HEADRACE_ASSERT(!parts_.empty(), "a write takes no more than was gathered");
    const std::size_t header_size = parts_.front().header_size;
    const std::size_t total = header_size + parts_.front().source.size;
    const std::size_t before = part_written_;
    part_written_ = std::min(total, before + count);
    count -= part_written_ - before;
    progress.payload_bytes += std::max(part_written_, header_size) - std::max(before, header_size);
    mid_chunk_ = true;
    if (part_written_ < total) return;
    part_written_ = 0;
    const bool ends_chunk = parts_.pop().ends_chunk;
    if (!ends_chunk) return;
    mid_chunk_ = false;
    --chunk_count_;
    ++progress.chunks;
  }

  ByteQueue frames_;
  Fifo<ChunkPart> parts_;
  /// This many bytes of the first part have been written, counting its header.
  std::size_t part_written_ = 0;
  /// A chunk is partly written, so frames must wait.
  bool mid_chunk_ = false;
  std::size_t chunk_count_ = 0;
  std::size_t last_chunk_parts_ = 0;
};

}  // namespace headrace::detail::tcp
