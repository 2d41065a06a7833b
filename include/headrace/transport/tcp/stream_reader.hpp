#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/transport/tcp/record.hpp"
#include "headrace/transport/tcp/socket_op.hpp"

namespace headrace::detail::tcp {

/// Cuts a rail's incoming stream into records, and does no I/O itself. Frames are parsed from a read-ahead
/// buffer. A chunk's payload is read straight into its destination, together with the start of what follows.
class StreamReader {
 public:
  enum class Status : std::uint8_t {
    needs_input,
    /// The sink has left a record for the next poll.
    paused,
    malformed,
  };

  /// Lists where the next bytes of the stream go.
  void gather(IoVectors& vectors, bool expects_chunks) {
    vectors.clear();
    while (vectors.bytes < chunk_left_ && vectors.room() > 1) {
      const Piece piece = target_.at(chunk_offset_ + vectors.bytes, chunk_left_ - vectors.bytes);
      vectors.add(piece.data, piece.size);
    }
    gathered_direct_ = vectors.bytes;
    if (gathered_direct_ < chunk_left_) return;
    // Payload that lands in the buffer is copied twice, so little is read while a chunk may be next.
    gathered_buffered_ = frame_missing_ + (expects_chunks ? read_ahead_ : max_read_ahead);
    vectors.add(buffer_.reserve(gathered_buffered_), gathered_buffered_);
  }

  /// Records that the kernel has filled the first `count` gathered bytes.
  template <class Sink>
  void advance(std::size_t count, Sink& sink) {
    const std::size_t direct = std::min(count, gathered_direct_);
    const std::size_t buffered = count - direct;
    HEADRACE_ASSERT(buffered <= gathered_buffered_, "a read fills no more than was gathered");
    if (direct != 0) advance_chunk(direct, sink);
    buffer_.commit(buffered);
    if (buffered == gathered_buffered_) read_ahead_ = std::min(2 * read_ahead_, max_read_ahead);
  }

  /// Delivers what the buffer holds.
  template <class Sink>
  Status parse(Sink& sink) {
    frame_missing_ = 0;
    while (!buffer_.empty()) {
      const Bytes input = buffer_.content();
      if (chunk_left_ != 0) {
        const Piece piece = target_.at(chunk_offset_, std::min(chunk_left_, input.size()));
        copy_bytes(piece.data, input.data(), piece.size);
        buffer_.consume(piece.size);
        staged_bytes_ += piece.size;
        advance_chunk(piece.size, sink);
        continue;
      }
      if (input.size() < frame_prefix) break;
      const auto length_and_flags = load<std::uint32_t>(input.data());
      const std::size_t length = record_length(length_and_flags);
      if ((length_and_flags & chunk_flag) != 0) {
        if (input.size() < chunk_header_size) break;
        chunk_is_zero_copy_ = (length_and_flags & zero_copy_flag) != 0;
        if (!begin_chunk(load<ChunkHeader>(input.data() + 4), length, sink)) return Status::paused;
        continue;
      }
      if (length_and_flags > idle_eager_limit) return Status::malformed;
      if (input.size() < frame_prefix + length) {
        frame_missing_ = frame_prefix + length - input.size();
        break;
      }
      const UnpackResult frames = unpack_frames(input, idle_eager_limit, sink);
      buffer_.consume(frames.bytes);
      if (frames.refused) return Status::paused;
    }
    return Status::needs_input;
  }

  [[nodiscard]] std::size_t chunk_left() const noexcept { return chunk_left_; }

  /// Returns what is left of the current chunk if that is long enough to wait for, and otherwise zero.
  [[nodiscard]] std::size_t bulk_left() const noexcept { return chunk_left_ >= 128 * kib ? chunk_left_ : 0; }

  /// Returns whether a zero-copy chunk has ended since `on_acknowledged`. Its sender waits for the ACK.
  [[nodiscard]] bool ack_due() const noexcept { return ack_due_; }
  void on_acknowledged() noexcept { ack_due_ = false; }

  /// These count the chunk payload that has been received, and the part of it that came through the buffer.
  [[nodiscard]] std::uint64_t payload_bytes() const noexcept { return payload_bytes_; }
  [[nodiscard]] std::uint64_t staged_bytes() const noexcept { return staged_bytes_; }

 private:
  static constexpr std::size_t min_read_ahead = 256;
  static constexpr std::size_t max_read_ahead = 64 * kib;

  template <class Sink>
  bool begin_chunk(ChunkHeader header, std::size_t length, Sink& sink) {
    target_ = sink.claim(header, length);
    if (!target_) return false;
    buffer_.consume(chunk_header_size);
    chunk_offset_ = 0;
    chunk_left_ = length;
    // Short chunks cost less to copy than to read one by one.
    if (length >= 8 * kib) read_ahead_ = min_read_ahead;
    return true;
  }

  template <class Sink>
  void advance_chunk(std::size_t count, Sink& sink) {
    HEADRACE_ASSERT(count <= chunk_left_, "no byte is placed past the end of its chunk");
    chunk_offset_ += count;
    chunk_left_ -= count;
    payload_bytes_ += count;
    if (chunk_left_ != 0) return;
    ack_due_ |= chunk_is_zero_copy_;
    sink.on_placed();
  }

  ByteQueue buffer_;
  /// These three describe the chunk that is being read.
  ChunkTarget target_;
  std::uint64_t chunk_offset_ = 0;
  std::size_t chunk_left_ = 0;
  /// The last `gather` listed this many bytes of the chunk's destination, and then this many of the buffer.
  std::size_t gathered_direct_ = 0;
  std::size_t gathered_buffered_ = 0;
  /// The frame at the start of the buffer lacks this many bytes.
  std::size_t frame_missing_ = 0;
  /// This applies while a chunk may be next.
  std::size_t read_ahead_ = min_read_ahead;
  bool chunk_is_zero_copy_ = false;
  bool ack_due_ = false;
  std::uint64_t payload_bytes_ = 0;
  std::uint64_t staged_bytes_ = 0;
};

}  // namespace headrace::detail::tcp
