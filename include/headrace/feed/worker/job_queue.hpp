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
#include "headrace/core/assert.hpp"
#include "headrace/feed/worker/pending_batch.hpp"

namespace headrace::detail::feed {

/// Passes jobs from a worker's progress thread to its makers, which are the threads in `run`, and passes
/// their batches back. Trainers take turns, so each gets an equal share however much it asks for. Any thread
/// may use it.
class JobQueue {
 public:
  using Batches = std::vector<std::unique_ptr<PendingBatch>>;

  /// `node` is woken when there is an update for the progress thread.
  JobQueue(AnyNode& node, std::size_t pool_bytes, bool shareable)
      : node_{node}, slot_pool_{pool_bytes, shareable} {}

  /// This is less than was asked for while the system refuses more.
  [[nodiscard]] std::size_t pool_bytes() const noexcept { return slot_pool_.usable(); }

  [[nodiscard]] ListenerStats listener_stats() {
    const std::lock_guard lock{mutex_};
    return listener_stats_;
  }

  void publish_listener_stats(const ListenerStats& listener_stats) {
    const std::lock_guard lock{mutex_};
    listener_stats_ = listener_stats;
  }

  // The makers call these.

  void add_maker() {
    const std::lock_guard lock{mutex_};
    ++makers_;
    if (makers_ <= threads_) return;
    threads_ = makers_;
    node_.wake();
  }

  /// After this, the thread must not touch the worker.
  void remove_maker() noexcept {
    const std::lock_guard lock{mutex_};
    HEADRACE_ASSERT(makers_ != 0, "only a maker that was added is removed");
    --makers_;
    last_left_ = std::chrono::steady_clock::now();
    changed_.notify_all();
  }

  /// Starts the next job, with its first slot. Gives null on timeout, or when the queue is stopped.
  std::unique_ptr<PendingBatch> next(Instant deadline) {
    std::unique_lock lock{mutex_};
    while (!stopped_) {
      if (std::unique_ptr<PendingBatch> batch = start_job()) return batch;
      const Instant now = std::chrono::steady_clock::now();
      if (now >= deadline) break;
      changed_.wait_until(lock, std::min(deadline, now + std::chrono::hours{1}));
    }
    return nullptr;
  }

  void finish(std::unique_ptr<PendingBatch> batch) {
    {
      const std::lock_guard lock{mutex_};
      if (!batch->out_of_memory()) {
        forget_running(batch->job);
        if (!batch->error) slot_pool_.on_made(batch->needed());
        made_.push_back(std::move(batch));
        return node_.wake();
      }
    }
    batch->job.min_slot = std::min(2 * batch->needed(), slot_pool_.capacity());
    requeue(std::move(batch));
  }

  /// Throws the batch away, and puts its job first in its trainer's queue.
  void requeue(std::unique_ptr<PendingBatch> batch) {
    const Job job = batch->job;
    // This runs the user's deleters, so it must be outside the lock.
    batch.reset();
    const std::lock_guard lock{mutex_};
    forget_running(job);
    jobs_[job.trainer].push_front(job);
    changed_.notify_all();
  }

  // The progress thread calls these.

  void add(const Job& job) {
    const std::lock_guard lock{mutex_};
    jobs_[job.trainer].push_back(job);
    changed_.notify_all();
  }

  /// Forgets the request, unless it has been started.
  void remove(std::uint64_t trainer, std::uint64_t request) {
    const std::lock_guard lock{mutex_};
    const auto found = jobs_.find(trainer);
    if (found == jobs_.end()) return;
    std::deque<Job>& queue = found->second;
    const auto job = std::ranges::find(queue, request, &Job::request);
    if (job != queue.end()) queue.erase(job);
    if (queue.empty()) jobs_.erase(found);
  }

  void remove_all(std::uint64_t trainer) {
    const std::lock_guard lock{mutex_};
    jobs_.erase(trainer);
  }

  /// While the queue is reserved for a job, no other starts. An empty argument ends the reservation.
  void reserve(const std::optional<Job>& job) {
    const std::lock_guard lock{mutex_};
    reserved_for_ = job;
    changed_.notify_all();
  }

  /// Gives a time long ago if no job is running. A job counts as running until `take_update` has given its
  /// batch, so that the batch is offered before another job has the worker to itself.
  [[nodiscard]] Instant latest_start() {
    const std::lock_guard lock{mutex_};
    if (!made_.empty()) return std::chrono::steady_clock::now();
    return running_.empty() ? Instant::min() : running_.back().since;
  }

  /// A job's start is reported only once it has run this long, so that quick batches cost no message.
  static constexpr Duration report_after = std::chrono::milliseconds{10};

  struct Running {
    Job job;
    Instant since;
    /// It had run this long at `counted`, without the time for which the process was stopped.
    Duration ran{};
    Instant counted = since;
    bool report_due = job.report;
  };

  /// Has the trainer's running jobs reported once more.
  void report_again(std::uint64_t trainer) {
    const std::lock_guard lock{mutex_};
    for (Running& running : running_)
      running.report_due |= running.job.trainer == trainer && running.job.report;
  }

  struct Update {
    Batches made;
    /// These are due to be reported.
    std::vector<Running> started;
    /// Another may become due, or must be timed, so the next update is wanted within `report_after`.
    bool more_to_report = false;
    std::size_t threads = 0;
    /// The next job is waiting for this much memory, unless it is 0.
    std::size_t shortage = 0;
    bool stopped = false;
  };

  Update take_update() {
    slot_pool_.free_idle(std::chrono::steady_clock::now());
    const std::lock_guard lock{mutex_};
    // The thread may have given slots back since it was last here.
    if (shortage_ != 0) changed_.notify_all();
    if (makers_ == 0 && std::chrono::steady_clock::now() - last_left_ > longest_pause) threads_ = 0;
    Update update{std::exchange(made_, {}),      {},      !jobs_.empty(), threads_,
                  jobs_.empty() ? 0 : shortage_, stopped_};
    const Instant now = std::chrono::steady_clock::now();
    for (Running& running : running_) {
      // A longer gap between updates means that the process was stopped, or had no core.
      running.ran += std::min(now - running.counted, 3 * report_after);
      running.counted = now;
      if (running.report_due && running.ran >= report_after) {
        update.started.push_back(running);
        running.report_due = false;
      }
      update.more_to_report |= running.job.report;
    }
    return update;
  }

  /// Says whether a job waits that is another trainer's, or that this job's trainer needs sooner.
  [[nodiscard]] bool has_competitor(const Job& made) {
    const std::lock_guard lock{mutex_};
    return std::any_of(jobs_.begin(), jobs_.end(), [&](const auto& queue) {
      const auto is_earlier = [&](const Job& job) { return job.step < made.step; };
      return queue.first != made.trainer || std::any_of(queue.second.begin(), queue.second.end(), is_earlier);
    });
  }

  // The worker's owner calls these.

  void stop(std::exception_ptr failure = nullptr) noexcept {
    const std::lock_guard lock{mutex_};
    if (!stopped_) failure_ = std::move(failure);
    stopped_ = true;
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
  /// The key is the trainer. No queue is empty.
  using Queues = std::map<std::uint64_t, std::deque<Job>>;

  /// When no thread has been in `run` for this long, trainers are told that there is none.
  static constexpr Duration longest_pause = std::chrono::seconds{1};

  void forget_running(const Job& job) noexcept {
    std::erase_if(running_, [&](const Running& running) {
      return running.job.trainer == job.trainer && running.job.request == job.request;
    });
  }

  /// Gives the queue whose first job is the next to start, if there is one.
  Queues::iterator next_turn() {
    if (!reserved_for_) {
      const auto turn = jobs_.upper_bound(last_served_);
      return turn != jobs_.end() ? turn : jobs_.begin();
    }
    const auto turn = jobs_.find(reserved_for_->trainer);
    if (turn == jobs_.end()) return turn;
    std::deque<Job>& queue = turn->second;
    const auto job = std::ranges::find(queue, reserved_for_->request, &Job::request);
    if (job == queue.end()) return jobs_.end();
    std::rotate(queue.begin(), job, job + 1);
    return turn;
  }

  std::unique_ptr<PendingBatch> start_job() {
    const auto turn = next_turn();
    if (turn == jobs_.end()) return nullptr;
    const Job job = turn->second.front();
    auto [slot, least] = slot_pool_.acquire_first(job, threads_);
    const bool was_short = shortage_ != 0;
    shortage_ = slot ? 0 : least;
    // Other makers may sleep on a shortage that has ended, and only the progress thread can end a new one.
    if (was_short && slot) changed_.notify_all();
    if (!was_short && !slot) node_.wake();
    if (!slot) return nullptr;
    last_served_ = turn->first;
    running_.push_back({job, std::chrono::steady_clock::now()});
    turn->second.pop_front();
    if (turn->second.empty()) jobs_.erase(turn);
    return std::make_unique<PendingBatch>(slot_pool_, job, std::move(slot));
  }

  AnyNode& node_;
  ListenerStats listener_stats_;
  SlotPool slot_pool_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Queues jobs_;
  std::optional<Job> reserved_for_;
  /// These are in the order that they started.
  std::vector<Running> running_;
  std::uint64_t last_served_ = 0;
  Batches made_;
  std::size_t shortage_ = 0;
  /// These count the threads that are in `run` now, and the most that have been.
  std::size_t makers_ = 0;
  std::size_t threads_ = 0;
  Instant last_left_;
  bool stopped_ = false;
  std::exception_ptr failure_;
};

}  // namespace headrace::detail::feed
