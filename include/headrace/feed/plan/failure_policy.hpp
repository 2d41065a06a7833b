#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <limits>
#include <string>
#include <utility>

#include "headrace/core/internals.hpp"
#include "headrace/feed/plan/make_times.hpp"
#include "headrace/feed/plan/work.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// Decides what becomes of a step whose batch throws, hangs or kills its worker: another try, an error or a
/// skip.
class FailurePolicy {
 public:
  enum class Next : std::uint8_t { none, ordinary_try, last_try };

  /// The times are for a last try, and are as `choose_for_last_try` takes them.
  struct Ruling {
    Next next = Next::none;
    Instant last_loss{};
    Instant joined_after{};
  };

  explicit FailurePolicy(const headrace::feed::LoaderOptions& options) noexcept
      : on_error_{options.on_error},
        retries_{options.retries},
        batch_timeout_{options.batch_timeout},
        worker_timeout_{options.worker_timeout} {}

  /// These count the failures, and give the words of the latest.
  [[nodiscard]] std::uint64_t count() const noexcept { return count_; }
  [[nodiscard]] const std::string& latest() const noexcept { return latest_; }

  /// A worker is no use if its threads are all past their deadlines, or it starts nothing for as long.
  [[nodiscard]] bool is_usable(const WorkerModel& worker, Instant now) const noexcept {
    const Instant since = std::max(worker.load.oldest_queued, worker.pace.last_made());
    const bool starts_nothing = batch_timeout_ != Duration{} && worker.load.running == 0 && since != never &&
                                now - since >= batch_timeout_;
    return worker.has_threads() && !starts_nothing;
  }

  /// The worker and its attempts are still in `work`.
  void on_worker_died(Work& work, WorkerId worker, const MakeTimes& times, Instant now) {
    work.suspects.on_worker_died(now, work.workers.size() - 1);
    const bool was_alone = std::ranges::any_of(work.attempts, [&](const auto& entry) {
      return entry.second.worker == worker && entry.second.admitted && entry.second.unmade();
    });
    const std::size_t reach = queue_reach(work.workers.at(worker), times);
    std::size_t position = 0;
    for (const auto& [request, attempt] : work.attempts) {
      if (attempt.worker != worker) continue;
      if (attempt.unmade()) ++position;
      const bool never_began = attempt.queued() && !attempt.admitted && position > reach;
      if (!never_began && (!was_alone || attempt.admitted)) count_loss(work, attempt, now);
    }
    for (const auto& [position, step] : work.window.steps()) {
      if (!was_alone && step.pending() && step.moved_from == worker && work.suspects.losses(step.key()) == 0)
        work.suspects.on_loss(step.key(), now, false, work.workers.at(worker).identity);
    }
  }

  /// `text` completes the sentence "the batch failed ...".
  void on_attempt_failed(Work& work, const Attempt& attempt, const std::string& text) {
    const std::exception_ptr error = note_failure(attempt.batch, text);
    Step* const step = work.pending_step(attempt);
    if (step == nullptr) return;
    if (std::ranges::count(step->failed_on, attempt.worker) == 0) step->failed_on.push_back(attempt.worker);
    // A spare copy, asked of a broken worker, must not cost a batch that a healthy one is making. But one
    // that is queued may never start.
    const auto is_other_copy = [&](const auto& entry) {
      const Attempt& other = entry.second;
      return &other != &attempt && work.pending_step(other) == step && !(other.queued() && is_late(attempt));
    };
    if (step->asks > 1 && std::ranges::any_of(work.attempts, is_other_copy)) return;
    ++step->failures;
    if (on_error_ != headrace::feed::OnError::retry || step->failures > retries_) give_up(*step, error);
  }

  /// Says whether to ask the attempt's worker how long it has run. One that does not report is asked all the
  /// while, since only its answers show that it is running.
  [[nodiscard]] bool needs_probe(const Attempt& attempt, const WorkerModel& worker,
                                 Instant now) const noexcept {
    return batch_timeout_ != Duration{} && attempt.running() && !attempt.overdue &&
           (!worker.reports || now - attempt.started >= batch_timeout_);
  }

  /// A worker that does not report is taken to have run between two answers, but not through a silence.
  void on_status(Work& work, WorkerId id, Instant now) const {
    WorkerModel& worker = work.workers.at(id);
    const Instant previous = std::exchange(worker.status_at, now);
    if (worker.reports || batch_timeout_ == Duration{}) return;
    for (auto& [request, attempt] : work.attempts) {
      if (attempt.worker != id || !attempt.running()) continue;
      attempt.ran += std::min(now - std::max(previous, attempt.started), WorkerModel::probe_interval);
    }
  }

  void enforce_deadlines(Work& work, Instant now) {
    for (auto& [request, attempt] : work.attempts) {
      if (attempt.overdue || !is_late(attempt)) continue;
      Step* const step = work.pending_step(attempt);
      if (step != nullptr) step->next_reason = AskReason::timed_out;
      attempt.excused = may_be_held_up(work, attempt, now);
      if (step != nullptr && !work.is_guess(attempt) && !attempt.excused)
        on_attempt_failed(work, attempt,
                          "because it was not made within batch_timeout, " + format_duration(batch_timeout_));
      attempt.overdue = true;
      work.suspects.on_hung(attempt.key());
    }
  }

  /// With no `batch_timeout`, only a batch that has hung on a second try too is given up.
  bool give_up_if_hung(Work& work, Step& step, const MakeTimes& times, Instant now) {
    const Duration waited = now - step.last_progress;
    if (batch_timeout_ != Duration{} || step.live.running + step.losses < 2 || !step.live.latest->running() ||
        waited < times.hung_after() || work.workers.at(step.live.latest->worker).silent(now))
      return false;
    for (auto& [request, attempt] : work.attempts)
      attempt.overdue |= attempt.running() && attempt.key() == step.key();
    work.suspects.on_hung(step.key());
    give_up(step, note_failure(step.batch, "because it hung on each of " + std::to_string(step.cost()) +
                                               " tries, for at least " + format_duration(waited)));
    return true;
  }

  /// Says what comes next for a step that nobody is making, and may give it up.
  Ruling rule_on(Work& work, Step& step, Instant now) {
    using Verdict = Suspects::Verdict;
    const auto any_worker = [&](auto holds) { return any_serving(work.workers, step.place(), holds); };
    const auto has_threads = [](const WorkerModel& worker) { return worker.has_threads(); };
    if (step.overdue != 0 && (step.cost() >= max_cost || !any_worker(has_threads))) {
      give_up(step, note_failure(step.batch, "because it has hung past its deadline on every try"));
      return {};
    }
    const Verdict verdict = work.suspects.judge(step.key(), now);
    if (verdict == Verdict::wait) return {};
    if (verdict == Verdict::ordinary) return {Next::ordinary_try};
    const Instant last_loss = work.suspects.last_loss(step.key());
    if (verdict == Verdict::isolate) return {Next::last_try, last_loss, Instant::min()};
    const auto is_new = [&](const WorkerModel& worker) { return worker.joined >= last_loss; };
    if (verdict == Verdict::blamed && any_worker(is_new)) return {Next::last_try, last_loss, last_loss};
    give_up(step, note_failure(step.batch, "because " + std::to_string(step.losses) +
                                               " workers were lost while they made it"));
    return {};
  }

 private:
  /// Says how many of its unmade batches a worker may have begun, in order, before it died. News of the
  /// latest may not have left it, but a batch that takes a while is not both begun and made in that time.
  static std::size_t queue_reach(const WorkerModel& worker, const MakeTimes& times) noexcept {
    const bool known =
        worker.reports && worker.threads != 0 && times.usual() >= std::chrono::milliseconds{50};
    return known ? 2 * worker.threads : std::numeric_limits<std::size_t>::max();
  }

  /// A batch may kill its worker as it is sent too, since memory that is attached is read only then.
  void count_loss(Work& work, const Attempt& attempt, Instant now) {
    if (attempt.needs_room() || attempt.overdue || (attempt.alone && !attempt.admitted)) return;
    Step* const step = work.pending_step(attempt);
    if (step == nullptr && attempt.run == work.window.run()) return;
    if (step != nullptr) step->lost_in_transfer |= attempt.fetching();
    const Duration waited = now - attempt.since;
    const bool stalled = attempt.fetching() && waited >= worker_timeout_ / 2;
    // A stalled transfer counts though its worker lives on.
    const std::uint64_t identity = stalled ? 0 : work.workers.at(attempt.worker).identity;
    if (!attempt.admitted || !stalled)
      return work.suspects.on_loss(attempt.key(), now, attempt.admitted, identity);
    // The path is at fault, so skipping the batch would only lose the next one too.
    work.suspects.forget(attempt.key());
    if (step == nullptr || work.is_guess(attempt)) return;
    step->fail(
        note_failure(attempt.batch,
                     "because its transfer stalled on its last try; if small messages pass and large ones "
                     "do not, check the MTU of the path"));
  }

  std::exception_ptr note_failure(headrace::feed::BatchId batch, const std::string& text) {
    const auto error = Internals::make<headrace::feed::BatchError>(batch, text);
    ++count_;
    latest_ = error.what();
    return std::make_exception_ptr(error);
  }

  void give_up(Step& step, std::exception_ptr error) const {
    if (on_error_ != headrace::feed::OnError::skip) return step.fail(std::move(error));
    step.enter(Step::State::skipped);
  }

  /// The loader's own clock cannot tell a slow batch from an outage, so only the worker's word counts.
  [[nodiscard]] bool is_late(const Attempt& attempt) const noexcept {
    return batch_timeout_ != Duration{} && attempt.running() && attempt.ran >= batch_timeout_;
  }

  /// A batch that hangs with a lock, such as Python's, stops every thread of its worker. Where several stand
  /// still together, a try on another worker must show which is to blame.
  [[nodiscard]] bool may_be_held_up(const Work& work, const Attempt& attempt, Instant now) const {
    const Instant halfway = now - batch_timeout_ / 2;
    if (attempt.admitted || work.workers.at(attempt.worker).pace.last_made() > halfway ||
        !any_free_of_hangs(work.workers, attempt.place(), attempt.worker))
      return false;
    return std::ranges::any_of(work.attempts, [&](const auto& entry) {
      const Attempt& other = entry.second;
      return other.worker == attempt.worker && other.key() != attempt.key() && other.running() &&
             other.started <= halfway;
    });
  }

  const headrace::feed::OnError on_error_;
  const std::uint32_t retries_;
  /// Zero sets no deadline.
  const Duration batch_timeout_;
  const Duration worker_timeout_;
  std::uint64_t count_ = 0;
  std::string latest_;
};

}  // namespace headrace::detail::feed
