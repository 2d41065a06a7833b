#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "headrace/core/size.hpp"

namespace headrace::detail::tcp {

/// Decides from the kernel's reports when a rail's SEND_ZC should pause. No pause is for good: a copy may be
/// due to a packet capture, and locked memory comes back. Pauses are measured in the bytes that are copied.
class ZeroCopyPolicy {
 public:
  enum class State : std::uint8_t { active, short_of_memory, device_copies };

  [[nodiscard]] State state() const noexcept { return state_; }
  /// Tells whether the last verdict was that the device copies. It stands until a send is not copied.
  [[nodiscard]] bool device_copied() const noexcept { return copy_pause_ != 0; }

  /// The kernel also says `copied` of a send that took nothing, or that fitted in the previous packet. So
  /// only an unbroken run that is longer than any packet counts.
  void on_notification(std::size_t bytes, bool copied) noexcept {
    if (bytes == 0 || state_ == State::device_copies) return;
    state_ = State::active;
    copied_run_ = copied ? copied_run_ + bytes : 0;
    if (!copied) copy_pause_ = 0;
    if (copied_run_ < conclusive_run) return;
    copied_run_ = 0;
    copy_pause_ = std::clamp(2 * copy_pause_, first_copy_pause, longest_copy_pause);
    pause(State::device_copies, copy_pause_);
  }

  /// All of the user's processes share the limit, so this rail's next notification is not the only cure.
  void on_out_of_memory() noexcept { pause(State::short_of_memory, memory_pause); }

  void on_plain_send(std::size_t bytes) noexcept {
    pause_left_ -= std::min<std::uint64_t>(bytes, pause_left_);
    if (pause_left_ == 0) state_ = State::active;
  }

 private:
  static constexpr std::size_t conclusive_run = 768 * kib;
  static constexpr std::uint64_t memory_pause = 4 * mib;
  static constexpr std::uint64_t first_copy_pause = 1024 * mib;
  static constexpr std::uint64_t longest_copy_pause = 64 * first_copy_pause;

  void pause(State reason, std::uint64_t bytes) noexcept {
    state_ = reason;
    pause_left_ = bytes;
  }

  State state_ = State::active;
  std::size_t copied_run_ = 0;
  std::uint64_t pause_left_ = 0;
  /// This is the length of the last pause for a device that copies.
  std::uint64_t copy_pause_ = 0;
};

}  // namespace headrace::detail::tcp
