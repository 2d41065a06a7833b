#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <iterator>
#include <optional>
#include <ranges>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/internals.hpp"
#include "headrace/feed/plan/assignment.hpp"
#include "headrace/feed/plan/attempt.hpp"
#include "headrace/feed/plan/placement_pass.hpp"
#include "headrace/feed/plan/round.hpp"
#include "headrace/feed/plan/step_window.hpp"

namespace headrace::detail::feed {

/// Decides all that a loader does with its workers: which steps to prefetch, whom to ask, when to ask again,
/// which batch gets room first, and what a failure leads to. A step may be asked of several workers, and the
/// first copy to land is kept. The planner does no I/O and reads no clock. Its owner reports events, starts a
/// round, and then carries out each `next_action` until there is none.
class Planner {
 public:
  explicit Planner(const headrace::feed::LoaderOptions& options)
      : shard_{Shard::of(options)},
        ordered_{options.order == headrace::feed::Order::repeatable},
        on_error_{options.on_error},
        retries_{options.retries},
        fixed_prefetch_{options.prefetch} {}

  [[nodiscard]] const Shard& shard() const noexcept { return shard_; }
  [[nodiscard]] const StepWindow& window() const noexcept { return window_; }
  [[nodiscard]] const WorkerModels& workers() const noexcept { return workers_; }
  [[nodiscard]] const PlannerCounts& counts() const noexcept { return counts_; }
  [[nodiscard]] const Stall& stall() const noexcept { return stall_; }
  [[nodiscard]] std::size_t prefetch() const noexcept { return prefetch_; }
  [[nodiscard]] const Attempts& attempts() const noexcept { return attempts_; }

  // The trainer causes these events.

  /// Replaces the plan with the steps of an epoch that `from` has not consumed.
  void start_plan(std::uint64_t generation, Cursor from) {
    stop_plan();
    window_.start(generation, std::move(from));
    stall_ = {stall_.bottleneck, std::nullopt, std::nullopt};
  }

  /// Payload that is on its way cannot be called back, so it is thrown away when it lands.
  void stop_plan() {
    for (auto at = attempts_.begin(); at != attempts_.end();)
      at = at->second.fetching() ? std::next(at) : drop(at);
    for (const auto& [number, step] : window_.steps()) {
      if (step.state() == Step::State::landed) emit(action::Release{step.request});
    }
    window_.stop();
  }

  // Workers cause these events. The owner has checked each against `attempts`.

  /// The worker has joined, or its number of threads may have changed.
  void on_worker_ready(WorkerId worker, std::size_t threads) { workers_[worker].threads = threads; }

  /// The worker's connection is closed. Unless it `died`, the loader chose to close it.
  void on_worker_lost(WorkerId worker, bool died) {
    for (auto at = attempts_.begin(); at != attempts_.end();) {
      if (at->second.worker != worker) {
        ++at;
        continue;
      }
      if (died) count_loss(at->second);
      at = retry(at, AskReason::worker_lost);
    }
    workers_.erase(worker);
  }

  void on_offered(RequestId request, std::size_t size, Duration make_time, Instant now) {
    Attempt& attempt = attempts_.at(request);
    attempt.enter(Attempt::State::offered);
    attempt.size = size;
    WorkerModel& worker = workers_.at(attempt.worker);
    worker.failures = 0;
    worker.pace.on_made(now, attempt.since, make_time);
  }

  /// `text` completes the sentence "the batch failed ...".
  void on_make_failed(RequestId request, const std::string& text, Instant now) {
    const auto at = expect(request, Attempt::State::asked);
    WorkerModel& worker = workers_.at(at->second.worker);
    ++worker.failures;
    worker.failed_at = now;
    count_failure(at->second, text);
    retry(at, AskReason::make_failed);
  }

  void on_evicted(RequestId request) {
    retry(expect(request, Attempt::State::fetching), AskReason::evicted_by_worker);
  }

  void on_fetched(RequestId request, Instant now) {
    const auto at = expect(request, Attempt::State::fetching);
    workers_.at(at->second.worker).pace.on_fetched(now, at->second.since);
    land(at);
  }

  /// With an `error`, the fault is the loader's own, and no other worker is tried.
  void on_fetch_failed(RequestId request, const std::exception_ptr& error) {
    const auto at = expect(request, Attempt::State::fetching);
    Step* const step = pending_step(at->second);
    if (step != nullptr && error) fail(*step, error);
    retry(at, AskReason::transfer_failed);
  }

  // One of these four events answers each `Place`.

  void on_placed() {
    const auto at = take_placement();
    Attempt& attempt = at->second;
    if (attempt.size == 0) {
      emit(action::Drop{attempt.worker, at->first});
      return land(at);
    }
    attempt.enter(Attempt::State::fetching);
    attempt.since = input_.now;
    pass_.on_fetching(attempt.step);
    emit(action::Fetch{attempt.worker, at->first});
  }

  void on_borrowed() { land(take_placement()); }

  void on_no_room() {
    auto& [request, attempt] = *take_placement();
    pass_.on_no_room();
    if (attempt.state() == Attempt::State::deferred) return;
    attempt.enter(Attempt::State::deferred);
    emit(action::Defer{attempt.worker, request});
  }

  void on_place_failed(const std::exception_ptr& error) {
    const auto at = take_placement();
    fail(*pending_step(at->second), error);
    drop(at);
  }

  /// A round places the batches on offer, delivers what is due, fills the window and asks for its steps.
  void start_round(const RoundInput& input) {
    HEADRACE_ASSERT(!in_round_, "a round starts only when the last one has ended");
    in_round_ = true;
    input_ = input;
    choose_prefetch();
    start_placing();
  }

  std::optional<Action> next_action() {
    HEADRACE_ASSERT(placing_ == 0 || !actions_.empty(), "each Place is answered before the next action");
    while (actions_.empty() && in_round_) advance_round();
    if (actions_.empty()) return std::nullopt;
    Action next = std::move(actions_.front());
    actions_.pop_front();
    return next;
  }

 private:
  /// Without a limit, a batch that crashes its worker would go round for ever where workers are restarted.
  static constexpr std::uint32_t max_losses = 16;
  static constexpr std::size_t max_stragglers_per_round = 64;

  void emit(Action next) { actions_.push_back(std::move(next)); }

  Step* pending_step(const Attempt& attempt) noexcept {
    return window_.find_pending(attempt.generation, attempt.step);
  }

  Attempts::iterator expect(RequestId request, Attempt::State state) {
    const auto at = attempts_.find(request);
    HEADRACE_ASSERT(at != attempts_.end() && at->second.state() == state,
                    "an event fits its attempt's state");
    return at;
  }

  Attempts::iterator take_placement() {
    HEADRACE_ASSERT(placing_ != 0, "only a Place is answered");
    return attempts_.find(std::exchange(placing_, 0));
  }

  Attempts::iterator end(Attempts::iterator at) {
    if (!at->second.unmade()) emit(action::Release{at->first});
    return attempts_.erase(at);
  }

  Attempts::iterator drop(Attempts::iterator at) {
    emit(action::Drop{at->second.worker, at->first});
    return end(at);
  }

  /// Ends the attempt. The next round asks again if its step still needs that.
  Attempts::iterator retry(Attempts::iterator at, AskReason reason) {
    if (Step* const step = pending_step(at->second)) step->next_reason = reason;
    return end(at);
  }

  void land(Attempts::iterator at) {
    Step* const step = pending_step(at->second);
    if (step == nullptr) {
      ++counts_.late_copies;
      end(at);
      return;
    }
    step->enter(Step::State::landed);
    step->request = at->first;
    step->size = at->second.size;
    emit(action::Keep{at->second.worker, at->first});
    attempts_.erase(at);
  }

  static void fail(Step& step, std::exception_ptr error) noexcept {
    step.enter(Step::State::failed);
    step.error = std::move(error);
  }

  void count_loss(const Attempt& attempt) {
    Step* const step = pending_step(attempt);
    if (step == nullptr || !attempt.unmade()) return;
    ++step->losses;
    if (step->losses >= max_losses)
      count_failure(attempt,
                    "because " + std::to_string(step->losses) + " workers were lost while they made it");
  }

  void count_failure(const Attempt& attempt, const std::string& text) {
    using headrace::feed::OnError;
    const auto error = Internals::make<headrace::feed::BatchError>(attempt.batch, text);
    ++counts_.failures;
    counts_.last_failure = error.what();
    Step* const step = pending_step(attempt);
    if (step == nullptr) return;
    if (std::ranges::count(step->failed_on, attempt.worker) == 0) step->failed_on.push_back(attempt.worker);
    // A spare copy, asked of a broken worker, must not cost a batch that a healthy one is making.
    const auto is_other_copy = [&](const auto& entry) {
      return &entry.second != &attempt && pending_step(entry.second) == step;
    };
    if (step->asks > 1 && std::ranges::any_of(attempts_, is_other_copy)) return;
    ++step->failures;
    if (on_error_ == OnError::skip) {
      step->enter(Step::State::skipped);
    } else if (on_error_ == OnError::raise || step->failures > retries_) {
      fail(*step, std::make_exception_ptr(error));
    }
  }

  void recount() {
    for (auto& [id, worker] : workers_) worker.load = {};
    for (auto& [number, step] : window_.steps()) {
      step.live.workers.clear();
      step.live.any_needs_room = false;
    }
    for (const auto& [request, attempt] : attempts_) count(attempt);
  }

  void count(const Attempt& attempt) {
    Load& load = workers_.at(attempt.worker).load;
    ++load.requests;
    if (attempt.fetching()) load.oldest_fetch = std::min(load.oldest_fetch, attempt.since);
    if (attempt.unmade()) {
      ++load.unmade;
      load.oldest_unmade = std::min(load.oldest_unmade, attempt.since);
    }
    Step* const step = pending_step(attempt);
    if (step == nullptr) return;
    load.has_suspect |= attempt.unmade() && step->losses >= losses_before_suspect;
    step->live.workers.push_back(attempt.worker);
    step->live.any_needs_room |= attempt.needs_room();
    step->last_progress = std::max(step->last_progress, attempt.since);
  }

  void choose_prefetch() noexcept {
    threads_ = 0;
    for (const auto& [id, worker] : workers_) threads_ += worker.threads;
    const std::size_t enough = std::max(std::min<std::size_t>(2 * threads_, 32), threads_ + 3);
    // A batch that has no room here waits in its worker's memory, which other trainers need.
    const std::size_t most = std::min(threads_ + input_.pool_batches, max_prefetch);
    prefetch_ = fixed_prefetch_ != 0 ? fixed_prefetch_ : std::min(enough, most);
  }

  void advance_round() {
    if (!pass_.done()) return place_next_offer();
    deliver();
    if (pass_.blocked() && input_.starving && evict_latest()) return start_placing();
    if (input_.batches != 0)
      window_.fill(shard_.steps(input_.batches, window_.remainder()), input_.queued, prefetch_);
    assign();
    update_stall();
    in_round_ = false;
  }

  void start_placing() { pass_.start(attempts_, window_.generation()); }

  void place_next_offer() {
    const RequestId request = pass_.advance(window_.steps());
    const auto at = attempts_.find(request);
    if (pending_step(at->second) == nullptr) {
      ++counts_.late_copies;
      drop(at);
      return;
    }
    placing_ = request;
    emit(action::Place{.request = request, .size = at->second.size, .reserved = pass_.unplaced()});
  }

  /// An error ends the plan, and the trainer starts another from what it has consumed.
  void deliver() {
    StepWindow::Steps& steps = window_.steps();
    for (auto at = steps.begin(); at != steps.end();) {
      const Step& step = at->second;
      if (step.pending() && ordered_) return;
      if (step.pending()) {
        ++at;
        continue;
      }
      const bool failed = step.state() == Step::State::failed;
      emit(action::Deliver{.step = at->first, .request = step.request, .error = step.error});
      ++input_.queued;
      input_.starving = false;
      at = steps.erase(at);
      if (failed) return stop_plan();
    }
  }

  /// Frees the latest batch that waits for an earlier one, to be asked for again. Gives false if there is
  /// none.
  bool evict_latest() {
    for (auto& [number, step] : std::views::reverse(window_.steps())) {
      if (step.state() != Step::State::landed || step.size == 0) continue;
      emit(action::Release{step.request});
      step.enter(Step::State::pending);
      step.request = 0;
      step.next_reason = AskReason::evicted_by_loader;
      return true;
    }
    return false;
  }

  /// Asks for the steps that nobody is making. While the trainer has nothing ready, it asks for stragglers
  /// too.
  void assign() {
    recount();
    std::size_t stragglers_left = input_.queued == 0 ? max_stragglers_per_round : 0;
    for (auto& [number, step] : window_.steps()) {
      if (!step.pending() || step.live.any_needs_room) continue;
      const bool is_copy = !step.live.workers.empty();
      if (is_copy && (stragglers_left == 0 || !is_straggler(step, input_.now, {}))) continue;
      if (is_copy) --stragglers_left;
      const Assignment best = choose_worker(workers_, step, input_.now);
      if (best.worker == 0 || (is_copy && !is_straggler(step, input_.now, best.forecast))) continue;
      ask(best.worker, number, step, is_copy ? AskReason::straggler : step.next_reason);
    }
  }

  void ask(WorkerId worker, std::uint64_t number, Step& step, AskReason reason) {
    ++last_request_;
    Attempt& attempt = attempts_[last_request_];
    attempt.worker = worker;
    attempt.generation = window_.generation();
    attempt.step = number;
    attempt.batch = {shard_.seed, window_.epoch(), shard_.index(number, input_.batches, window_.remainder())};
    attempt.since = input_.now;
    if (step.asks != 0) ++counts_.asked_again;
    ++step.asks;
    count(attempt);
    emit(action::Ask{worker, last_request_, attempt.batch, number, reason});
  }

  void update_stall() {
    using headrace::feed::Bottleneck;
    const StepWindow::Steps& steps = window_.steps();
    bool any_fetching = false;
    bool awaited_fetching = false;
    for (const auto& [request, attempt] : attempts_) {
      if (!attempt.fetching()) continue;
      any_fetching = true;
      awaited_fetching |= !ordered_ || (!steps.empty() && attempt.step == steps.begin()->first);
    }
    stall_.bottleneck = awaited_fetching       ? Bottleneck::network
                        : pass_.blocked()      ? Bottleneck::trainer
                        : prefetch_ < threads_ ? Bottleneck::prefetch
                                               : Bottleneck::workers;
    const auto since = [&](std::optional<Instant> start, bool holds) -> std::optional<Instant> {
      if (!holds || !input_.starving || !window_.active()) return std::nullopt;
      return start.value_or(input_.now);
    };
    stall_.without_room_since =
        since(stall_.without_room_since, pass_.blocked() && !any_fetching && !input_.memory_returning);
    stall_.without_workers_since = since(stall_.without_workers_since, threads_ == 0);
  }

  const Shard shard_;
  const bool ordered_;
  const headrace::feed::OnError on_error_;
  const std::uint32_t retries_;
  /// Zero lets the planner choose.
  const std::size_t fixed_prefetch_;

  StepWindow window_;
  WorkerModels workers_;
  Attempts attempts_;
  RequestId last_request_ = 0;
  std::deque<Action> actions_;

  bool in_round_ = false;
  /// The round keeps this up to date as it delivers.
  RoundInput input_;
  PlacementPass pass_{ordered_};
  /// The owner has yet to answer the `Place` for this request, unless it is 0.
  RequestId placing_ = 0;
  std::size_t threads_ = 0;
  std::size_t prefetch_ = 0;
  Stall stall_;
  PlannerCounts counts_;
};

}  // namespace headrace::detail::feed
