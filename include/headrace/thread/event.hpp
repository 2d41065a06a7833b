#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <cstdint>
#include <ctime>
#include <mutex>

#include "headrace/core/time.hpp"

namespace headrace::detail {

// These stand in for <linux/futex.h>. A liburing that was configured on older kernel headers, as
// conda-forge's is, defines one of that header's types itself.
inline constexpr int futex_private = 128;
inline constexpr int futex_wake_private = 1 | futex_private;
inline constexpr int futex_wait_bitset_private = 9 | futex_private;
inline constexpr std::uint32_t futex_bitset_match_any = 0xffff'ffff;

inline timespec to_timespec(Duration length) noexcept {
  return {length.count() / 1'000'000'000, length.count() % 1'000'000'000};
}

/// Waits until `done` holds, and gives false if the deadline, which may be `never`, came first.
template <class Done>
bool wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Instant deadline,
                Done done) {
  if (deadline != never)
    return done() ||
           (std::chrono::steady_clock::now() < deadline && changed.wait_until(lock, deadline, done));
  changed.wait(lock, done);
  return true;
}

/// Lets any threads wait for something that happens once. Unlike the standard's atomic wait, it has a
/// deadline. Setting it makes a system call only if a thread sleeps.
class Event {
 public:
  [[nodiscard]] bool is_set() const noexcept { return state_.load(std::memory_order_acquire) == State::set; }

  /// A waiter may destroy the event while this returns, since a wake needs only the address.
  void set() noexcept {
    if (set_without_waking()) wake();
  }

  /// Tells whether `wake` must follow.
  [[nodiscard]] bool set_without_waking() noexcept {
    return state_.exchange(State::set, std::memory_order_acq_rel) == State::awaited;
  }

  void wake() noexcept { ::syscall(SYS_futex, &state_, futex_wake_private, INT_MAX); }

  /// Gives false if the deadline came first.
  bool wait(Instant deadline = never) noexcept {
    const timespec limit = to_timespec(deadline.time_since_epoch());
    while (!is_set()) {
      if (deadline != never && std::chrono::steady_clock::now() >= deadline) return false;
      State seen = State::unset;
      state_.compare_exchange_strong(seen, State::awaited, std::memory_order_relaxed);
      ::syscall(SYS_futex, &state_, futex_wait_bitset_private, static_cast<std::uint32_t>(State::awaited),
                deadline != never ? &limit : nullptr, nullptr, futex_bitset_match_any);
    }
    return true;
  }

  /// No other thread may be using the event.
  void reset() noexcept { state_.store(State::unset, std::memory_order_relaxed); }

 private:
  enum class State : std::uint32_t { unset, awaited, set };

  std::atomic<State> state_{State::unset};
};

}  // namespace headrace::detail
