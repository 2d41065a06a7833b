#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "headrace/core/assert.hpp"
#include "headrace/memory/prepared_list.hpp"
#include "headrace/seam/rail.hpp"

// This file says what a channel asks of a rail whose NIC reads and writes the peer's memory with no help from
// the peer's CPU. The owner of a window opens it, and the initiator reads or writes it.
namespace headrace::detail {

/// Tells the peer's NIC how to reach one contiguous run of a window. It crosses the wire.
struct RemoteSegment {
  /// The segment ends at this offset in the window.
  std::uint64_t end = 0;
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  /// This is zero for host memory, and differs between GPUs.
  std::uint32_t device = 0;
};

/// Names a run that is contiguous at both ends.
struct DirectPiece {
  Piece local;
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  std::uint32_t device = 0;
};

/// Gives the buffer that a piece of device memory lies in.
inline Piece whole_block_of(const Piece& on_device) noexcept {
  return {on_device.block->bytes.data(), on_device.block->bytes.size(), on_device.block};
}

/// Walks through the pieces of one read or write.
class DirectCursor {
 public:
  DirectCursor() = default;
  /// Both must outlive the cursor, and the ranges must add up to the size of `local`.
  DirectCursor(const Segments& local, std::span<const ListRange> ranges) noexcept
      : local_{&local}, ranges_{ranges} {
    advance(0);
  }

  [[nodiscard]] bool done() const noexcept { return left_.size == 0; }
  /// Counts the bytes that have been passed.
  [[nodiscard]] std::uint64_t position() const noexcept { return position_; }
  [[nodiscard]] Piece next_local() const noexcept { return local_->at(position_, left_.size); }

  /// Gives the next piece. The segments must cover a window that all the ranges fit.
  [[nodiscard]] DirectPiece next(std::span<const RemoteSegment> window) const noexcept {
    const auto segment = std::ranges::partition_point(
        window, [&](const RemoteSegment& candidate) { return candidate.end <= left_.offset; });
    HEADRACE_ASSERT(!done() && segment != window.end(), "a range is checked before it is walked");
    const std::uint64_t start = segment == window.begin() ? 0 : (segment - 1)->end;
    return {local_->at(position_, std::min(left_.size, segment->end - left_.offset)),
            segment->address + (left_.offset - start), segment->key, segment->device};
  }

  /// Passes a prefix of the next piece. Ranges that follow each other in the window become one.
  void advance(std::uint64_t bytes) noexcept {
    position_ += bytes;
    left_ = {left_.offset + bytes, left_.size - bytes};
    if (!done()) return;
    for (; !ranges_.empty(); ranges_ = ranges_.subspan(1)) {
      if (done()) left_.offset = ranges_.front().offset;
      if (ranges_.front().offset != left_.offset + left_.size) break;
      left_.size += ranges_.front().size;
    }
  }

 private:
  const Segments* local_ = nullptr;
  /// This is the rest of the present range, and `ranges_` holds those that follow it.
  ListRange left_{0, 0};
  std::span<const ListRange> ranges_;
  std::uint64_t position_ = 0;
};

enum class DirectVerb : std::uint8_t { read, write };

/// Stands for the pieces that one call of `DirectPort::post` took. The channel owns it.
struct DirectBatch {};

/// The owner signals no withdrawal while the initiator has this many to answer.
inline constexpr std::size_t max_signalled_withdrawals = 15;

/// Gives one rail's direct access, in both directions. It goes with its rail. After that, nothing touches the
/// memory that it had opened or that was posted to it.
class DirectPort {
 public:
  /// Lets this rail's peer read the piece, and perhaps write it, until the window is closed. Device memory
  /// takes `route`. It fills in the address and the key, and throws to say why it cannot.
  virtual RemoteSegment open(std::uint64_t window, const Piece& piece, GpuRoute route, bool writable) = 0;
  /// After this, the NIC does not touch the window. An access by the peer fails its rail with
  /// `Errc::aborted`.
  virtual void close(std::uint64_t window) noexcept = 0;

  /// Tells the peer's NIC that the frame of this withdrawal is on its way. A frame may be stuck behind others
  /// while the peer does not poll, but this needs no credit.
  virtual void signal_withdrawal(std::uint32_t number) = 0;
  /// Gives the latest number that the peer has signalled. Call it before answering any withdrawal.
  virtual std::optional<std::uint32_t> latest_withdrawal() = 0;

  /// Starts as many of the next pieces as suit one batch, and advances the cursor past them. If that is any,
  /// the rail calls its sink's `on_batch_done` once they are in place. Batches end in any order. The local
  /// pieces of one are all on the host, or all on one GPU, for which the caller has found a route. The result
  /// is empty unless the next piece can never be taken, and then says why until the next call.
  virtual std::string_view post(DirectVerb verb, DirectCursor& cursor, std::span<const RemoteSegment> window,
                                DirectBatch& batch) = 0;
  [[nodiscard]] virtual std::uint64_t bytes_in_flight() const noexcept = 0;

 protected:
  ~DirectPort() = default;
};

/// The rail may have direct access.
template <class R>
concept DirectRail = Rail<R> && requires(R rail) {
  // The result is null if either end's device or release lacks it.
  { rail.direct_port() } -> std::same_as<DirectPort*>;
};

}  // namespace headrace::detail
