#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "headrace/core/assert.hpp"
#include "headrace/packet/wire.hpp"
#include "headrace/transport/dpdk/tx_queue.hpp"

namespace headrace::detail::dpdk {

/// Counts the external mbufs that point into each of a rail's chunks. The peer's acknowledgement alone does
/// not free a source, since the driver may still hold a second copy of some packet.
class MbufRefs {
 public:
  [[nodiscard]] bool full() const noexcept { return posted_ - released_ == packet::max_chunks; }
  /// Returns whether some chunk has been acknowledged, and only the driver still holds it.
  [[nodiscard]] bool awaits_driver() const noexcept { return released_ != acked_; }
  [[nodiscard]] bool all_acked() const noexcept { return acked_ == posted_; }

  void on_posted(bool zero_copy) noexcept {
    HEADRACE_ASSERT(!full() && is_free(slot(posted_)), "a chunk takes a slot that no mbuf counts in");
    slot(posted_).zero_copy = zero_copy;
    ++posted_;
  }

  void on_acked() noexcept {
    HEADRACE_ASSERT(!all_acked(), "only a posted chunk is acknowledged");
    ++acked_;
  }

  /// Returns null if the chunk is to be copied.
  MbufRefCount* count_of(std::uint64_t chunk) noexcept {
    HEADRACE_ASSERT(chunk >= acked_ && chunk < posted_, "only a chunk that is in flight is sent from");
    return slot(chunk).zero_copy ? &slot(chunk).count : nullptr;
  }

  /// Removes the oldest chunk and returns true, if it is acknowledged and the driver has finished with it.
  bool pop_released_chunk() noexcept {
    if (!awaits_driver() || !is_free(slot(released_))) return false;
    ++released_;
    return true;
  }

  /// Gets every mbuf back from the driver, unless its link is stalled and its queue cannot be restarted.
  void drain(TxQueue& tx_queue) noexcept {
    const auto all_free = [&] { return std::all_of(slots_->begin(), slots_->end(), is_free); };
    if (!all_free()) tx_queue.drop_pending();
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds{100};
    while (!all_free() && std::chrono::steady_clock::now() < deadline) tx_queue.reclaim();
    if (!all_free()) tx_queue.restart();
    // The counts are leaked, since the driver will still write to them some day.
    if (!all_free()) static_cast<void>(slots_.release());  // NOLINT(bugprone-unused-return-value)
  }

 private:
  struct Slot {
    MbufRefCount count;
    bool zero_copy = false;
  };

  static bool is_free(const Slot& slot) noexcept { return slot.count.all_freed(); }
  Slot& slot(std::uint64_t chunk) noexcept { return (*slots_)[chunk % packet::max_chunks]; }

  using Slots = std::array<Slot, packet::max_chunks>;
  std::unique_ptr<Slots> slots_ = std::make_unique<Slots>();
  std::uint64_t posted_ = 0;
  std::uint64_t acked_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace headrace::detail::dpdk
