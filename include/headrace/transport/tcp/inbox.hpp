#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/core/bytes.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/seam/packing.hpp"
#include "headrace/transport/tcp/record.hpp"

namespace headrace::detail::tcp {

/// Cuts a rail's stream into records. Frames are parsed from a read-ahead buffer; a chunk's payload is
/// read straight into its destination, together with the start of whatever follows.
class Inbox {
 public:
  enum class Status : std::uint8_t { hungry, paused, malformed };

  /// Lists where the next bytes of the stream go.
  void gather(Vectors& vectors, bool expects_chunks) {
    vectors.clear();
    while (vectors.bytes < left_ && vectors.room() > 1) {
      const Piece piece = target_.at(offset_ + vectors.bytes, left_ - vectors.bytes);
      vectors.add(piece.data, piece.size);
    }
    in_place_ = vectors.bytes;
    if (in_place_ < left_) return;
    // Payload that lands in the buffer is copied twice, so read little while a chunk may be next.
    asked_ = missing_ + (expects_chunks ? cautious_ : read_ahead);
    vectors.add(buffer_.reserve(asked_), asked_);
  }

  /// The kernel filled the first `count` gathered bytes.
  template <class Sink>
  void advance(std::size_t count, Sink& sink) {
    const std::size_t placed = std::min(count, in_place_);
    if (placed != 0) fill(placed, sink);
    buffer_.commit(count - placed);
    if (count - placed == asked_) cautious_ = std::min(2 * cautious_, read_ahead);
  }

  template <class Sink>
  Status parse(Sink& sink) {
    missing_ = 0;
    while (!buffer_.empty()) {
      const Bytes held = buffer_.content();
      if (left_ != 0) {
        const Piece piece = target_.at(offset_, std::min(left_, held.size()));
        copy_bytes(piece.data, held.data(), piece.size);
        buffer_.consume(piece.size);
        staged_ += piece.size;
        fill(piece.size, sink);
        continue;
      }
      if (held.size() < frame_prefix) break;
      const auto mark = load<std::uint32_t>(held.data());
      const std::size_t length = mark & ~(chunk_mark | lent_mark);
      if ((mark & chunk_mark) != 0) {
        if (held.size() < chunk_header) break;
        lent_ = (mark & lent_mark) != 0;
        if (!begin_chunk(load<ChunkHeader>(held.data() + 4), length, sink)) return Status::paused;
        continue;
      }
      if (mark > lone_eager_limit) return Status::malformed;
      if (held.size() < frame_prefix + length) {
        missing_ = frame_prefix + length - held.size();
        break;
      }
      const Unpacked frames = unpack_frames(held, lone_eager_limit, sink);
      buffer_.consume(frames.bytes);
      if (frames.refused) return Status::paused;
    }
    return Status::hungry;
  }

  /// The rest of the chunk being read, if that is long enough to wait for. Otherwise zero.
  [[nodiscard]] std::size_t bulk_left() const noexcept { return left_ >= 128 * kib ? left_ : 0; }

  /// Whether a zero-copy chunk has ended since the last call.
  bool take_ack_due() noexcept { return std::exchange(ack_due_, false); }

  /// Chunk payload received, and the part of it that came through the buffer.
  [[nodiscard]] std::uint64_t payload() const noexcept { return payload_; }
  [[nodiscard]] std::uint64_t staged() const noexcept { return staged_; }

 private:
  static constexpr std::size_t read_ahead = 64 * kib;
  static constexpr std::size_t least_read = 256;

  template <class Sink>
  bool begin_chunk(ChunkHeader place, std::size_t length, Sink& sink) {
    target_ = sink.claim(place, length);
    if (!target_) return false;
    buffer_.consume(chunk_header);
    offset_ = 0;
    left_ = length;
    // Short chunks cost less to copy than to read one by one.
    if (length >= 8 * kib) cautious_ = least_read;
    return true;
  }

  template <class Sink>
  void fill(std::size_t count, Sink& sink) {
    offset_ += count;
    left_ -= count;
    payload_ += count;
    if (left_ != 0) return;
    ack_due_ |= lent_;
    sink.on_placed();
  }

  ByteQueue buffer_;
  ChunkTarget target_;  // of the chunk being read
  std::uint64_t offset_ = 0;
  std::size_t left_ = 0;
  std::size_t in_place_ = 0;  // of the gathered bytes
  std::size_t asked_ = 0;
  std::size_t missing_ = 0;  // of a frame that has begun
  std::size_t cautious_ = least_read;
  bool lent_ = false;
  bool ack_due_ = false;
  std::uint64_t payload_ = 0;
  std::uint64_t staged_ = 0;
};

}  // namespace headrace::detail::tcp
