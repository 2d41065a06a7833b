#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <boost/lockfree/queue.hpp>
#include <boost/lockfree/spsc_queue.hpp>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>

#include "headrace/channel/node.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/feed/loader/step_result.hpp"
#include "headrace/feed/plan/histogram.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// Joins a loader's progress thread to its trainer with two lock-free queues. Results go out on one, and come
/// back on the other when they have been used. It lives until the last batch does.
class ResultQueue : public std::enable_shared_from_this<ResultQueue> {
 public:
  explicit ResultQueue(AnyNode& node) : node_{&node} {
    if (!event_) throw system_failure("cannot create a loader's descriptor");
  }

  // The progress thread calls these.

  /// Counts the results that the trainer has yet to take. The prefetch keeps that well under the capacity.
  [[nodiscard]] std::size_t depth() const noexcept { return static_cast<std::size_t>(pushed_ - popped_); }
  /// The trainer waits for a result, or found none when it last looked.
  [[nodiscard]] bool starving() const noexcept { return starving_ && depth() == 0; }

  /// Says whether the trainer waits now, or has waited since the last call.
  [[nodiscard]] bool trainer_has_waited() noexcept {
    const bool has_waited = has_waited_.exchange(false);
    return has_waited || waiting_since_.load() != never;
  }

  void push(std::unique_ptr<StepResult> result) noexcept {
    ++pushed_;
    [[maybe_unused]] const bool fits = ready_.push(result.release());
    HEADRACE_ASSERT(fits, "the prefetch keeps the queue from filling");
    wake_trainer();
  }

  void wake_trainer() noexcept { ::eventfd_write(event_.get(), 1); }

  template <class Take>
  void reclaim(Take take) {
    returned_.consume_all([&](StepResult* result) { take(std::unique_ptr<StepResult>{result}); });
  }

  /// Both the thread and the trainer must have stopped. `on_discard` sees each result that was never taken.
  /// From now on, used results destroy themselves.
  template <class OnDiscard>
  void close(OnDiscard on_discard) noexcept {
    ready_.consume_all([&](StepResult* result) {
      on_discard(*result);
      delete result;
    });
    {
      const std::lock_guard lock{wake_mutex_};
      node_ = nullptr;
    }
    destroy_returned();
    // A batch that is kept must not hold a descriptor.
    event_ = {};
  }

  // The trainer calls these.

  /// Gives the next result, which stays in the queue, or null.
  [[nodiscard]] const StepResult* front() noexcept {
    return ready_.read_available() != 0 ? ready_.front() : nullptr;
  }

  /// Waits for `front`, and gives null only at the deadline. It calls `before_sleep` each time that it
  /// blocks.
  template <class BeforeSleep>
  const StepResult* await(Instant deadline, BeforeSleep before_sleep) {
    fence_dropped();
    if (front() == nullptr) sleep(deadline, before_sleep);
    const StepResult* const result = front();
    if (result != nullptr) stop_waiting();
    return result;
  }

  void stop_waiting() noexcept { starving_ = false; }

  /// The trainer has taken a batch, and all its waiting since the one before was for that.
  void count_wait() noexcept {
    const Duration total{total_stall_.load()};
    const std::lock_guard lock{waits_mutex_};
    waits_.add(total - counted_stall_);
    counted_stall_ = total;
  }

  /// The result goes back to the progress thread when its last reference is dropped.
  BlockRef pop() {
    HEADRACE_ASSERT(front() != nullptr, "only a result that has come is taken");
    StepResult& result = *ready_.front();
    result.guard_against_forks();
    ready_.pop();
    result.queue = shared_from_this();
    result.dispose = &return_result;
    ++popped_;
    wake_progress_thread();
    return BlockRef{&result};
  }

  // Any thread may call these.

  /// Gives all the time that the trainer has waited. It may dip for a moment as a wait ends.
  [[nodiscard]] Duration total_stall(Instant now) const noexcept {
    const Duration before{total_stall_.load()};
    return before + (now - std::min(now, waiting_since_.load()));
  }

  [[nodiscard]] headrace::feed::Percentiles wait_times() noexcept {
    const std::lock_guard lock{waits_mutex_};
    return waits_.percentiles();
  }

  /// Gives false once the queue is closed.
  bool wake_progress_thread() noexcept {
    const std::lock_guard lock{wake_mutex_};
    if (node_ != nullptr) node_->wake();
    return node_ != nullptr;
  }

 private:
  template <class BeforeSleep>
  void sleep(Instant deadline, BeforeSleep& before_sleep) noexcept {
    const Instant start = std::chrono::steady_clock::now();
    waiting_since_ = start;
    has_waited_ = true;
    const bool was_starving = starving_.exchange(true);
    if (!was_starving) wake_progress_thread();
    Instant now = start;
    for (; front() == nullptr && now < deadline; now = std::chrono::steady_clock::now()) {
      before_sleep();
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(
          std::min<Duration>(deadline - now, std::chrono::hours{1}));
      pollfd event{event_.get(), POLLIN, 0};
      eventfd_t count = 0;
      if (::poll(&event, 1, static_cast<int>(left.count())) > 0) ::eventfd_read(event_.get(), &count);
      fence_dropped();
    }
    waiting_since_ = never;
    total_stall_ += (now - start).count();
  }

  static void return_result(Block& block) noexcept {
    auto& result = static_cast<StepResult&>(block);
    if (result.queue->fork_detector_.forked()) return;
    // The queue is taken out first, because once pushed, the result belongs to the progress thread again.
    const std::shared_ptr<ResultQueue> queue = std::move(result.queue);
    if (result.needs_fence && !result.fence) {
      queue->dropped_.push(&result);
      // The descriptor goes once the queue is closed.
      const std::lock_guard lock{queue->wake_mutex_};
      if (queue->node_ != nullptr) queue->wake_trainer();
    } else {
      queue->returned_.push(&result);
    }
    if (!queue->wake_progress_thread()) queue->destroy_returned();
  }

  enum class Fencing : std::uint8_t { done, stream_is_captured, failed };

  static Fencing try_fence(StepResult& result) noexcept {
    try {
      if (PinningRuntime* const runtime = find_pinning_runtime()) result.fence = runtime->record_all();
      return Fencing::done;
    } catch (const StreamIsCaptured&) {
      return Fencing::stream_is_captured;
    } catch (const std::exception&) {
      return Fencing::failed;
    }
  }

  /// Recording all streams' work spoils any graph that is being captured. A batch may be dropped during a
  /// capture, so its fence is recorded only when the trainer asks for another.
  void fence_dropped() noexcept {
    for (StepResult* result = nullptr; dropped_.pop(result);) {
      if (try_fence(*result) != Fencing::done) {
        dropped_.push(result);
        return;
      }
      returned_.push(result);
      wake_progress_thread();
    }
  }

  /// A stream may still read a batch that a capture kept from being fenced. So it waits for the next call,
  /// and is never freed if there is none.
  void destroy_returned() noexcept {
    for (StepResult* result = nullptr; dropped_.pop(result);) {
      if (try_fence(*result) == Fencing::stream_is_captured) {
        dropped_.push(result);
        break;
      }
      delete result;
    }
    returned_.consume_all([](StepResult* result) { delete result; });
  }

  boost::lockfree::spsc_queue<StepResult*> ready_{2 * max_prefetch};
  boost::lockfree::queue<StepResult*> returned_{64};
  /// These need a fence before they are returned.
  boost::lockfree::queue<StepResult*> dropped_{0};
  std::atomic<std::uint64_t> pushed_{0};
  std::atomic<std::uint64_t> popped_{0};
  std::atomic<bool> starving_{false};
  std::atomic<bool> has_waited_{false};
  std::atomic<Instant> waiting_since_{never};
  std::atomic<Duration::rep> total_stall_{0};
  /// This guards the two after it.
  std::mutex waits_mutex_;
  Histogram waits_;
  Duration counted_stall_{};
  Fd event_ = Fd::open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  ForkDetector fork_detector_;
  /// This keeps the node and the descriptor in being while they are used to wake a thread.
  std::mutex wake_mutex_;
  AnyNode* node_;
};

}  // namespace headrace::detail::feed
