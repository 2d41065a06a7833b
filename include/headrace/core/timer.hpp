#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/callback.hpp"
#include "headrace/core/time.hpp"

namespace headrace::detail {

class Timer;

/// Holds a heap of timers, and the clock that they run on.
class Timers {
 public:
  [[nodiscard]] Instant now() const noexcept {
    return virtual_now_ != nullptr ? *virtual_now_ : std::chrono::steady_clock::now();
  }

  /// Makes the time whatever `*now` holds, for simulation.
  void use_virtual_time(const Instant* now) noexcept { virtual_now_ = now; }

  [[nodiscard]] Instant earliest() const noexcept;
  /// Fires what is due, and tells whether any of that was an event.
  bool fire();

 private:
  friend Timer;

  void remove(Timer& timer) noexcept;
  /// Moves the timer at this index up or down until the heap is in order.
  void sift(std::size_t at) noexcept;
  void place(std::size_t at, Timer* timer) noexcept;

  std::vector<Timer*> heap_;
  const Instant* virtual_now_ = nullptr;
};

/// Calls back once, from a poll of the node. The callback may set or destroy the timer.
class Timer {
 public:
  /// A `check` is no event by itself, so it ends nobody's `poll` with a timeout.
  enum class Kind : std::uint8_t { event, check };

  Timer(Timers& timers, Callback<> callback, Kind kind = Kind::event) noexcept
      : timers_{timers}, callback_{callback}, kind_{kind} {}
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
  Kind kind_;
  Instant due_;
  std::size_t index_ = stopped;
};

inline Instant Timers::earliest() const noexcept { return heap_.empty() ? never : heap_.front()->due_; }

inline bool Timers::fire() {
  if (heap_.empty()) return false;
  const Instant time = now();
  bool fired = false;
  // The loop is bounded, since a callback may set its timer in the past.
  for (std::size_t left = heap_.size(); left > 0 && earliest() <= time; --left) {
    Timer& timer = *heap_.front();
    remove(timer);
    fired |= timer.kind_ == Timer::Kind::event;
    timer.callback_();
  }
  return fired;
}

inline void Timers::remove(Timer& timer) noexcept {
  const std::size_t at = timer.index_;
  HEADRACE_ASSERT(at < heap_.size() && heap_[at] == &timer, "a running timer knows its place in the heap");
  place(at, heap_.back());
  heap_.pop_back();
  timer.index_ = Timer::stopped;
  if (at < heap_.size()) sift(at);
}

inline void Timers::sift(std::size_t at) noexcept {
  Timer* const moving = heap_[at];
  while (at > 0) {
    const std::size_t parent = (at - 1) / 2;
    if (heap_[parent]->due_ <= moving->due_) break;
    place(at, heap_[parent]);
    at = parent;
  }
  while (2 * at + 1 < heap_.size()) {
    std::size_t child = 2 * at + 1;
    if (child + 1 < heap_.size() && heap_[child + 1]->due_ < heap_[child]->due_) ++child;
    if (heap_[child]->due_ >= moving->due_) break;
    place(at, heap_[child]);
    at = child;
  }
  place(at, moving);
  HEADRACE_ASSERT(at == 0 || heap_[(at - 1) / 2]->due_ <= moving->due_, "no timer is due before its parent");
}

inline void Timers::place(std::size_t at, Timer* timer) noexcept {
  heap_[at] = timer;
  timer->index_ = at;
}

}  // namespace headrace::detail
