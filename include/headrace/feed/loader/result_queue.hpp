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
#include "headrace/feed/loader/step_result.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// The two lock-free queues between a loader's progress thread and its trainer: parcels out, and used ones
/// back. It lives until the last batch does.
class ResultQueue : public std::enable_shared_from_this<ResultQueue> {
 public:
  explicit ResultQueue(AnyNode& node) : node_{&node} {
    if (!arrival_) throw system_failure("cannot create a loader's descriptor");
  }

  // The progress thread's side.

  /// Parcels that the trainer has yet to take. It stays far enough under the queue's capacity.
  [[nodiscard]] std::size_t depth() const noexcept { return static_cast<std::size_t>(given_ - taken_); }
  [[nodiscard]] std::uint64_t given() const noexcept { return given_; }
  /// The trainer waits for a parcel, or found none when it last looked.
  [[nodiscard]] bool starving() const noexcept { return hungry_ && depth() == 0; }
  /// It waits now, or has since the last call.
  [[nodiscard]] bool insists() noexcept { return asked_.exchange(false) || waiting_since_.load() != never; }

  void give(std::unique_ptr<StepResult> result) noexcept {
    ++given_;
    ready_.push(result.release());
    ::eventfd_write(arrival_.get(), 1);
  }

  template <class Take>
  void take_back(Take take) {
    used_.consume_all([&](StepResult* result) { take(std::unique_ptr<StepResult>{result}); });
  }

  /// Both the thread and the trainer have stopped. From now on used parcels destroy themselves.
  void close() noexcept {
    ready_.consume_all([](StepResult* result) { delete result; });
    {
      const std::lock_guard lock{wake_mutex_};
      node_ = nullptr;
    }
    destroy_used();
  }

  // The trainer's side.

  /// The next parcel, left in the queue, or null.
  [[nodiscard]] const StepResult* front() noexcept {
    return ready_.read_available() != 0 ? ready_.front() : nullptr;
  }

  /// The same, but null only on timeout.
  const StepResult* await(Instant deadline) {
    if (front() == nullptr) sleep(deadline);
    const StepResult* const result = front();
    if (result != nullptr) stop_waiting();
    return result;
  }

  void stop_waiting() noexcept { hungry_ = false; }

  /// The parcel at the front.
  BlockRef take() {
    StepResult& result = *ready_.front();
    ready_.pop();
    result.home = shared_from_this();
    result.dispose = &give_back;
    ++taken_;
    wake();
    return BlockRef{&result};
  }

  // Any thread.

  /// All the time that the trainer has waited. It may dip for a moment as a wait ends.
  [[nodiscard]] Duration stalled(Instant now) const noexcept {
    const Duration before{stalled_.load()};
    return before + (now - std::min(now, waiting_since_.load()));
  }

  /// False once closed.
  bool wake() noexcept {
    const std::lock_guard lock{wake_mutex_};
    if (node_ != nullptr) node_->wake();
    return node_ != nullptr;
  }

 private:
  void sleep(Instant deadline) noexcept {
    const Instant start = std::chrono::steady_clock::now();
    waiting_since_ = start;
    asked_ = true;
    if (!hungry_.exchange(true)) wake();
    Instant now = start;
    for (; front() == nullptr && now < deadline; now = std::chrono::steady_clock::now()) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(
          std::min<Duration>(deadline - now, std::chrono::hours{1}));
      pollfd arrival{arrival_.get(), POLLIN, 0};
      eventfd_t count = 0;
      if (::poll(&arrival, 1, static_cast<int>(left.count())) > 0) ::eventfd_read(arrival_.get(), &count);
    }
    waiting_since_ = never;
    stalled_ += (now - start).count();
  }

  static void give_back(Block& block) noexcept {
    auto& result = static_cast<StepResult&>(block);
    if (result.home->fork_detector_.forked()) return;
    // Taken out first: once pushed, the parcel belongs to the progress thread again.
    const std::shared_ptr<ResultQueue> home = std::move(result.home);
    home->used_.push(&result);
    if (!home->wake()) home->destroy_used();
  }

  void destroy_used() noexcept {
    used_.consume_all([](StepResult* result) { delete result; });
  }

  boost::lockfree::spsc_queue<StepResult*> ready_{2 * max_prefetch};
  boost::lockfree::queue<StepResult*> used_{64};
  std::atomic<std::uint64_t> given_{0};
  std::atomic<std::uint64_t> taken_{0};
  std::atomic<bool> hungry_{false};
  std::atomic<bool> asked_{false};
  std::atomic<Instant> waiting_since_{never};
  std::atomic<Duration::rep> stalled_{0};
  Fd arrival_ = Fd::open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  ForkDetector fork_detector_;
  /// Keeps the node in being while it is woken.
  std::mutex wake_mutex_;
  AnyNode* node_;
};

}  // namespace headrace::detail::feed
