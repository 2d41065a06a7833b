#pragma once

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <utility>

#include "headrace/core/time.hpp"

namespace headrace::detail::feed {

/// Runs `start`, so that the threads which it makes take none of the application's signals.
template <class Start>
auto without_signals(Start start) {
  struct Blocked {
    Blocked() noexcept {
      sigset_t all;
      ::sigfillset(&all);
      // A fault must still reach the application's handler.
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&all, fault);
      ::pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked() { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before{};
  } const blocked;
  return start();
}

/// Time that passes only while its thread runs. A process that was stopped, or starved of a core, must not
/// wake up and blame its peers for the silence.
class RunningClock {
 public:
  /// No turn of a progress thread sleeps longer.
  static constexpr Duration longest_sleep = std::chrono::milliseconds{100};

  [[nodiscard]] Instant now() const noexcept { return now_; }

  /// Gives the time that has passed.
  Duration advance() noexcept {
    const Instant real = std::chrono::steady_clock::now();
    const Duration passed = std::min<Duration>(real - std::exchange(real_, real), 2 * longest_sleep);
    now_ += passed;
    return passed;
  }

 private:
  Instant real_ = std::chrono::steady_clock::now();
  Instant now_ = real_;
};

}  // namespace headrace::detail::feed
