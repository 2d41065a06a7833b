#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"

namespace headrace::detail::tcp {

/// Tracks the zero-copy sends whose memory the kernel still holds. Their notifications come late and in any
/// order. A written chunk can be released once every send up to its end has had its notification.
class ZeroCopySends {
 public:
  /// The limit keeps the 16-bit sequence numbers unambiguous.
  [[nodiscard]] bool full() const noexcept { return pending_.size() >= 4096; }
  [[nodiscard]] bool any_pending() const noexcept { return !pending_.empty(); }
  [[nodiscard]] std::uint16_t next_sequence() const noexcept { return static_cast<std::uint16_t>(sent()); }

  void on_sent(std::size_t bytes) {
    HEADRACE_ASSERT(!full(), "a zero-copy send is made only while it can have a sequence number");
    pending_.push({bytes, false});
  }

  void on_chunk_written() { chunk_ends_.push(sent()); }

  /// Returns the size of that send, or zero if it is not pending.
  std::size_t on_notification(std::uint16_t sequence) noexcept {
    const std::size_t index = static_cast<std::uint16_t>(sequence - completed_);
    if (index >= pending_.size()) return 0;
    pending_[index].notified = true;
    const std::size_t bytes = pending_[index].bytes;
    while (any_pending() && pending_.front().notified) {
      pending_.pop();
      ++completed_;
    }
    return bytes;
  }

  /// Removes the oldest written chunk and returns true, if the kernel has finished with it.
  bool pop_released_chunk() noexcept {
    if (chunk_ends_.empty() || chunk_ends_.front() > completed_) return false;
    chunk_ends_.pop();
    return true;
  }

 private:
  struct Send {
    std::size_t bytes = 0;
    bool notified = false;
  };

  [[nodiscard]] std::uint64_t sent() const noexcept { return completed_ + pending_.size(); }

  Fifo<Send> pending_;
  std::uint64_t completed_ = 0;
  /// For each written chunk, this holds the number of zero-copy sends up to its end.
  Fifo<std::uint64_t> chunk_ends_;
};

}  // namespace headrace::detail::tcp
