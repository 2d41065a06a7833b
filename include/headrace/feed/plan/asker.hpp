#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <ranges>
#include <set>

#include "headrace/feed/plan/assignment.hpp"
#include "headrace/feed/plan/failure_policy.hpp"
#include "headrace/feed/plan/guess_limit.hpp"
#include "headrace/feed/plan/round.hpp"
#include "headrace/feed/plan/second_tries.hpp"
#include "headrace/feed/plan/work.hpp"

namespace headrace::detail::feed {

/// Starts a planner's attempts: it decides which steps to ask for now, and of whom. All that it refers to is
/// the planner's.
class Asker {
 public:
  Asker(const headrace::feed::LoaderOptions& options, Work& work, FailurePolicy& failures,
        const MakeTimes& times, const RoundInput& input)
      : work_{work},
        failures_{failures},
        times_{times},
        input_{input},
        ordered_{options.order == headrace::feed::Order::repeatable},
        batch_timeout_{options.batch_timeout},
        second_tries_{options} {}

  Asker(const Asker&) = delete;
  Asker& operator=(const Asker&) = delete;
  ~Asker() = default;

  [[nodiscard]] std::uint64_t asked_again() const noexcept { return asked_again_; }
  [[nodiscard]] GuessLimit& guess_limit() noexcept { return guess_limit_; }
  [[nodiscard]] SecondTries& second_tries() noexcept { return second_tries_; }

  /// Asks for the steps that nobody is making. While the trainer has nothing ready, it asks for stragglers
  /// too.
  void assign() {
    work_.recount(input_.now);
    speculating_ = is_speculating();
    std::size_t stragglers_left = input_.queued == 0 ? max_stragglers_per_round : 0;
    std::set<WorkerPlace> held_up;
    for (auto& [position, step] : work_.window.steps()) {
      if (!step.pending() || step.live.any_needs_room) continue;
      if (const std::optional<WorkerPlace> place = step.place()) {
        // No other worker could take it over, and no step may pass an earlier one of its place.
        if (step.live.workers.empty() && !held_up.contains(*place)) ask_afresh(position, step);
        if (step.live.workers.empty()) held_up.insert(*place);
      } else if (work_.window.is_guess(position)) {
        ask_guess(position, step);
      } else if (step.live.workers.empty()) {
        ask_afresh(position, step);
      } else if (stragglers_left != 0 && is_straggler(step, input_.now, {}) &&
                 !failures_.give_up_if_hung(work_, step, times_, input_.now)) {
        --stragglers_left;
        ask_again(position, step);
      }
    }
  }

  void probe(WorkerId id) {
    WorkerModel& worker = work_.workers.at(id);
    if (worker.owes_status || input_.now - worker.probed_at < WorkerModel::probe_interval) return;
    worker.owes_status = true;
    worker.probed_at = input_.now;
    work_.emit(action::Probe{id});
  }

 private:
  static constexpr std::size_t max_stragglers_per_round = 64;

  /// A guess is asked for only once.
  void ask_guess(std::uint64_t position, Step& step) {
    if (step.asks != 0 || work_.suspects.contains(step.key())) return;
    const GuessLimit::Limit limit = guess_limit_.of(work_.workers);
    if (position - work_.window.end() >= limit.steps) return;
    const WorkerId worker = choose_worker(work_.workers, step, input_.now, limit.spared).worker;
    if (worker != 0) ask(worker, position, step, step.next_reason);
  }

  void ask_afresh(std::uint64_t position, Step& step) {
    const FailurePolicy::Ruling ruling = failures_.rule_on(work_, step, input_.now);
    if (ruling.next == FailurePolicy::Next::none) return;
    if (ruling.next == FailurePolicy::Next::ordinary_try) {
      const WorkerId worker = choose_worker(work_.workers, step, input_.now).worker;
      if (worker != 0) ask(worker, position, step, step.next_reason);
      return;
    }
    const WorkerId chosen = choose_for_last_try(work_.workers, step, ruling.last_loss, ruling.joined_after);
    if (chosen != 0) return ask(chosen, position, step, AskReason::worker_lost);
    for (const auto& [id, worker] : work_.workers) {
      if (!worker.alive_since(ruling.last_loss)) probe(id);
    }
  }

  void ask_again(std::uint64_t position, Step& step) {
    using Kind = SecondTry::Kind;
    const Attempt& latest = *step.live.latest;
    if (latest.running() && times_.is_slow(input_.now - latest.started)) probe(latest.worker);
    const SecondTry second = second_tries_.choose(step, work_.workers, times_, input_.now, speculating_);
    if (second.kind == Kind::none || copy_may_starve_others(step)) return;
    const RequestId replaced = step.live.latest_request;
    const bool speculative =
        second.kind == Kind::speculative_copy || (second.kind == Kind::move && latest.speculative);
    ask(second.worker, position, step, AskReason::straggler);
    work_.attempts.at(last_request_).speculative = speculative;
    step.speculated |= speculative;
    speculating_ |= speculative;
    if (second.kind != Kind::move) return;
    const auto at = work_.attempts.find(replaced);
    step.moved_from = at->second.worker;
    work_.drop(at);
  }

  /// The batch may hang wherever it is made, so it gets no last thread while the trainer could use others.
  /// But it must have its second try before its deadline.
  [[nodiscard]] bool copy_may_starve_others(const Step& step) const noexcept {
    const Attempt& latest = *step.live.latest;
    if (ordered_ || !latest.running() || work_.workers.at(latest.worker).silent(input_.now)) return false;
    if (batch_timeout_ != Duration{} && input_.now - step.live.first_start >= batch_timeout_ / 2)
      return false;
    std::size_t threads = 0;
    std::size_t held = step.live.workers.size();
    for (const auto& [id, worker] : work_.workers) {
      threads += worker.threads;
      held += worker.load.overdue;
    }
    bool others_go_on = false;
    for (const auto& [position, other] : work_.window.steps()) {
      if (&other == &step || !other.pending() || work_.window.is_guess(position)) continue;
      // A step that is bound to a place may be queued behind this one, and cannot move to the spare thread.
      if (other.place() && other.live.running == 0) continue;
      const Duration ran = other.live.running != 0 ? input_.now - other.live.first_start : Duration{};
      if (times_.is_slow(ran)) held += other.live.running;
      others_go_on |= ran < times_.stuck_after();
    }
    return others_go_on && threads <= held + 1;
  }

  /// A copy that is stuck too does not hold up the others.
  [[nodiscard]] bool is_speculating() const noexcept {
    return std::ranges::any_of(work_.window.steps() | std::views::values, [&](const Step& step) {
      return step.pending() && step.speculated && input_.now - step.last_progress < times_.stuck_after();
    });
  }

  void ask(WorkerId worker, std::uint64_t position, Step& step, AskReason reason) {
    ++last_request_;
    Attempt& attempt = work_.attempts[last_request_];
    attempt.worker = worker;
    attempt.run = work_.window.run();
    attempt.step = position;
    attempt.batch = step.batch;
    attempt.wanted = step.wanted;
    attempt.since = input_.now;
    attempt.offers_before = work_.offers;
    attempt.early = work_.window.is_guess(position);
    // A worker that has a copy already is at stake anyway.
    attempt.alone = step.next_try_is_last() && std::ranges::count(step.live.workers, worker) == 0;
    attempt.admitted = attempt.alone && !work_.workers.at(worker).reports;
    if (step.asks != 0) ++asked_again_;
    ++step.asks;
    work_.count(last_request_, attempt, input_.now);
    work_.emit(
        action::Ask{worker, last_request_, attempt.batch, position, reason, attempt.alone, step.wanted});
  }

  Work& work_;
  FailurePolicy& failures_;
  const MakeTimes& times_;
  const RoundInput& input_;
  const bool ordered_;
  /// Zero sets no deadline.
  const Duration batch_timeout_;
  SecondTries second_tries_;
  GuessLimit guess_limit_;
  RequestId last_request_ = 0;
  /// Some step has a speculative copy under way.
  bool speculating_ = false;
  std::uint64_t asked_again_ = 0;
};

}  // namespace headrace::detail::feed
