#pragma once

#include <cstddef>
#include <limits>
#include <vector>

#include "headrace/core/callback.hpp"
#include "headrace/core/time.hpp"

namespace headrace::detail {

class Timer;

/// A heap of timers, and the clock that they run on.
class Timers {
 public:
  [[nodiscard]] Instant now() const noexcept {
    return virtual_now_ != nullptr ? *virtual_now_ : std::chrono::steady_clock::now();
  }

  /// For simulation: time is whatever `*now` holds.
  void use_virtual_time(const Instant* now) noexcept { virtual_now_ = now; }

  [[nodiscard]] Instant earliest() const noexcept;
  /// Fires what is due, and tells whether anything was.
  bool fire();

 private:
  friend Timer;

  void remove(Timer& timer) noexcept;
  void sift(std::size_t at) noexcept;
  void put(std::size_t at, Timer* timer) noexcept;

  std::vector<Timer*> heap_;
  const Instant* virtual_now_ = nullptr;
};

/// Calls back once, from a poll of the node. The callback may set or destroy the timer.
class Timer {
 public:
  Timer(Timers& timers, Callback<> callback) noexcept : timers_{timers}, callback_{callback} {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { stop(); }

  void set(Instant due) {
    due_ = due;
    if (!running()) {
      index_ = timers_.heap_.size();
      timers_.heap_.push_back(this);
    }
    timers_.sift(index_);
  }

  void set_in(Duration delay) { set(after(timers_.now(), delay)); }

  void stop() noexcept {
    if (running()) timers_.remove(*this);
  }

  [[nodiscard]] bool running() const noexcept { return index_ != stopped; }
  [[nodiscard]] Instant due() const noexcept { return running() ? due_ : never; }

 private:
  friend Timers;
  static constexpr std::size_t stopped = std::numeric_limits<std::size_t>::max();

  Timers& timers_;
  Callback<> callback_;
  Instant due_;
  std::size_t index_ = stopped;
};

inline Instant Timers::earliest() const noexcept { return heap_.empty() ? never : heap_.front()->due_; }

inline bool Timers::fire() {
  if (heap_.empty()) return false;
  const Instant time = now();
  bool fired = false;
  // Bounded, since a callback may set its timer in the past.
  for (std::size_t left = heap_.size(); left > 0 && earliest() <= time; --left) {
    Timer& timer = *heap_.front();
    remove(timer);
    timer.callback_();
    fired = true;
  }
  return fired;
}

inline void Timers::remove(Timer& timer) noexcept {
  const std::size_t at = timer.index_;
  put(at, heap_.back());
  heap_.pop_back();
  timer.index_ = Timer::stopped;
  if (at < heap_.size()) sift(at);
}

inline void Timers::sift(std::size_t at) noexcept {
  Timer* const moving = heap_[at];
  for (; at > 0 && moving->due_ < heap_[(at - 1) / 2]->due_; at = (at - 1) / 2) put(at, heap_[(at - 1) / 2]);
  for (std::size_t child = 2 * at + 1; child < heap_.size(); at = child, child = 2 * at + 1) {
    if (child + 1 < heap_.size() && heap_[child + 1]->due_ < heap_[child]->due_) ++child;
    if (heap_[child]->due_ >= moving->due_) break;
    put(at, heap_[child]);
  }
  put(at, moving);
}

inline void Timers::put(std::size_t at, Timer* timer) noexcept {
  heap_[at] = timer;
  timer->index_ = at;
}

}  // namespace headrace::detail
