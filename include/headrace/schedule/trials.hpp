#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <span>

#include "headrace/core/assert.hpp"
#include "headrace/schedule/rail.hpp"

namespace headrace::detail {

/// Finds the rails that do harm. Where rails share a wire or a core, their own rates do not show it. So now
/// and then one rail is briefly put on standby, or brought back, and the channel's goodput is compared with
/// that just before and just after. A change stays only if it beats them.
class Trials {
 public:
  using Rails = std::span<ScheduledRail* const>;

  /// Starts afresh, because a rail has come or gone.
  void restart(Rails rails) noexcept {
    enter(Step::idle);
    for (ScheduledRail* const rail : rails) {
      rail->standby = false;
      schedule(*rail, first_interval);
    }
  }

  /// `bytes` were delivered since the last call, and are zero when it is time to send. Time counts only while
  /// the channel is `busy`.
  void advance(Instant now, std::uint64_t bytes, bool busy, Rails rails) noexcept {
    if (was_busy_) {
      busy_time_ += now - last_call_;
      step_bytes_ += bytes;
    }
    const bool burst_ended = was_delivering_ && bytes == 0;
    last_call_ = now;
    was_busy_ = busy;
    was_delivering_ = bytes != 0;
    // Steps begin and end just after a burst of deliveries, or part of it would be counted in the wrong one.
    if (!burst_ended) return;
    if (step_ == Step::idle) return start_trial(rails);
    const Duration length = busy_time_ - step_start_;
    if (length < measure_time_ / 4) return;
    if (step_ == Step::measure_changed &&
        static_cast<double>(step_bytes_) < 0.4 * goodput_before_ * in_seconds(length))
      return abort_trial();
    const bool warming_up = step_ == Step::warm_up_changed || step_ == Step::warm_up_restored;
    if (warming_up || length >= measure_time_)
      end_step(static_cast<double>(step_bytes_) / in_seconds(length));
  }

 private:
  enum class Step : std::uint8_t {
    idle,
    measure_before,
    warm_up_changed,
    measure_changed,
    warm_up_restored,
    measure_after,
  };

  static constexpr Duration first_interval = std::chrono::milliseconds{100};
  static constexpr Duration max_interval = std::chrono::seconds{8};

  void enter(Step next) noexcept {
    HEADRACE_ASSERT(next == Step::idle || static_cast<int>(next) == static_cast<int>(step_) + 1,
                    "a trial takes its steps in order, and may end at any of them");
    step_ = next;
    step_start_ = busy_time_;
    step_bytes_ = 0;
    if (next == Step::idle) subject_ = nullptr;
  }

  void schedule(ScheduledRail& rail, Duration interval) const noexcept {
    // A rail on standby is not left for long, since it may have become the better one.
    rail.trial_interval = std::min(interval, rail.standby ? max_interval / 4 : max_interval);
    rail.next_trial = busy_time_ + rail.trial_interval;
  }

  /// Picks the slowest rail whose trial is due, if there is one.
  void start_trial(Rails rails) noexcept {
    int active = 0;
    Duration delay{};
    for (ScheduledRail* const rail : rails) {
      if (!rail->usable || rail->standby || rail->first != nullptr) continue;
      ++active;
      delay = std::max(delay, rail->estimate.delay());
    }
    for (ScheduledRail* const rail : rails) {
      // Even a rail that carries nearly everything may be what keeps the others slow.
      const bool last_active = !rail->standby && active == 1;
      if (!rail->usable || rail->first != nullptr || last_active || rail->next_trial > busy_time_) continue;
      if (subject_ == nullptr || rail->estimate.rate() < subject_->estimate.rate()) subject_ = rail;
    }
    if (subject_ == nullptr) return;
    measure_time_ =
        std::clamp<Duration>(6 * delay, std::chrono::milliseconds{16}, std::chrono::milliseconds{250});
    enter(Step::measure_before);
  }

  void end_step(double goodput) noexcept {
    switch (step_) {
      case Step::idle: return;
      case Step::measure_before:
        goodput_before_ = goodput;
        toggle_subject();
        return enter(Step::warm_up_changed);
      case Step::warm_up_changed: return enter(Step::measure_changed);
      case Step::measure_changed:
        goodput_changed_ = goodput;
        toggle_subject();
        return enter(Step::warm_up_restored);
      case Step::warm_up_restored: return enter(Step::measure_after);
      case Step::measure_after: return finish_trial(goodput);
    }
  }

  void toggle_subject() noexcept { subject_->standby = !subject_->standby; }

  /// Undoes a change that plainly does harm.
  void abort_trial() noexcept {
    toggle_subject();
    schedule(*subject_, subject_->trial_interval * 16);
    enter(Step::idle);
  }

  void finish_trial(double goodput_after) noexcept {
    const double usual = std::max(goodput_before_, goodput_after);
    // A clear gain may outlast its trial, because the rail that was crowded out keeps its wider window.
    const bool lasting_gain =
        goodput_changed_ > 1.1 * goodput_before_ && goodput_changed_ > 0.97 * goodput_after;
    if (goodput_changed_ > 1.03 * usual || lasting_gain) {
      toggle_subject();
      schedule(*subject_, 2 * first_interval);
    } else {
      // A trial that cost much is repeated seldom.
      schedule(*subject_, subject_->trial_interval * (goodput_changed_ < 0.6 * usual ? 16 : 3));
    }
    enter(Step::idle);
  }

  Instant last_call_;
  bool was_busy_ = false;
  bool was_delivering_ = false;
  /// The trials run on this clock, which advances only while the channel is busy.
  Duration busy_time_{};
  /// This rail is on trial. It is null in `Step::idle`.
  ScheduledRail* subject_ = nullptr;
  Step step_ = Step::idle;
  Duration step_start_{};
  Duration measure_time_{};
  std::uint64_t step_bytes_ = 0;
  double goodput_before_ = 0;
  double goodput_changed_ = 0;
};

}  // namespace headrace::detail
