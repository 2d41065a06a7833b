#pragma once

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <utility>

#include "headrace/core/callback.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/time.hpp"
#include "headrace/core/timer.hpp"

namespace headrace::detail {

class Poller;

/// Calls back, from a poll of the node, while a descriptor is ready. It must stop before the descriptor
/// is closed. The callback may destroy any watch.
class Watch {
 public:
  Watch(Poller& poller, Callback<std::uint32_t> callback) noexcept : poller_{poller}, callback_{callback} {}
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { stop(); }

  /// Starts to watch, or changes the events. Throws when the kernel has no room for it.
  void set(int fd, std::uint32_t events);
  void stop() noexcept;

 private:
  friend Poller;

  Poller& poller_;
  Callback<std::uint32_t> callback_;
  int fd_ = -1;
  std::uint32_t events_ = 0;
};

/// Puts all of a node's descriptors and timers behind one epoll descriptor. A node sleeps only here.
class Poller {
 public:
  Poller() {
    if (!epoll_ || !wake_fd_ || !alarm_fd_) throw system_failure("cannot create a node's descriptors");
    wake_watch_.set(wake_fd_.get(), EPOLLIN);
    alarm_watch_.set(alarm_fd_.get(), EPOLLIN);
  }

  [[nodiscard]] int fd() const noexcept { return epoll_.get(); }
  Timers& timers() noexcept { return timers_; }

  /// Runs the callbacks of ready descriptors and due timers, sleeping until `deadline` if there are
  /// none. Tells whether any ran.
  bool dispatch(Instant deadline = {}) {
    check_wanted_ = false;
    int milliseconds = 0;
    if (deadline != Instant{}) {
      set_alarm();
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - timers_.now());
      milliseconds =
          deadline == never ? -1 : static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 1 << 30));
    }
    const int count = ::epoll_wait(fd(), events_.data(), static_cast<int>(events_.size()), milliseconds);
    ready_ = std::span{events_}.first(static_cast<std::size_t>(std::max(count, 0)));
    bool any = false;
    for (const epoll_event& event : ready_) {
      const auto* const watch = static_cast<Watch*>(event.data.ptr);
      if (watch == nullptr) continue;
      any |= watch != &wake_watch_ && watch != &alarm_watch_;
      watch->callback_(event.events);
    }
    ready_ = {};
    const bool fired = timers_.fire();
    return fired || any;
  }

  /// Makes `fd` readable when the earliest timer is due.
  void set_alarm() noexcept {
    const Instant due = std::min(timers_.earliest(), sleep_limit_);
    sleep_limit_ = never;
    // An early alarm does no harm, so a timer that keeps moving later costs no system call.
    if (due >= alarm_) return;
    alarm_ = due;
    const std::int64_t nanoseconds = std::max<std::int64_t>(due.time_since_epoch().count(), 1);
    const itimerspec setting{{}, {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000}};
    ::timerfd_settime(alarm_fd_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
  }

  /// Ends the next sleep by then, for work that nothing would wake the node for. Unlike a timer, that is no
  /// event.
  void limit_sleep(Instant time) noexcept { sleep_limit_ = std::min(sleep_limit_, time); }

  /// Asks for a `dispatch` in this round, where it would otherwise come only now and then.
  void request_dispatch() noexcept { check_wanted_ = true; }
  [[nodiscard]] bool check_wanted() const noexcept { return check_wanted_; }

  /// Notes that the node waits for bulk payload. Unless the link is fast, spinning for it only burns the
  /// core.
  void await_bulk(bool awaited) noexcept { awaits_bulk_ = awaited; }
  [[nodiscard]] bool awaits_bulk() const noexcept { return awaits_bulk_; }

  /// Ends the current or the next sleep. Any thread may call it.
  void wake() noexcept {
    woken_.store(true, std::memory_order_release);
    ::eventfd_write(wake_fd_.get(), 1);
  }

  bool take_wake() noexcept {
    if (!woken_.load(std::memory_order_relaxed)) return false;
    return woken_.exchange(false, std::memory_order_acquire);
  }

 private:
  friend Watch;

  void on_wake(std::uint32_t /*events*/) noexcept {
    eventfd_t count = 0;
    ::eventfd_read(wake_fd_.get(), &count);
  }

  void on_alarm(std::uint32_t /*events*/) noexcept {
    std::uint64_t count = 0;
    if (::read(alarm_fd_.get(), &count, sizeof count) > 0) alarm_ = never;
  }

  Fd epoll_ = Fd::open([] { return ::epoll_create1(EPOLL_CLOEXEC); });
  Fd wake_fd_ = Fd::open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  Fd alarm_fd_ = Fd::open([] { return ::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK); });
  std::array<epoll_event, 64> events_{};
  /// These events are being dispatched.
  std::span<epoll_event> ready_;
  Timers timers_;
  Instant alarm_ = never;
  Instant sleep_limit_ = never;
  bool check_wanted_ = false;
  bool awaits_bulk_ = false;
  std::atomic<bool> woken_{false};
  Watch wake_watch_{*this, Callback<std::uint32_t>::to<&Poller::on_wake>(this)};
  Watch alarm_watch_{*this, Callback<std::uint32_t>::to<&Poller::on_alarm>(this)};
};

inline void Watch::set(int fd, std::uint32_t events) {
  if (fd != fd_) stop();
  if (fd == fd_ && events == events_) return;
  epoll_event event{events, {this}};
  if (::epoll_ctl(poller_.fd(), fd_ < 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event) != 0) {
    throw system_failure("cannot watch a descriptor");
  }
  fd_ = fd;
  events_ = events;
}

inline void Watch::stop() noexcept {
  if (fd_ < 0) return;
  ::epoll_ctl(poller_.fd(), EPOLL_CTL_DEL, fd_, nullptr);
  fd_ = -1;
  for (epoll_event& event : poller_.ready_) {
    if (event.data.ptr == this) event.data.ptr = nullptr;
  }
}

}  // namespace headrace::detail
