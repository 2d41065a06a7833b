#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/lockfree/queue.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <new>
#include <thread>

#include "headrace/core/cpu.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/size.hpp"
#include "headrace/thread/event.hpp"

namespace headrace::detail {

/// Holds a call that one thread asks another to make. The object must last until then.
struct Command {
  void (*run)(void* object);
  void* object;
};

/// Carries commands from any threads to one progress thread, in order, and wakes that only if it sleeps.
class Mailbox {
 public:
  Mailbox() {
    if (!wake_fd_) throw system_failure("cannot create an engine's descriptors");
  }

  /// Gives false once the thread has stopped. The command is queued even so.
  [[nodiscard]] bool post(Command command) noexcept {
    // The queue's nodes are reused, so room comes as the thread takes commands.
    while (!try_push(command)) std::this_thread::yield();
    full_fence();
    State seen = state_.load(std::memory_order_acquire);
    if (seen == State::asleep && state_.compare_exchange_strong(seen, State::awake))
      ::eventfd_write(wake_fd_.get(), 1);
    return seen != State::stopped;
  }

  // The rest are for the progress thread.

  bool take(Command& command) noexcept { return commands_.pop(command); }

  /// Returns when a command is waiting, `fd` is readable, or the deadline has come.
  void sleep(int fd, Instant deadline) noexcept {
    state_.store(State::asleep, std::memory_order_relaxed);
    full_fence();
    std::array<pollfd, 2> watched{{{wake_fd_.get(), POLLIN, 0}, {fd, POLLIN, 0}}};
    if (commands_.empty()) {
      const timespec left = to_timespec(std::max(deadline - std::chrono::steady_clock::now(), Duration{}));
      ::ppoll(watched.data(), watched.size(), deadline != never ? &left : nullptr, nullptr);
    }
    state_.store(State::awake, std::memory_order_relaxed);
    eventfd_t count = 0;
    if (watched[0].revents != 0) ::eventfd_read(wake_fd_.get(), &count);
  }

  /// Each command is either there to be taken after this, or its `post` gives false.
  void mark_stopped() noexcept {
    state_.store(State::stopped, std::memory_order_release);
    full_fence();
  }

 private:
  enum class State : std::uint8_t { awake, asleep, stopped };

  bool try_push(Command command) noexcept {
    try {
      return commands_.push(command);
    } catch (const std::bad_alloc&) {
      return false;
    }
  }

  boost::lockfree::queue<Command> commands_{256};
  alignas(cache_line) std::atomic<State> state_{State::awake};
  Fd wake_fd_ = Fd::open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
};

}  // namespace headrace::detail
