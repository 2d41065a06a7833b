#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "headrace/core/size.hpp"
#include "headrace/core/time.hpp"

namespace headrace::detail::feed {

/// Decides whether a worker waits for a slot that has pages, rather than faulting in a new one.
///
/// Where each thread has its share of slots, the trainer is usually about to return one, and has only been
/// waiting for a core. So a wait is worth it, unless one has been in vain since a slot was last reused.
class SlotDemand {
 public:
  /// A smaller batch's memory is not worth a wait.
  static constexpr std::size_t min_awaited_size = mib;
  static constexpr Duration longest_wait = std::chrono::milliseconds{50};

  void set_threads(std::size_t threads) noexcept { threads_ = threads; }

  [[nodiscard]] bool should_wait(std::size_t slots_in_use) const noexcept {
    return state_ == State::steady && is_over_share(slots_in_use);
  }

  void on_slot_reused() noexcept { state_ = State::steady; }

  void on_new_slot(std::size_t slots_in_use) noexcept {
    if (is_over_share(slots_in_use)) state_ = State::growing;
  }

 private:
  /// With fewer, the workers idle while the trainer reads.
  static constexpr std::size_t slots_per_thread = 3;

  /// Demand is growing while the trainer keeps its batches, or lets its prefetch fill.
  enum class State : std::uint8_t { steady, growing };

  [[nodiscard]] bool is_over_share(std::size_t slots_in_use) const noexcept {
    return slots_in_use > slots_per_thread * threads_;
  }

  std::size_t threads_ = 1;
  State state_ = State::steady;
};

}  // namespace headrace::detail::feed
