#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "headrace/packet/wire.hpp"
#include "headrace/transport/dpdk/transmitter.hpp"

namespace headrace::detail::dpdk {

/// Counts the external mbufs that point into each of a rail's chunks. The peer's acknowledgement does not
/// free a source: a second copy of some packet may still be in the driver's hands.
class Loans {
 public:
  [[nodiscard]] bool full() const noexcept { return posted_ - released_ == packet::max_chunks; }
  /// A chunk has arrived, and only the driver holds it.
  [[nodiscard]] bool overdue() const noexcept { return released_ != arrived_; }
  [[nodiscard]] bool all_arrived() const noexcept { return arrived_ == posted_; }

  void on_posted(bool lent) noexcept { slot(posted_++).lent = lent; }
  void on_arrived() noexcept { ++arrived_; }

  /// Null if the chunk is to be copied.
  Loan* count_of(std::uint64_t chunk) noexcept { return slot(chunk).lent ? &slot(chunk).count : nullptr; }

  /// True if the oldest chunk has arrived and is back.
  bool release() noexcept {
    if (!overdue() || !returned(slot(released_))) return false;
    ++released_;
    return true;
  }

  /// Gets everything back from the driver, unless its link is stalled and its queue cannot be restarted.
  void recall(Transmitter& transmitter) noexcept {
    const auto all_returned = [&] { return std::all_of(slots_->begin(), slots_->end(), returned); };
    if (!all_returned()) transmitter.drop_waiting();
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds{100};
    while (!all_returned() && std::chrono::steady_clock::now() < deadline) transmitter.reclaim();
    if (!all_returned()) transmitter.restart_queue();
    // The driver will still count in them some day.
    if (!all_returned()) static_cast<void>(slots_.release());  // NOLINT(bugprone-unused-return-value)
  }

 private:
  struct Slot {
    Loan count;
    bool lent = false;
  };

  static bool returned(const Slot& slot) noexcept { return slot.count.returned(); }
  Slot& slot(std::uint64_t chunk) noexcept { return (*slots_)[chunk % packet::max_chunks]; }

  using Slots = std::array<Slot, packet::max_chunks>;
  std::unique_ptr<Slots> slots_ = std::make_unique<Slots>();
  std::uint64_t posted_ = 0;
  std::uint64_t arrived_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace headrace::detail::dpdk
