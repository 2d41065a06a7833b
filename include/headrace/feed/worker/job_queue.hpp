#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/channel/node.hpp"
#include "headrace/feed/worker/pending_batch.hpp"

namespace headrace::detail::feed {

/// Where a worker's progress thread leaves jobs and its other threads leave batches. Trainers take turns, so
/// each gets an equal share however much it asks for. Any thread.
class JobQueue {
 public:
  using Drafts = std::vector<std::unique_ptr<PendingBatch>>;

  /// `node` is woken when there is news for the progress thread.
  JobQueue(AnyNode& node, std::size_t pool_bytes, bool shareable)
      : node_{node}, store_{pool_bytes, shareable} {}

  [[nodiscard]] std::size_t pool_bytes() const noexcept { return store_.cap(); }

  [[nodiscard]] ListenerStats callers() {
    const std::lock_guard lock{mutex_};
    return callers_;
  }

  void post_callers(const ListenerStats& callers) {
    const std::lock_guard lock{mutex_};
    callers_ = callers;
  }

  // The makers' side.

  void enter() {
    const std::lock_guard lock{mutex_};
    if (++makers_ <= threads_) return;
    threads_ = makers_;
    node_.wake();
  }

  /// After this, the thread must not touch the worker.
  void leave() noexcept {
    const std::lock_guard lock{mutex_};
    --makers_;
    left_ = std::chrono::steady_clock::now();
    changed_.notify_all();
  }

  /// A job with its first slot. Null on timeout, or when stopped.
  std::unique_ptr<PendingBatch> next(Instant deadline) {
    std::unique_lock lock{mutex_};
    while (!stopped_) {
      if (std::unique_ptr<PendingBatch> draft = start_job()) return draft;
      const Instant now = std::chrono::steady_clock::now();
      if (now >= deadline) break;
      changed_.wait_until(lock, std::min(deadline, now + std::chrono::hours{1}));
    }
    return nullptr;
  }

  void finish(std::unique_ptr<PendingBatch> draft) {
    {
      const std::lock_guard lock{mutex_};
      // It fades, so that one giant does not make every slot giant for good.
      usual_ = std::max({draft->needed(), usual_ - usual_ / 256, least_slot()});
      if (!draft->starved()) {
        made_.push_back(std::move(draft));
        return node_.wake();
      }
    }
    draft->job.least = std::min(2 * draft->needed(), store_.cap());
    put_back(std::move(draft));
  }

  /// Its job is to be started again.
  void put_back(std::unique_ptr<PendingBatch> draft) {
    const Job job = draft->job;
    // Outside the lock, since it runs the user's deleters.
    draft.reset();
    const std::lock_guard lock{mutex_};
    jobs_[job.trainer].push_front(job);
    changed_.notify_all();
  }

  // The progress thread's side.

  void add(const Job& job) {
    const std::lock_guard lock{mutex_};
    jobs_[job.trainer].push_back(job);
    changed_.notify_all();
  }

  /// Forgets the request if it has not been started; with none given, all of the trainer's.
  void remove(std::uint64_t trainer, std::optional<std::uint64_t> request = std::nullopt) {
    const std::lock_guard lock{mutex_};
    const auto found = jobs_.find(trainer);
    if (found == jobs_.end()) return;
    std::deque<Job>& queue = found->second;
    if (request) {
      if (const auto job = std::ranges::find(queue, *request, &Job::request); job != queue.end())
        queue.erase(job);
    }
    if (!request || queue.empty()) jobs_.erase(found);
  }

  struct News {
    Drafts made;
    std::size_t threads = 0;
    /// The memory that the next job is waiting for, or zero.
    std::size_t shortage = 0;
    bool stopped = false;
  };

  News take_news() {
    const std::lock_guard lock{mutex_};
    // The thread may have given slots back since it was last here.
    if (shortage_ != 0) changed_.notify_all();
    if (makers_ == 0 && std::chrono::steady_clock::now() - left_ > longest_pause) threads_ = 0;
    return {std::exchange(made_, {}), threads_, jobs_.empty() ? 0 : shortage_, stopped_};
  }

  /// Whether a job waits that is another trainer's, or that this job's trainer needs sooner.
  [[nodiscard]] bool has_rival(const Job& made) {
    const std::lock_guard lock{mutex_};
    return std::any_of(jobs_.begin(), jobs_.end(), [&](const auto& queue) {
      const auto sooner = [&](const Job& job) { return job.step < made.step; };
      return queue.first != made.trainer || std::any_of(queue.second.begin(), queue.second.end(), sooner);
    });
  }

  // The owner's side.

  void stop(std::exception_ptr why = nullptr) noexcept {
    const std::lock_guard lock{mutex_};
    if (!std::exchange(stopped_, true)) failure_ = std::move(why);
    changed_.notify_all();
    node_.wake();
  }

  /// Throws what stopped the progress thread, if anything did.
  [[nodiscard]] bool stopped() {
    const std::lock_guard lock{mutex_};
    if (failure_) std::rethrow_exception(failure_);
    return stopped_;
  }

  void await_makers() {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return makers_ == 0; });
  }

 private:
  /// With no thread in `run` for longer, trainers are told that there is none.
  static constexpr Duration longest_pause = std::chrono::seconds{1};

  [[nodiscard]] std::size_t least_slot() const noexcept { return std::min(4 * kib, store_.cap()); }

  std::unique_ptr<PendingBatch> start_job() {
    if (jobs_.empty()) return nullptr;
    auto turn = jobs_.upper_bound(served_last_);
    if (turn == jobs_.end()) turn = jobs_.begin();
    const Job job = turn->second.front();
    const std::size_t least = std::max({usual_, job.least, least_slot()});
    // Only a batch in one slot can be lent, and pages that are not touched cost nothing.
    const std::size_t guess =
        job.borrows ? std::min(store_.cap() / std::max<std::size_t>(2 * threads_, 8), 256 * mib) : 0;
    BlockRef slot = store_.take(least, usual_ == 0 ? std::max(guess, least) : least + least / 4);
    const bool was_short = std::exchange(shortage_, slot ? 0 : least) != 0;
    // Other makers may sleep on a shortage that has ended, and only the progress thread can end a new one.
    if (was_short && slot) changed_.notify_all();
    if (!was_short && !slot) node_.wake();
    if (!slot) return nullptr;
    served_last_ = turn->first;
    turn->second.pop_front();
    if (turn->second.empty()) jobs_.erase(turn);
    return std::make_unique<PendingBatch>(store_, job, std::move(slot));
  }

  AnyNode& node_;
  ListenerStats callers_;
  SlotPool store_;
  std::mutex mutex_;
  std::condition_variable changed_;
  /// By trainer. No queue is empty.
  std::map<std::uint64_t, std::deque<Job>> jobs_;
  std::uint64_t served_last_ = 0;
  Drafts made_;
  /// The slot memory of the largest recent batch.
  std::size_t usual_ = 0;
  std::size_t shortage_ = 0;
  /// The threads that are inside now, and the most that have been.
  std::size_t makers_ = 0;
  std::size_t threads_ = 0;
  Instant left_;
  bool stopped_ = false;
  std::exception_ptr failure_;
};

}  // namespace headrace::detail::feed
