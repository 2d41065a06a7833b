#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iterator>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/feed/plan/asker.hpp"
#include "headrace/feed/plan/assignment.hpp"
#include "headrace/feed/plan/attempt.hpp"
#include "headrace/feed/plan/diagnosis.hpp"
#include "headrace/feed/plan/failure_policy.hpp"
#include "headrace/feed/plan/occupation.hpp"
#include "headrace/feed/plan/open_epoch.hpp"
#include "headrace/feed/plan/placement_pass.hpp"
#include "headrace/feed/plan/prefetch_depth.hpp"
#include "headrace/feed/plan/round.hpp"
#include "headrace/feed/plan/stall_watch.hpp"
#include "headrace/feed/plan/work.hpp"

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
        shares_pool_{options.pool.has_value()},
        guesses_{options.prefetch_next_epoch},
        failures_{options},
        prefetch_{options},
        asker_{options, work_, failures_, times_, input_},
        watch_{options, work_, failures_, times_, input_} {}

  [[nodiscard]] const Shard& shard() const noexcept { return shard_; }
  [[nodiscard]] const StepWindow& window() const noexcept { return work_.window; }
  [[nodiscard]] const WorkerModels& workers() const noexcept { return work_.workers; }
  [[nodiscard]] PlannerCounts counts() const {
    return {asker_.asked_again(), late_copies_, failures_.count(), failures_.latest()};
  }
  [[nodiscard]] const Stall& stall() const noexcept { return watch_.stall(); }
  [[nodiscard]] std::size_t prefetch() const noexcept { return prefetch_.depth(); }
  [[nodiscard]] const MakeTimes& make_times() const noexcept { return times_; }
  [[nodiscard]] const Suspects& suspects() const noexcept { return work_.suspects; }
  [[nodiscard]] const Attempts& attempts() const noexcept { return work_.attempts; }

  [[nodiscard]] Occupation occupation(WorkerId worker) const {
    return occupation_of(worker, work_, times_, input_.now);
  }

  // The trainer causes these events.

  /// Replaces the plan with the steps of an epoch that `from` has not consumed. If those were guessed, it
  /// gives true, and the next actions only deliver the batches that have landed. They need no round.
  bool start_plan(std::uint64_t generation, Cursor from) {
    const bool guessed = work_.window.has_guessed(from);
    if (!guessed) stop_plan();
    begin_plan(generation, std::move(from), 0);
    if (guessed) deliver();
    return guessed;
  }

  /// Replaces the plan with an open epoch, whose steps are the requests that are not consumed, and those of
  /// later calls to `on_request`.
  void start_open_plan(std::uint64_t generation, std::uint64_t epoch, const OpenEpoch& open) {
    BatchRequests requests = open.unconsumed();
    stop_plan();
    begin_plan(generation, Cursor{epoch, 0, {}}, open.opening());
    work_.window.open(std::move(requests));
  }

  void on_request(std::uint64_t step, SharedRequest request) {
    work_.window.add_request(step, std::move(request));
  }

  /// Payload that is on its way cannot be called back, so it is thrown away when it lands. Nor can a thread
  /// that may be stuck, and the planner must go on knowing of that.
  void stop_plan() {
    for (auto at = work_.attempts.begin(); at != work_.attempts.end();) {
      const Attempt& attempt = at->second;
      at = attempt.fetching() || may_be_stuck(attempt) ? std::next(at) : work_.drop(at);
    }
    for (const auto& [number, step] : work_.window.steps()) {
      if (step.state() == Step::State::landed) work_.emit(action::Release{step.request});
    }
    work_.window.stop();
  }

  /// Workers that take the place of others may serve other data, from the next epoch on.
  void invalidate_guesses() noexcept { work_.window.invalidate_guesses(); }

  // Workers cause these events. The owner has checked each against `attempts`.

  /// The worker has joined, or has sent its status again. The last three are as in `WorkerModel`.
  void on_worker_ready(WorkerId id, std::size_t threads, bool reports = false, std::uint64_t identity = 0,
                       std::optional<WorkerPlace> place = std::nullopt) {
    const auto [at, is_new] = work_.workers.try_emplace(id);
    WorkerModel& worker = at->second;
    if (is_new) {
      worker.identity = identity;
      worker.joined = input_.now;
      work_.suspects.on_worker_joined(identity);
    }
    worker.threads = threads;
    worker.reports = reports;
    worker.place = place;
    worker.owes_status = false;
    failures_.on_status(work_, id, input_.now);
  }

  void on_place_changed(WorkerId id, std::optional<WorkerPlace> place) { work_.workers.at(id).place = place; }

  /// The worker's connection is closed.
  void on_worker_lost(WorkerId worker, Loss loss) {
    invalidate_guesses();
    if (loss != Loss::dismissed) watch_.on_worker_lost(worker);
    if (loss == Loss::death) {
      asker_.guess_limit().on_worker_died();
      failures_.on_worker_died(work_, worker, times_, input_.now);
    }
    for (auto at = work_.attempts.begin(); at != work_.attempts.end();) {
      if (at->second.worker != worker) {
        ++at;
        continue;
      }
      at = retry(at, AskReason::worker_lost);
    }
    work_.workers.erase(worker);
  }

  /// The worker says this again in answer to each probe.
  void on_started(RequestId request, Duration ran, Instant now) {
    Attempt& attempt = expect(request, Attempt::State::asked)->second;
    if (attempt.queued()) attempt.started = now - std::clamp<Duration>(ran, {}, now - attempt.since);
    attempt.ran = ran;
  }

  void on_admitted(RequestId request) {
    Attempt& attempt = expect(request, Attempt::State::asked)->second;
    attempt.admitted = attempt.alone;
  }

  void on_offered(RequestId request, std::size_t size, Duration reported_time, Instant now) {
    Attempt& attempt = work_.attempts.at(request);
    attempt.enter(Attempt::State::offered);
    attempt.size = size;
    const Duration make_time = std::clamp<Duration>(reported_time, {}, now - attempt.since);
    measure_worker(attempt, make_time, now);
    if (Step* const step = work_.pending_step(attempt)) {
      if (work_.is_guess(attempt)) asker_.guess_limit().on_guess_made();
      const bool speculated = std::exchange(step->speculated, false);
      if (speculated && attempt.speculative && !times_.is_slow(make_time)) mark_beaten(attempt, *step);
      asker_.second_tries().on_made(
          make_time, speculated && (!attempt.speculative || times_.is_slow(make_time)), times_);
      times_.add(make_time);
      prefetch_.on_made(size, work_.offers - attempt.offers_before);
    }
    ++work_.offers;
  }

  /// `text` completes the sentence "the batch failed ...".
  void on_make_failed(RequestId request, const std::string& text, Instant now) {
    const auto at = expect(request, Attempt::State::asked);
    if (!at->second.early && !work_.is_guess(at->second) && !at->second.overdue) {
      WorkerModel& worker = work_.workers.at(at->second.worker);
      ++worker.failures;
      worker.failed_at = now;
      failures_.on_attempt_failed(work_, at->second, text);
    }
    retry(at, AskReason::make_failed);
  }

  void on_evicted(RequestId request) {
    retry(expect(request, Attempt::State::fetching), AskReason::evicted_by_worker);
  }

  void on_fetched(RequestId request, Instant now) {
    const auto at = expect(request, Attempt::State::fetching);
    work_.workers.at(at->second.worker).pace.on_fetched(now, at->second.since);
    land(at);
  }

  /// With an `error`, the fault is the loader's own, and no other worker is tried.
  void on_fetch_failed(RequestId request, const std::exception_ptr& error) {
    const auto at = expect(request, Attempt::State::fetching);
    Step* const step = work_.pending_step(at->second);
    if (step != nullptr && error && !work_.is_guess(at->second)) step->fail(error);
    retry(at, AskReason::transfer_failed);
  }

  // One of these four events answers each `PlaceBatch`.

  void on_placed() {
    const auto at = take_placement();
    Attempt& attempt = at->second;
    if (attempt.size == 0) {
      work_.emit(action::Drop{attempt.worker, at->first});
      return land(at);
    }
    attempt.enter(Attempt::State::fetching);
    attempt.since = input_.now;
    pass_.on_fetching(attempt.step);
    work_.emit(action::Fetch{attempt.worker, at->first});
  }

  void on_borrowed() { land(take_placement()); }

  void on_no_room() {
    auto& [request, attempt] = *take_placement();
    pass_.on_no_room();
    if (attempt.state() == Attempt::State::deferred) return;
    attempt.enter(Attempt::State::deferred);
    work_.emit(action::Defer{attempt.worker, request});
  }

  void on_place_failed(const std::exception_ptr& error) {
    const auto at = take_placement();
    if (!work_.is_guess(at->second)) work_.pending_step(at->second)->fail(error);
    work_.drop(at);
  }

  /// A round places the batches on offer, delivers what is due, fills the window and asks for its steps.
  void start_round(const RoundInput& input) {
    HEADRACE_ASSERT(!in_round_, "a round starts only when the last one has ended");
    in_round_ = true;
    input_ = input;
    threads_ = 0;
    for (const auto& [id, worker] : work_.workers) threads_ += worker.threads;
    prefetch_.update(threads_, input_.pool_batches);
    start_placing();
  }

  std::optional<Action> next_action() {
    HEADRACE_ASSERT(placing_ == 0 || !work_.actions.empty(),
                    "each PlaceBatch is answered before the next action");
    while (work_.actions.empty() && in_round_) advance_round();
    if (work_.actions.empty()) return std::nullopt;
    Action next = std::move(work_.actions.front());
    work_.actions.pop_front();
    return next;
  }

 private:
  /// The window takes no further steps while a connection has this much to send. The arguments of steps that
  /// were thrown away may be among it, so the window's own bound is not enough.
  static constexpr std::size_t max_unsent_bytes = 32 * mib;

  void begin_plan(std::uint64_t generation, Cursor from, Opening opening) noexcept {
    work_.window.start(generation, std::move(from));
    work_.suspects.keep_epoch(work_.window.epoch(), opening);
    asker_.guess_limit().on_plan();
    watch_.on_plan();
  }

  /// A request that has only just begun counts too. Were it forgotten and then hung, nothing would show why
  /// its worker starts no other, and a place has no second worker to turn to.
  [[nodiscard]] bool may_be_stuck(const Attempt& attempt) const noexcept {
    if (attempt.overdue) return true;
    if (attempt.wanted)
      return attempt.running() || (attempt.queued() && attempt.has_thread && !attempt.alone);
    return attempt.running() && input_.now - attempt.started > std::chrono::milliseconds{50};
  }

  Attempts::iterator expect(RequestId request, Attempt::State state) {
    const auto at = work_.attempts.find(request);
    HEADRACE_ASSERT(at != work_.attempts.end() && at->second.state() == state,
                    "an event fits its attempt's state");
    return at;
  }

  Attempts::iterator take_placement() {
    HEADRACE_ASSERT(placing_ != 0, "only a PlaceBatch is answered");
    return work_.attempts.find(std::exchange(placing_, 0));
  }

  /// Ends the attempt. The next round asks again if its step still needs that.
  Attempts::iterator retry(Attempts::iterator at, AskReason reason) {
    if (Step* const step = work_.pending_step(at->second)) step->next_reason = reason;
    return work_.end(at);
  }

  void land(Attempts::iterator at) {
    Step* const step = work_.pending_step(at->second);
    if (step == nullptr) {
      ++late_copies_;
      work_.end(at);
      return;
    }
    step->enter(Step::State::landed);
    step->request = at->first;
    step->size = at->second.size;
    watch_.on_landed();
    work_.suspects.forget(step->key());
    work_.workers.at(at->second.worker).has_delivered = true;
    work_.emit(action::Keep{at->second.worker, at->first});
    work_.attempts.erase(at);
  }

  void measure_worker(const Attempt& attempt, Duration make_time, Instant now) {
    WorkerModel& worker = work_.workers.at(attempt.worker);
    worker.has_made = true;
    worker.failures = 0;
    const bool slow = times_.is_slow(make_time);
    worker.slow_in_a_row = slow ? std::min(worker.slow_in_a_row + 1, WorkerModel::lag_limit) : 0;
    if (slow && !worker.lags()) return worker.pace.on_outlier(now);
    worker.pace.on_made(now, attempt.since, make_time);
  }

  /// The copy was quick, so the batch is not slow, and the workers that are still making it are.
  void mark_beaten(const Attempt& copy, const Step& step) {
    for (const auto& [request, attempt] : work_.attempts) {
      if (attempt.running() && attempt.worker != copy.worker && work_.pending_step(attempt) == &step)
        work_.workers.at(attempt.worker).slow_in_a_row = WorkerModel::lag_limit;
    }
  }

  /// A queued copy that has a thread shows whether its worker has come back, so it stays, unless it may be
  /// bad.
  void drop_needless_copies() {
    for (auto at = work_.attempts.begin(); at != work_.attempts.end();) {
      const Attempt& attempt = at->second;
      const bool needless = attempt.queued() &&
                            (!attempt.has_thread || work_.suspects.contains(attempt.key())) &&
                            work_.pending_step(attempt) == nullptr;
      at = needless ? work_.drop(at) : std::next(at);
    }
  }

  void advance_round() {
    if (!pass_.done()) return place_next_offer();
    failures_.enforce_deadlines(work_, input_.now);
    for (const auto& [request, attempt] : work_.attempts) {
      if (failures_.needs_probe(attempt, work_.workers.at(attempt.worker), input_.now))
        asker_.probe(attempt.worker);
    }
    drop_needless_copies();
    deliver();
    if (pass_.blocked() && input_.starving && evict_latest()) return start_placing();
    fill_and_assign();
    if (input_.starving && work_.window.steps().size() >= prefetch() && many_threads_idle(work_.workers) &&
        is_held_up_by_head(work_.window, times_, input_.now)) {
      prefetch_.deepen();
      fill_and_assign();
    }
    // A step may have been given up just now.
    deliver();
    watch_.on_round_ended(pass_.blocked(), prefetch());
    in_round_ = false;
  }

  void start_placing() { pass_.start(work_.attempts, work_.window); }

  void place_next_offer() {
    const RequestId request = pass_.advance(work_.window.steps());
    const auto at = work_.attempts.find(request);
    if (work_.pending_step(at->second) == nullptr) {
      ++late_copies_;
      work_.drop(at);
      return;
    }
    placing_ = request;
    // Another loader may need the caller's pool before this one's next epoch begins.
    if (shares_pool_ && work_.is_guess(at->second)) return on_no_room();
    work_.emit(action::PlaceBatch{.request = request, .size = at->second.size, .reserved = pass_.unplaced()});
  }

  /// An error ends the plan, and the trainer starts another from what it has consumed.
  void deliver() {
    StepWindow::Steps& steps = work_.window.steps();
    // A place's batches keep their order, whatever that of the others.
    std::set<WorkerPlace> held_up;
    for (auto at = steps.begin(); at != steps.end() && !work_.window.is_guess(at->first);) {
      const Step& step = at->second;
      if (step.pending() && ordered_) return;
      const std::optional<WorkerPlace> place = step.place();
      if (step.pending() || (place && held_up.contains(*place))) {
        if (place) held_up.insert(*place);
        ++at;
        continue;
      }
      const bool failed = step.state() == Step::State::failed;
      work_.emit(action::Deliver{.step = work_.window.number_of(at->first),
                                 .position = at->first,
                                 .batch = step.batch,
                                 .request = step.request,
                                 .error = step.error});
      ++input_.queued;
      input_.starving = false;
      at = steps.erase(at);
      if (failed) return stop_plan();
    }
  }

  /// Frees the latest batch that waits for an earlier one, to be asked for again. Gives false if there is
  /// none.
  bool evict_latest() {
    for (auto& [number, step] : std::views::reverse(work_.window.steps())) {
      if (step.state() != Step::State::landed || step.size == 0) continue;
      work_.emit(action::Release{step.request});
      step.enter(Step::State::pending);
      step.request = 0;
      step.next_reason = AskReason::evicted_by_loader;
      return true;
    }
    return false;
  }

  void fill_and_assign() {
    // Data is often not shuffled, so a batch that may be bad is not asked for again on a guess.
    const auto is_safe = [&](headrace::feed::BatchId batch) {
      return guesses_ && !work_.suspects.contains({batch}) &&
             std::ranges::none_of(work_.window.steps(), [&](const auto& entry) {
               return entry.second.pending() && entry.second.batch == batch;
             });
    };
    const StepWindow::Room room{.steps = prefetch() - std::min(prefetch(), input_.queued),
                                .pending = prefetch_.base()};
    if (input_.unsent_bytes < max_unsent_bytes) work_.window.fill(input_.batches, room, input_.now, is_safe);
    asker_.assign();
  }

  const Shard shard_;
  const bool ordered_;
  /// Batches land in the caller's own pool.
  const bool shares_pool_;
  /// The prefetch runs on into the next epoch.
  const bool guesses_;

  FailurePolicy failures_;
  PrefetchDepth prefetch_;
  MakeTimes times_;
  Work work_{shard_};

  bool in_round_ = false;
  /// The round keeps this up to date as it delivers.
  RoundInput input_;
  Asker asker_;
  StallWatch watch_;
  PlacementPass pass_{ordered_};
  /// The owner has yet to answer the `PlaceBatch` for this request, unless it is 0.
  RequestId placing_ = 0;
  std::size_t threads_ = 0;
  std::uint64_t late_copies_ = 0;
};

}  // namespace headrace::detail::feed
