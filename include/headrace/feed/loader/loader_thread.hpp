#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "headrace/feed/loader/gauges.hpp"
#include "headrace/feed/loader/puller.hpp"
#include "headrace/feed/progress/thread.hpp"

namespace headrace::detail::feed {

/// A loader's progress thread. Batches cross through the handover alone. The public calls, from any thread,
/// take a mutex that the thread holds between its polls.
class LoaderThread {
 public:
  LoaderThread(AnyNode node, const std::vector<std::string>& workers, headrace::feed::LoaderOptions options)
      : node_{std::move(node)}, options_{std::move(options)} {
    for (const std::string& worker : workers) roster_.directory().add(worker_name(worker));
    thread_ = without_signals([&] { return std::thread{&LoaderThread::run, this}; });
  }

  LoaderThread(const LoaderThread&) = delete;
  LoaderThread& operator=(const LoaderThread&) = delete;

  ~LoaderThread() {
    command([&] { stopping_ = true; });
    thread_.join();
    // First, so that no receive has to be cancelled.
    for (auto& [address, supplier] : roster_.suppliers()) supplier.line.reset();
    handover_->close();
  }

  [[nodiscard]] ResultQueue& handover() const noexcept { return *handover_; }

  /// Parcels of earlier generations may still come.
  void plan(std::uint64_t generation, Cursor from) {
    command([&] {
      if (broken_) std::rethrow_exception(broken_);
      plan_.emplace(generation, std::move(from));
    });
  }

  /// No batches while it is not known.
  [[nodiscard]] Dataset dataset() {
    const std::lock_guard lock{mutex_};
    return roster_.dataset();
  }

  /// Waits for the first workers, and throws when none comes. Calls that time out add up to one wait.
  Dataset await_dataset(Instant deadline) {
    std::unique_lock lock{mutex_};
    awaiting_since_ = std::min(awaiting_since_, clock_.now());
    while (roster_.dataset().batches == 0) {
      if (const std::exception_ptr error = broken_ ? broken_ : verdict(clock_.now() - awaiting_since_)) {
        awaiting_since_ = never;
        std::rethrow_exception(error);
      }
      const Instant now = std::chrono::steady_clock::now();
      if (now >= deadline) break;
      turned_.wait_until(lock, std::min(deadline, now + std::chrono::hours{1}));
    }
    return roster_.dataset();
  }

  /// Throws if the loader has settled on another dataset, or its options name one.
  void require(Dataset dataset) {
    command([&] {
      const bool named_otherwise = !options_.dataset.empty() && fingerprint(options_.dataset) != dataset.name;
      if (named_otherwise || (roster_.dataset().batches != 0 && roster_.dataset() != dataset)) {
        throw Error{Errc::dataset_mismatch, "the state was saved from another dataset, of " +
                                                std::to_string(dataset.batches) +
                                                " batches, than this loader's"};
      }
      roster_.require(dataset);
    });
  }

  void add_worker(const std::string& name) {
    command([&] { roster_.directory().add(name); });
  }

  /// False if no worker was given by that name.
  bool remove_worker(const std::string& name) {
    bool known = false;
    command([&] { known = roster_.directory().remove(name); });
    return known;
  }

  [[nodiscard]] headrace::feed::LoaderStats stats() {
    const std::lock_guard lock{mutex_};
    headrace::feed::LoaderStats stats = counts_;
    gauges_.add_to(stats);
    stats.stall_time = handover_->stalled(std::chrono::steady_clock::now());
    stats.queue_depth = handover_->depth();
    stats.prefetch = prefetch_;
    stats.memory_used = storage_.used();
    stats.memory_cap = storage_.cap();
    for (const auto& [name, found] : roster_.directory().names()) {
      if (!found.addresses.empty()) continue;
      stats.workers.emplace_back().address = name;
      stats.workers.back().reason = found.why_none;
    }
    for (const auto& [address, supplier] : roster_.suppliers()) {
      headrace::feed::WorkerStats& worker = stats.workers.emplace_back(supplier.stats);
      worker.batches_per_second = gauges_.rate(supplier);
      worker.make_time = supplier.pace.make_time();
      worker.transfer_time = supplier.pace.transfer_time();
    }
    return stats;
  }

 private:
  using Bottleneck = headrace::feed::Bottleneck;

  template <class Change>
  void command(Change change) {
    const std::lock_guard lock{mutex_};
    change();
    node_.wake();
  }

  void run() noexcept {
    try {
      while (const std::optional<Duration> sleep = turn()) node_.poll(*sleep);
    } catch (...) {
      const std::lock_guard lock{mutex_};
      broken_ = std::current_exception();
      give_error(plan_ ? plan_->first : window_.generation(), broken_);
      turned_.notify_all();
    }
  }

  /// Gives how long the thread may sleep, or nothing when it is to end.
  std::optional<Duration> turn() {
    const std::lock_guard lock{mutex_};
    if (stopping_) return std::nullopt;
    const Duration passed = clock_.advance();
    const Instant now = clock_.now();
    gauges_.advance(passed, handover_->stalled(std::chrono::steady_clock::now()), awaited_,
                    roster_.suppliers());
    if (plan_) {
      puller_.abandon();
      window_.begin(plan_->first, std::move(plan_->second));
      plan_.reset();
      without_room_ = without_workers_ = std::nullopt;
    }
    // Read first, so that whatever the trainer dropped before it began to wait is taken back below.
    const bool starved = handover_->starving();
    const std::uint64_t given = handover_->given();
    take_back();
    puller_.collect(now);
    roster_.tend(
        now,
        [&](RemoteWorker& from, const Message& message, ConstBytes tail) {
          return puller_.hear(from, message, tail, now);
        },
        [&](const RemoteWorker& lost, bool died) { puller_.lose(lost, died); });
    turned_.notify_all();

    choose_prefetch();
    const auto starving = [&] { return starved && handover_->given() == given; };
    bool room = true;
    do {
      room = puller_.land(now, prefetch_);
      if (window_.deliver()) puller_.abandon();
    } while (!room && starving() && puller_.evict());
    if (const std::uint64_t batches = roster_.dataset().batches; batches != 0)
      window_.fill(share().steps(batches), prefetch_);
    puller_.ask(now, handover_->depth() == 0);
    watch(passed, room, window_.active() && starving());

    if (!fenced_.empty()) return std::chrono::milliseconds{1};
    return puller_.idle() ? RunningClock::longest_sleep : std::chrono::milliseconds{10};
  }

  [[nodiscard]] Shard share() const noexcept {
    return {options_.seed, options_.rank, options_.world_size, options_.pad};
  }

  void take_back() {
    handover_->take_back([&](std::unique_ptr<StepResult> result) { fenced_.push_back(std::move(result)); });
    for (std::unique_ptr<StepResult>& result : fenced_) {
      if (!result->fence || result->fence->passed()) puller_.release(std::move(result));
    }
    std::erase(fenced_, nullptr);
  }

  void choose_prefetch() noexcept {
    threads_ = 0;
    for (const auto& [address, supplier] : roster_.suppliers())
      threads_ += supplier.ready() ? supplier.stats.threads : 0;
    const std::size_t ample = std::max(std::min<std::size_t>(2 * threads_, 32), threads_ + 3);
    // What has no room here waits in the workers' memory, which other trainers need.
    const std::size_t modest = std::min({ample, threads_ + storage_.places(), max_prefetch});
    prefetch_ = options_.prefetch != 0 ? options_.prefetch : modest;
  }

  /// Ends a wait that nothing else would.
  void watch(Duration passed, bool room, bool starving) {
    const bool blocked = !room && !puller_.fetching() && fenced_.empty();
    awaited_ = puller_.fetching(window_.ordered()) ? Bottleneck::network
               : !room                             ? Bottleneck::trainer
               : prefetch_ < threads_              ? Bottleneck::prefetch
                                                   : Bottleneck::workers;
    // From the turn after each began, since `passed` was before it.
    const auto time = [&](std::optional<Duration>& spent, bool lasts) {
      spent = !lasts ? std::nullopt : std::optional{spent ? *spent + passed : Duration{}};
    };
    time(without_room_, starving && blocked);
    time(without_workers_, starving && !roster_.any_usable());

    // An error that was queued while the trainer did other work could be untrue by the time it came back.
    if (!handover_->insists()) return;
    std::exception_ptr error = without_workers_ ? verdict(*without_workers_) : nullptr;
    if (without_room_ && *without_room_ >= options_.hold_timeout) {
      error = std::make_exception_ptr(
          Error{Errc::pool_exhausted, "the loader has no room for the next batch: batches of " +
                                          format_size(storage_.used()) + " are still held, in a pool of " +
                                          format_size(storage_.cap()) +
                                          "; drop some, or raise LoaderOptions::pool_bytes"});
    }
    if (!error) return;
    puller_.abandon();
    give_error(window_.generation(), error);
  }

  /// The error for a trainer that has waited this long with no worker, if it is due.
  [[nodiscard]] std::exception_ptr verdict(Duration waited) const {
    if (roster_.all_locked() && roster_.none_pending())
      return std::make_exception_ptr(
          Error{Errc::wrong_key, "no worker has this loader's key: " + roster_.complaints()});
    // A worker of the wrong dataset is seldom about to be joined by a right one, unless one is still being
    // dialled.
    const bool refused = roster_.all_refused();
    if (waited < options_.no_worker_timeout && !(refused && roster_.none_pending())) return nullptr;
    if (refused)
      return std::make_exception_ptr(
          Error{Errc::dataset_mismatch, "no worker serves the right dataset: " + roster_.complaints()});
    return std::make_exception_ptr(Error{Errc::no_worker, "no worker has been available for " +
                                                              format_duration(options_.no_worker_timeout) +
                                                              ": " + roster_.complaints()});
  }

  void give_error(std::uint64_t generation, const std::exception_ptr& error) {
    auto result = std::make_unique<StepResult>();
    result->generation = generation;
    result->error = error;
    handover_->give(std::move(result));
  }

  AnyNode node_;
  headrace::feed::LoaderOptions options_;
  std::shared_ptr<ResultQueue> handover_ = std::make_shared<ResultQueue>(node_);
  std::mutex mutex_;
  std::condition_variable turned_;
  bool stopping_ = false;
  std::exception_ptr broken_;
  std::optional<std::pair<std::uint64_t, Cursor>> plan_;
  RunningClock clock_;
  headrace::feed::LoaderStats counts_;
  Gauges gauges_;
  BatchPool storage_{node_, options_};
  WorkerTable roster_{node_, options_};
  StepWindow window_{*handover_, options_.order};
  Puller puller_{roster_, window_, storage_, options_, counts_};
  /// Used parcels that a GPU stream may still be reading.
  std::vector<std::unique_ptr<StepResult>> fenced_;
  std::size_t threads_ = 0;
  std::size_t prefetch_ = 0;
  Instant awaiting_since_ = never;
  Bottleneck awaited_ = Bottleneck::workers;
  std::optional<Duration> without_room_;
  std::optional<Duration> without_workers_;
  std::thread thread_;
};

}  // namespace headrace::detail::feed
