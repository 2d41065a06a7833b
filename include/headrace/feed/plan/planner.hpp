#pragma once

#include <algorithm>
#include <chrono>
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
#include "headrace/feed/plan/diagnosis.hpp"
#include "headrace/feed/plan/placement_pass.hpp"
#include "headrace/feed/plan/prefetch_depth.hpp"
#include "headrace/feed/plan/round.hpp"
#include "headrace/feed/plan/second_tries.hpp"
#include "headrace/feed/plan/step_window.hpp"
#include "headrace/feed/plan/suspects.hpp"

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
        batch_timeout_{options.batch_timeout},
        worker_timeout_{options.worker_timeout},
        shares_pool_{options.pool.has_value()},
        prefetch_{options},
        second_tries_{options} {}

  [[nodiscard]] const Shard& shard() const noexcept { return shard_; }
  [[nodiscard]] const StepWindow& window() const noexcept { return window_; }
  [[nodiscard]] const WorkerModels& workers() const noexcept { return workers_; }
  [[nodiscard]] const PlannerCounts& counts() const noexcept { return counts_; }
  [[nodiscard]] const Stall& stall() const noexcept { return stall_; }
  [[nodiscard]] std::size_t prefetch() const noexcept { return prefetch_.depth(); }
  [[nodiscard]] const MakeTimes& make_times() const noexcept { return times_; }
  [[nodiscard]] const Suspects& suspects() const noexcept { return suspects_; }
  [[nodiscard]] const Attempts& attempts() const noexcept { return attempts_; }

  // The trainer causes these events.

  /// Replaces the plan with the steps of an epoch that `from` has not consumed. If those were guessed, it
  /// gives true, and the next actions only deliver the batches that have landed. They need no round.
  bool start_plan(std::uint64_t generation, Cursor from) {
    const bool guessed = window_.has_guessed(from);
    if (!guessed) stop_plan();
    window_.start(generation, std::move(from));
    suspects_.keep_epoch(window_.epoch());
    stall_ = {stall_.bottleneck, std::nullopt, std::nullopt};
    if (guessed) deliver();
    return guessed;
  }

  /// Payload that is on its way cannot be called back, so it is thrown away when it lands. Nor can a thread
  /// that may be stuck, and the planner must go on knowing of that.
  void stop_plan() {
    for (auto at = attempts_.begin(); at != attempts_.end();) {
      const Attempt& attempt = at->second;
      const bool may_be_stuck =
          attempt.running() && input_.now - attempt.started > std::chrono::milliseconds{50};
      at = attempt.fetching() || attempt.overdue || may_be_stuck ? std::next(at) : drop(at);
    }
    for (const auto& [number, step] : window_.steps()) {
      if (step.state() == Step::State::landed) emit(action::Release{step.request});
    }
    window_.stop();
  }

  // Workers cause these events. The owner has checked each against `attempts`.

  /// The worker has joined, or has sent its status again. `reports` is as in `WorkerModel`.
  void on_worker_ready(WorkerId id, std::size_t threads, bool reports = false) {
    const auto [at, is_new] = workers_.try_emplace(id);
    WorkerModel& worker = at->second;
    if (is_new) worker.joined = input_.now;
    worker.threads = threads;
    worker.reports = reports;
    worker.owes_status = false;
  }

  /// The worker's connection is closed. Unless it `died`, the loader chose to close it.
  void on_worker_lost(WorkerId worker, bool died) {
    if (died) suspects_.on_worker_died(input_.now, workers_.size() - 1);
    const bool explained = std::ranges::any_of(attempts_, [&](const auto& entry) {
      return entry.second.worker == worker && entry.second.admitted && entry.second.unmade();
    });
    for (auto at = attempts_.begin(); at != attempts_.end();) {
      if (at->second.worker != worker) {
        ++at;
        continue;
      }
      if (died && (!explained || at->second.admitted)) count_loss(at->second);
      at = retry(at, AskReason::worker_lost);
    }
    workers_.erase(worker);
  }

  void on_started(RequestId request, Duration ago, Instant now) {
    Attempt& attempt = expect(request, Attempt::State::asked)->second;
    attempt.started = now - std::clamp<Duration>(ago, {}, now - attempt.since);
  }

  void on_admitted(RequestId request) {
    Attempt& attempt = expect(request, Attempt::State::asked)->second;
    attempt.admitted = attempt.alone;
  }

  void on_offered(RequestId request, std::size_t size, Duration reported_time, Instant now) {
    Attempt& attempt = attempts_.at(request);
    attempt.enter(Attempt::State::offered);
    attempt.size = size;
    const Duration make_time = std::clamp<Duration>(reported_time, {}, now - attempt.since);
    measure_worker(attempt, make_time, now);
    if (Step* const step = pending_step(attempt)) {
      const bool speculated = std::exchange(step->speculated, false);
      if (speculated && attempt.speculative && !times_.is_slow(make_time)) mark_beaten(attempt, *step);
      second_tries_.on_made(make_time, speculated && (!attempt.speculative || times_.is_slow(make_time)),
                            times_);
      times_.add(make_time);
      prefetch_.on_made(size, offers_ - attempt.offers_before);
    }
    ++offers_;
  }

  /// `text` completes the sentence "the batch failed ...".
  void on_make_failed(RequestId request, const std::string& text, Instant now) {
    const auto at = expect(request, Attempt::State::asked);
    if (!is_guess(at->second) && !at->second.overdue) {
      WorkerModel& worker = workers_.at(at->second.worker);
      ++worker.failures;
      worker.failed_at = now;
      count_failure(at->second, text);
    }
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
    if (step != nullptr && error && !is_guess(at->second)) fail(*step, error);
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
    if (!is_guess(at->second)) fail(*pending_step(at->second), error);
    drop(at);
  }

  /// A round places the batches on offer, delivers what is due, fills the window and asks for its steps.
  void start_round(const RoundInput& input) {
    HEADRACE_ASSERT(!in_round_, "a round starts only when the last one has ended");
    in_round_ = true;
    input_ = input;
    threads_ = 0;
    for (const auto& [id, worker] : workers_) threads_ += worker.threads;
    prefetch_.update(threads_, input_.pool_batches);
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
  static constexpr std::size_t max_stragglers_per_round = 64;

  void emit(Action next) { actions_.push_back(std::move(next)); }

  Step* pending_step(const Attempt& attempt) noexcept {
    return attempt.overdue ? nullptr : window_.find_pending(attempt.run, attempt.step);
  }

  /// Nothing that goes wrong with a guess is shown. It is asked for again if a plan comes to need it.
  [[nodiscard]] bool is_guess(const Attempt& attempt) const noexcept {
    return attempt.run == window_.run() ? window_.is_guess(attempt.step)
                                        : attempt.batch.epoch != window_.epoch();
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
    suspects_.forget(step->batch);
    workers_.at(at->second.worker).has_delivered = true;
    emit(action::Keep{at->second.worker, at->first});
    attempts_.erase(at);
  }

  static void fail(Step& step, std::exception_ptr error) noexcept {
    step.enter(Step::State::failed);
    step.error = std::move(error);
  }

  void measure_worker(const Attempt& attempt, Duration make_time, Instant now) {
    WorkerModel& worker = workers_.at(attempt.worker);
    worker.failures = 0;
    const bool slow = times_.is_slow(make_time);
    worker.slow_in_a_row = slow ? std::min(worker.slow_in_a_row + 1, WorkerModel::lag_limit) : 0;
    if (slow && !worker.lags()) return worker.pace.on_outlier(now);
    worker.pace.on_made(now, attempt.since, make_time);
  }

  /// The copy was quick, so the batch is not slow, and the workers that are still making it are.
  void mark_beaten(const Attempt& copy, const Step& step) {
    for (const auto& [request, attempt] : attempts_) {
      if (attempt.running() && attempt.worker != copy.worker && pending_step(attempt) == &step)
        workers_.at(attempt.worker).slow_in_a_row = WorkerModel::lag_limit;
    }
  }

  // These deal with bad batches.

  /// A batch may kill its worker as it is sent too, since memory that is attached is read only then.
  void count_loss(const Attempt& attempt) {
    if (attempt.needs_room() || attempt.overdue || (attempt.alone && !attempt.admitted)) return;
    Step* const step = pending_step(attempt);
    if (step == nullptr && attempt.run == window_.run()) return;
    if (step != nullptr) step->lost_in_transfer |= attempt.fetching();
    const Duration waited = input_.now - attempt.since;
    const bool stalled = attempt.fetching() && waited >= worker_timeout_ / 2;
    if (!attempt.admitted || !stalled) return suspects_.on_loss(attempt.batch, input_.now, attempt.admitted);
    // The path is at fault, so skipping the batch would only lose the next one too.
    suspects_.forget(attempt.batch);
    if (step == nullptr || is_guess(attempt)) return;
    fail(*step,
         note_failure(attempt.batch,
                      "because its transfer stalled on its last try; if small messages pass and large ones "
                      "do not, check the MTU of the path"));
  }

  std::exception_ptr note_failure(headrace::feed::BatchId batch, const std::string& text) {
    const auto error = Internals::make<headrace::feed::BatchError>(batch, text);
    ++counts_.failures;
    counts_.last_failure = error.what();
    return std::make_exception_ptr(error);
  }

  void count_failure(const Attempt& attempt, const std::string& text) {
    const std::exception_ptr error = note_failure(attempt.batch, text);
    Step* const step = pending_step(attempt);
    if (step == nullptr) return;
    if (std::ranges::count(step->failed_on, attempt.worker) == 0) step->failed_on.push_back(attempt.worker);
    // A spare copy, asked of a broken worker, must not cost a batch that a healthy one is making. But one
    // that is queued may never start.
    const auto is_other_copy = [&](const auto& entry) {
      const Attempt& other = entry.second;
      return &other != &attempt && pending_step(other) == step && !(other.queued() && is_late(attempt));
    };
    if (step->asks > 1 && std::ranges::any_of(attempts_, is_other_copy)) return;
    ++step->failures;
    if (on_error_ != headrace::feed::OnError::retry || step->failures > retries_) give_up(*step, error);
  }

  void give_up(Step& step, std::exception_ptr error) {
    if (on_error_ != headrace::feed::OnError::skip) return fail(step, std::move(error));
    step.enter(Step::State::skipped);
  }

  [[nodiscard]] bool is_late(const Attempt& attempt) const noexcept {
    return batch_timeout_ != Duration{} && attempt.running() &&
           input_.now - attempt.started >= batch_timeout_;
  }

  void enforce_deadlines() {
    for (auto& [request, attempt] : attempts_) {
      if (attempt.overdue || !is_late(attempt)) continue;
      Step* const step = pending_step(attempt);
      if (step != nullptr) step->next_reason = AskReason::timed_out;
      if (step != nullptr && !is_guess(attempt))
        count_failure(attempt,
                      "because it was not made within batch_timeout, " + format_duration(batch_timeout_));
      attempt.overdue = true;
      suspects_.on_hung(attempt.batch);
    }
  }

  /// A queued copy that has a thread shows whether its worker has come back, so it stays, unless it may be
  /// bad.
  void drop_needless_copies() {
    for (auto at = attempts_.begin(); at != attempts_.end();) {
      const Attempt& attempt = at->second;
      const bool needless = attempt.queued() && (!attempt.has_thread || suspects_.contains(attempt.batch)) &&
                            pending_step(attempt) == nullptr;
      at = needless ? drop(at) : std::next(at);
    }
  }

  /// With no `batch_timeout`, only a batch that has hung on a second try too is given up.
  bool give_up_if_hung(Step& step) {
    const Duration waited = input_.now - step.last_progress;
    if (batch_timeout_ != Duration{} || step.live.running + step.losses < 2 || !step.live.latest->running() ||
        waited < times_.hung_after())
      return false;
    for (auto& [request, attempt] : attempts_)
      attempt.overdue |= attempt.running() && attempt.batch == step.batch;
    suspects_.on_hung(step.batch);
    give_up(step, note_failure(step.batch, "because it hung on each of " + std::to_string(step.cost()) +
                                               " tries, for at least " + format_duration(waited)));
    return true;
  }

  // These sum up the attempts, for each worker and each step.

  void recount() {
    for (auto& [id, worker] : workers_) worker.load = {};
    for (auto& [number, step] : window_.steps()) {
      // The list keeps its memory, since this runs in every round.
      step.live.workers.clear();
      step.live = {.workers = std::move(step.live.workers)};
      step.losses = suspects_.losses(step.batch);
      step.overdue = 0;
    }
    for (auto& [request, attempt] : attempts_) {
      if (attempt.unmade() && (attempt.overdue || attempt.run != window_.run())) rejoin(attempt);
      count(request, attempt);
    }
  }

  /// A thread that is still making a batch counts for any step that wants that batch.
  void rejoin(Attempt& attempt) {
    for (auto& [position, step] : window_.steps()) {
      if (step.batch != attempt.batch) continue;
      attempt.run = window_.run();
      attempt.step = position;
      step.asks = std::max<std::size_t>(step.asks, 1);
      if (attempt.overdue) ++step.overdue;
      return;
    }
  }

  void count(RequestId request, Attempt& attempt) {
    WorkerModel& worker = workers_.at(attempt.worker);
    attempt.has_thread = worker.load.unmade < worker.threads;
    // A worker starts one trainer's requests in order.
    if (!worker.reports && attempt.queued() && attempt.has_thread) attempt.started = input_.now;
    worker.load.add(attempt);
    Step* const step = pending_step(attempt);
    if (step == nullptr) return;
    worker.load.has_suspect |= attempt.alone && !attempt.needs_room();
    step->add(request, attempt);
  }

  void advance_round() {
    if (!pass_.done()) return place_next_offer();
    enforce_deadlines();
    drop_needless_copies();
    deliver();
    if (pass_.blocked() && input_.starving && evict_latest()) return start_placing();
    fill_and_assign();
    if (input_.starving && window_.steps().size() >= prefetch() && many_threads_idle(workers_) &&
        is_held_up_by_head(window_, times_, input_.now)) {
      prefetch_.deepen();
      fill_and_assign();
    }
    // A step may have been given up just now.
    deliver();
    update_stall();
    in_round_ = false;
  }

  void start_placing() { pass_.start(attempts_, window_); }

  void place_next_offer() {
    const RequestId request = pass_.advance(window_.steps());
    const auto at = attempts_.find(request);
    if (pending_step(at->second) == nullptr) {
      ++counts_.late_copies;
      drop(at);
      return;
    }
    placing_ = request;
    // Another loader may need the caller's pool before this one's next epoch begins.
    if (shares_pool_ && is_guess(at->second)) return on_no_room();
    emit(action::Place{.request = request, .size = at->second.size, .reserved = pass_.unplaced()});
  }

  /// An error ends the plan, and the trainer starts another from what it has consumed.
  void deliver() {
    StepWindow::Steps& steps = window_.steps();
    for (auto at = steps.begin(); at != steps.end() && !window_.is_guess(at->first);) {
      const Step& step = at->second;
      if (step.pending() && ordered_) return;
      if (step.pending()) {
        ++at;
        continue;
      }
      const bool failed = step.state() == Step::State::failed;
      emit(action::Deliver{.step = window_.number_of(at->first),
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

  void fill_and_assign() {
    // Data is often not shuffled, so a batch that may be bad is not asked for again on a guess.
    const auto is_safe = [&](headrace::feed::BatchId batch) {
      return !suspects_.contains(batch) && std::ranges::none_of(window_.steps(), [&](const auto& entry) {
        return entry.second.pending() && entry.second.batch == batch;
      });
    };
    const StepWindow::Room room{.steps = prefetch() - std::min(prefetch(), input_.queued),
                                .pending = prefetch_.base()};
    if (input_.batches != 0) window_.fill(input_.batches, room, input_.now, is_safe);
    assign();
  }

  /// Asks for the steps that nobody is making. While the trainer has nothing ready, it asks for stragglers
  /// too. A guess is asked for only once.
  void assign() {
    recount();
    speculating_ = is_speculating();
    std::size_t stragglers_left = input_.queued == 0 ? max_stragglers_per_round : 0;
    for (auto& [position, step] : window_.steps()) {
      if (!step.pending() || step.live.any_needs_room) continue;
      if (window_.is_guess(position) && (step.asks != 0 || suspects_.contains(step.batch))) continue;
      if (step.live.workers.empty()) {
        ask_afresh(position, step);
      } else if (stragglers_left != 0 && is_straggler(step, input_.now, {}) && !give_up_if_hung(step)) {
        --stragglers_left;
        ask_again(position, step);
      }
    }
  }

  void ask_afresh(std::uint64_t position, Step& step) {
    using Verdict = Suspects::Verdict;
    const auto any_worker = [&](auto holds) {
      return std::ranges::any_of(workers_ | std::views::values, holds);
    };
    if (step.overdue != 0 && (step.cost() >= max_cost || !any_worker(&WorkerModel::has_threads)))
      return give_up(step, note_failure(step.batch, "because it has hung past its deadline on every try"));
    const Verdict verdict = suspects_.judge(step.batch, input_.now);
    if (verdict == Verdict::wait) return;
    if (verdict == Verdict::ordinary) {
      const WorkerId worker = choose_worker(workers_, step, input_.now).worker;
      if (worker != 0) ask(worker, position, step, step.next_reason);
      return;
    }
    const Instant last_loss = suspects_.last_loss(step.batch);
    const Instant joined_after = verdict == Verdict::blamed ? last_loss : Instant::min();
    const auto may_try = [&](const WorkerModel& worker) { return worker.joined >= joined_after; };
    if (verdict == Verdict::to_blame || (verdict == Verdict::blamed && !any_worker(may_try))) {
      return give_up(step, note_failure(step.batch, "because " + std::to_string(step.losses) +
                                                        " workers were lost while they made it"));
    }
    const WorkerId chosen = choose_for_last_try(workers_, step, last_loss, joined_after);
    if (chosen != 0) return ask(chosen, position, step, AskReason::worker_lost);
    for (const auto& [id, worker] : workers_) {
      if (!worker.alive_since(last_loss)) probe(id);
    }
  }

  void ask_again(std::uint64_t position, Step& step) {
    using Kind = SecondTry::Kind;
    const Attempt& latest = *step.live.latest;
    if (latest.running() && times_.is_slow(input_.now - latest.started)) probe(latest.worker);
    const SecondTry second = second_tries_.choose(step, workers_, times_, input_.now, speculating_);
    if (second.kind == Kind::none) return;
    const RequestId replaced = step.live.latest_request;
    const bool speculative =
        second.kind == Kind::speculative_copy || (second.kind == Kind::move && latest.speculative);
    ask(second.worker, position, step, AskReason::straggler);
    attempts_.at(last_request_).speculative = speculative;
    step.speculated |= speculative;
    speculating_ |= speculative;
    if (second.kind == Kind::move) drop(attempts_.find(replaced));
  }

  /// A copy that is stuck too does not hold up the others.
  [[nodiscard]] bool is_speculating() const noexcept {
    return std::ranges::any_of(window_.steps() | std::views::values, [&](const Step& step) {
      return step.pending() && step.speculated && input_.now - step.last_progress < times_.stuck_after();
    });
  }

  void probe(WorkerId id) {
    WorkerModel& worker = workers_.at(id);
    if (worker.owes_status || input_.now - worker.probed_at < WorkerModel::probe_interval) return;
    worker.owes_status = true;
    worker.probed_at = input_.now;
    emit(action::Probe{id});
  }

  void ask(WorkerId worker, std::uint64_t position, Step& step, AskReason reason) {
    ++last_request_;
    Attempt& attempt = attempts_[last_request_];
    attempt.worker = worker;
    attempt.run = window_.run();
    attempt.step = position;
    attempt.batch = step.batch;
    attempt.since = input_.now;
    attempt.offers_before = offers_;
    // A worker that has a copy already is at stake anyway.
    attempt.alone = step.next_try_is_last() && std::ranges::count(step.live.workers, worker) == 0;
    attempt.admitted = attempt.alone && !workers_.at(worker).reports;
    if (step.asks != 0) ++counts_.asked_again;
    ++step.asks;
    count(last_request_, attempt);
    emit(action::Ask{worker, last_request_, attempt.batch, position, reason, attempt.alone});
  }

  /// A worker is no use if its threads are all past their deadlines, or it starts nothing for as long.
  [[nodiscard]] bool is_usable(const WorkerModel& worker) const noexcept {
    const Instant since = std::max(worker.load.oldest_queued, worker.pace.last_made());
    const bool starts_nothing = batch_timeout_ != Duration{} && worker.load.running == 0 && since != never &&
                                input_.now - since >= batch_timeout_;
    return worker.has_threads() && !starts_nothing;
  }

  void update_stall() {
    using headrace::feed::Bottleneck;
    const auto* const head = window_.head();
    bool any_fetching = false;
    bool awaited_fetching = false;
    for (const auto& [request, attempt] : attempts_) {
      if (!attempt.fetching()) continue;
      any_fetching = true;
      awaited_fetching |= !ordered_ || (head != nullptr && attempt.step == head->first);
    }
    stall_.bottleneck = awaited_fetching ? Bottleneck::network
                        : pass_.blocked()
                            ? Bottleneck::trainer
                            : bottleneck_in_making(window_, workers_, times_, prefetch(), input_.now);
    const auto since = [&](std::optional<Instant> start, bool holds) -> std::optional<Instant> {
      if (!holds || !input_.starving || !window_.active()) return std::nullopt;
      return start.value_or(input_.now);
    };
    stall_.without_room_since =
        since(stall_.without_room_since, pass_.blocked() && !any_fetching && !input_.memory_returning);
    const bool any_usable =
        std::ranges::any_of(workers_, [&](const auto& entry) { return is_usable(entry.second); });
    stall_.without_workers_since = since(stall_.without_workers_since, !any_usable);
  }

  const Shard shard_;
  const bool ordered_;
  const headrace::feed::OnError on_error_;
  const std::uint32_t retries_;
  /// Zero sets no deadline.
  const Duration batch_timeout_;
  const Duration worker_timeout_;
  /// Batches land in the caller's own pool.
  const bool shares_pool_;

  PrefetchDepth prefetch_;
  SecondTries second_tries_;
  MakeTimes times_;
  Suspects suspects_;
  StepWindow window_{shard_};
  WorkerModels workers_;
  Attempts attempts_;
  RequestId last_request_ = 0;
  /// This counts the batches that have been offered.
  std::uint64_t offers_ = 0;
  std::deque<Action> actions_;

  bool in_round_ = false;
  /// The round keeps this up to date as it delivers.
  RoundInput input_;
  PlacementPass pass_{ordered_};
  /// The owner has yet to answer the `Place` for this request, unless it is 0.
  RequestId placing_ = 0;
  std::size_t threads_ = 0;
  /// Some step has a speculative copy under way.
  bool speculating_ = false;
  Stall stall_;
  PlannerCounts counts_;
};

}  // namespace headrace::detail::feed
