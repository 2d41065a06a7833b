#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/feed/loader/puller.hpp"
#include "headrace/feed/loader/request_queue.hpp"
#include "headrace/feed/progress/running_clock.hpp"
#include "headrace/memory/heap_failure.hpp"
#include "headrace/thread/thread.hpp"

namespace headrace::detail::feed {

/// Runs a loader's `Puller` on its progress thread. Batches cross to the trainer through the result queue
/// alone. Any thread may make the other calls, which take a mutex that the thread holds between its polls.
class LoaderThread {
 public:
  LoaderThread(AnyNode node, const std::vector<std::string>& workers, headrace::feed::LoaderOptions options)
      : node_{std::move(node)}, puller_{node_, options} {
    for (const std::string& worker : workers) puller_.add_worker(worker_name(worker), std::nullopt);
    thread_.start([this] { run(); });
  }

  LoaderThread(const LoaderThread&) = delete;
  LoaderThread& operator=(const LoaderThread&) = delete;

  ~LoaderThread() {
    command([&] { stopping_ = true; });
    thread_.join();
  }

  [[nodiscard]] ResultQueue& results() const noexcept { return puller_.results(); }
  [[nodiscard]] Tracer* tracer() const noexcept { return puller_.tracer(); }
  [[nodiscard]] WaitTrace* wait_trace() noexcept { return puller_.wait_trace(); }

  /// Results of earlier generations may still be in the queue.
  void start_plan(std::uint64_t generation, Cursor from) {
    command([&] {
      if (failure_) std::rethrow_exception(failure_);
      new_requests_.clear();
      puller_.start_plan(generation, std::move(from));
    });
  }

  void start_open_plan(std::uint64_t generation, std::uint64_t epoch, const OpenEpoch& open) {
    command([&] {
      if (failure_) std::rethrow_exception(failure_);
      new_requests_.clear();
      puller_.start_open_plan(generation, epoch, open);
    });
  }

  /// It does not wait for the thread's round, since the trainer calls it for every batch. A request that is
  /// not `urgent` waits for whatever wakes the thread next.
  void add_request(std::uint64_t step, SharedRequest request, bool urgent) {
    new_requests_.add(step, std::move(request));
    if (urgent) node_.wake();
  }

  /// This is the prefetch as of the latest round.
  [[nodiscard]] std::size_t prefetch() const noexcept { return prefetch_; }

  [[nodiscard]] Dataset dataset() {
    const std::lock_guard lock{mutex_};
    return puller_.table().vote().chosen();
  }

  /// Waits for the first workers, and throws when none comes. Calls that time out add up to one wait.
  template <class BeforeSleep>
  Dataset await_dataset(Instant deadline, BeforeSleep before_sleep) {
    std::unique_lock lock{mutex_};
    WorkerTable& table = puller_.table();
    awaiting_since_ = std::min(awaiting_since_, clock_.now());
    while (!table.vote().chosen().known()) {
      const std::exception_ptr error =
          failure_ ? failure_ : puller_.wait_errors().for_worker(clock_.now() - awaiting_since_);
      if (error) {
        awaiting_since_ = never;
        std::rethrow_exception(error);
      }
      const Instant now = std::chrono::steady_clock::now();
      if (now >= deadline) break;
      before_sleep();
      round_ended_.wait_until(lock, std::min(deadline, now + std::chrono::hours{1}));
    }
    return table.vote().chosen();
  }

  /// Throws as `DatasetVote::require` does.
  void require(Dataset dataset) {
    command([&] { puller_.table().vote().require(dataset); });
  }

  void add_worker(const std::string& name, std::optional<WorkerPlace> place) {
    command([&] { puller_.add_worker(name, place); });
  }

  /// Gives false if no worker was added by that name.
  bool remove_worker(const std::string& name) {
    bool known = false;
    command([&] { known = puller_.remove_worker(name); });
    return known;
  }

  [[nodiscard]] headrace::feed::LoaderStats stats() {
    const std::lock_guard lock{mutex_};
    return puller_.stats();
  }

 private:
  template <class Change>
  void command(Change change) {
    const std::lock_guard lock{mutex_};
    change();
    node_.wake();
  }

  void run() noexcept {
    try {
      if (tracer() != nullptr) tracer()->name_thread("loader progress");
      while (const std::optional<Duration> sleep = run_round()) node_.poll(*sleep);
    } catch (...) {
      const std::lock_guard lock{mutex_};
      failure_ = current_failure();
      puller_.deliver_error(failure_, std::move(last_result_));
      round_ended_.notify_all();
    }
  }

  /// Says how long the thread may sleep, or gives nothing when it is to end.
  std::optional<Duration> run_round() {
    const std::lock_guard lock{mutex_};
    if (stopping_) return std::nullopt;
    const Duration elapsed = clock_.advance();
    for (auto& [step, request] : new_requests_.take()) puller_.add_request(step, std::move(request));
    const Duration sleep = puller_.progress(clock_.now(), elapsed);
    prefetch_ = puller_.prefetch();
    round_ended_.notify_all();
    return sleep;
  }

  AnyNode node_;
  Puller puller_;
  std::mutex mutex_;
  std::condition_variable round_ended_;
  RequestQueue new_requests_;
  std::atomic<std::size_t> prefetch_{0};
  bool stopping_ = false;
  /// This is what ended the thread, if anything has.
  std::exception_ptr failure_;
  /// This carries that failure to the trainer. It is made beforehand, since the heap may be what failed.
  std::unique_ptr<StepResult> last_result_ = std::make_unique<StepResult>();
  RunningClock clock_;
  /// The trainer has been waiting for the dataset since then.
  Instant awaiting_since_ = never;
  Thread thread_;
};

}  // namespace headrace::detail::feed
