#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>

#include "headrace/core/time.hpp"
#include "headrace/feed/worker/job.hpp"

namespace headrace::detail::feed {

/// Gives the jobs that must be made alone their turns, whichever trainers they are from. If the worker dies
/// in such a turn, its trainer knows which batch did it. This does no I/O and reads no clock.
class Isolation {
 public:
  enum class Action : std::uint8_t {
    none,
    /// Let no job but the present one start.
    pause,
    /// Tell the trainer that the present job has the worker to itself.
    admit,
    /// Put the present job in the queue.
    start,
    /// Let every job start again.
    resume,
  };

  void add(const Job& job) { jobs_.push_back(job); }

  /// Forgets a job that is waiting for its turn.
  void remove(std::uint64_t trainer, std::uint64_t request) {
    if (jobs_.empty()) return;
    const auto job = std::find_if(jobs_.begin() + 1, jobs_.end(), [&](const Job& waiting) {
      return waiting.trainer == trainer && waiting.request == request;
    });
    if (job != jobs_.end()) jobs_.erase(job);
  }

  [[nodiscard]] bool empty() const noexcept { return jobs_.empty(); }
  [[nodiscard]] const Job& present() const noexcept { return jobs_.front(); }

  /// There must be a present job. It is `finished` once its trainer has the batch or has dropped it. The
  /// latest of the jobs that are running began at `latest_start`, which is long ago if there is none.
  Action advance(Instant now, bool finished, Instant latest_start) {
    if (finished || (phase_ == Phase::started && now - since_ > hung_after)) {
      jobs_.pop_front();
      return enter(Phase::waiting, now, Action::resume);
    }
    if (phase_ == Phase::waiting) return enter(Phase::draining, now, Action::pause);
    if (phase_ == Phase::draining && latest_start < now - hung_after)
      return enter(Phase::admitted, now, Action::admit);
    if (phase_ == Phase::admitted && now - since_ >= notice) return enter(Phase::started, now, Action::start);
    return Action::none;
  }

 private:
  /// A job that has run this long no longer holds the others up.
  static constexpr Duration hung_after = std::chrono::seconds{30};
  /// The news that a job is admitted has this long to leave, before the job can kill the process.
  static constexpr Duration notice = std::chrono::milliseconds{20};

  enum class Phase : std::uint8_t { waiting, draining, admitted, started };

  Action enter(Phase next, Instant now, Action action) noexcept {
    phase_ = next;
    since_ = now;
    return action;
  }

  std::deque<Job> jobs_;
  /// These describe the first of the jobs.
  Phase phase_ = Phase::waiting;
  Instant since_;
};

}  // namespace headrace::detail::feed
