#pragma once

#include <pthread.h>

#include <csignal>
#include <initializer_list>

namespace headrace::detail::feed {

/// Runs `start`, so that the threads which it makes take none of the application's signals.
template <class Start>
auto without_signals(Start start) {
  struct SignalBlocker {
    SignalBlocker() noexcept {
      sigset_t all;
      ::sigfillset(&all);
      // A fault must still reach the application's handler.
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&all, fault);
      ::pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    SignalBlocker(const SignalBlocker&) = delete;
    SignalBlocker& operator=(const SignalBlocker&) = delete;
    ~SignalBlocker() { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before{};
  } const blocker;
  return start();
}

}  // namespace headrace::detail::feed
