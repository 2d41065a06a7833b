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
/// that just before and just after. A change stays only if it beats them by a margin that suits the path.
class Trials {
 public:
  using Rails = std::span<ScheduledRail* const>;

  /// Starts afresh, with no rail on standby.
  void restart(Rails rails) noexcept {
    enter(Step::idle);
    was_busy_ = false;
    for (ScheduledRail* const rail : rails) {
      rail->standby = false;
      schedule(*rail, first_interval);
    }
  }

  /// `bytes` were delivered since the last call, and are zero when it is time to send. Time counts only while
  /// the channel is `busy`.
  void advance(Instant now, std::uint64_t bytes, bool busy, Contention contention, Rails rails) noexcept {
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
    if (step_ == Step::idle) return start_trial(rails, contention);
    const Duration length = busy_time_ - step_start_;
    if (length < measure_time_ / 4) return;
    if (step_ == Step::measure_changed &&
        static_cast<double>(step_bytes_) < 0.4 * goodput_before_ * in_seconds(length))
      return abort_trial();
    const bool warming_up = step_ == Step::warm_up_changed || step_ == Step::warm_up_restored;
    if (length >= (warming_up ? warm_up_time_ : measure_time_))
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
  static constexpr int round_trips_measured = 6;
  static constexpr Duration min_measure_time = std::chrono::milliseconds{16};
  static constexpr Duration max_measure_time = std::chrono::milliseconds{250};
  static constexpr Duration short_path = std::chrono::microseconds{500};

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
    rail.last_trial = busy_time_;
  }

  /// Describes the rails that are not on standby.
  struct Active {
    int count = 0;
    /// Only this counts extra connections too.
    int connections = 0;
    double rate = 0;
    Duration longest_delay{};
    /// These two are round trips with no queue.
    Duration shortest_path = Duration::max();
    Duration longest_path{};
  };

  static Active active_among(Rails rails) noexcept {
    Active active;
    for (const ScheduledRail* const rail : rails) {
      if (!rail->usable || rail->standby) continue;
      ++active.connections;
      if (rail->first != nullptr) continue;
      ++active.count;
      active.rate += rail->estimate.rate();
      active.longest_delay = std::max(active.longest_delay, rail->estimate.delay());
      active.longest_path = std::max(active.longest_path, rail->estimate.least_delay());
      active.shortest_path = std::min(active.shortest_path, rail->estimate.least_delay());
    }
    return active;
  }

  /// A trial lasts longer on a long path, and so comes more seldom in proportion.
  [[nodiscard]] bool is_due(const ScheduledRail& rail, const Active& active) const noexcept {
    // Even a rail that carries nearly everything may be what keeps the others slow.
    const bool last_active = !rail.standby && active.count == 1;
    if (!rail.usable || rail.first != nullptr || last_active) return false;
    // A rail that adds nothing to one GPU's transfers is the nearest to another's.
    if (rail.ranked) return false;
    const Duration path = std::max(active.longest_path, rail.estimate.least_delay());
    const double stretch =
        std::max(1.0, in_seconds(round_trips_measured * path) / in_seconds(min_measure_time));
    // Many rails would otherwise keep the channel on trial all the time.
    const bool rested =
        rail.standby || active.count <= 2 || busy_time_ - step_start_ >= stretch * first_interval;
    return rested && busy_time_ - rail.last_trial >= stretch * rail.trial_interval;
  }

  /// Picks the slowest rail whose trial is due, if there is one.
  void start_trial(Rails rails, Contention contention) noexcept {
    const Active active = active_among(rails);
    for (ScheduledRail* const rail : rails) {
      if (!is_due(*rail, active)) continue;
      if (subject_ == nullptr || rail->estimate.rate() < subject_->estimate.rate()) subject_ = rail;
    }
    if (subject_ == nullptr) return;
    plan_trial(active, contention);
    enter(Step::measure_before);
  }

  void plan_trial(const Active& active, Contention contention) noexcept {
    const RailEstimate& estimate = subject_->estimate;
    measure_time_ =
        std::clamp(round_trips_measured * active.longest_delay, min_measure_time, max_measure_time);
    measure_time_ = std::max(measure_time_, round_trips_measured * active.longest_path);
    warm_up_time_ = measure_time_ / 4;
    // A rail that comes back may have to go through slow start.
    if (subject_->standby) warm_up_time_ = std::max(warm_up_time_, 10 * estimate.least_delay());
    subject_share_ = estimate.rate() / (active.rate + (subject_->standby ? estimate.rate() : 0));
    needed_gain_ = needed_gain(active, contention);
  }

  /// Returns the factor by which goodput with the change must beat that without.
  [[nodiscard]] double needed_gain(const Active& active, Contention contention) const noexcept {
    // One of a few rails that adds to goodput at all adds about its share. If it seems to make no difference,
    // it shares the others' bottleneck, and at the speeds of a short path it costs a little, which noise
    // hides.
    const bool undisturbed = contention == Contention::alone && active.longest_delay < min_measure_time;
    if (undisturbed && active.connections <= 4 && subject_->estimate.least_delay() < short_path) {
      const double bias = std::min(subject_share_ / 3, 0.08);
      return subject_->standby ? 1.03 + bias : 1.03 - bias;
    }
    if (subject_->standby || active.shortest_path < short_path) return 1.03;
    // A step may gain or lose a round trip's deliveries at either end.
    return 1.03 + 2 * in_seconds(active.shortest_path) / in_seconds(measure_time_);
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
        goodput_changed_ > (needed_gain_ + 0.07) * goodput_before_ && goodput_changed_ > 0.97 * goodput_after;
    if (goodput_changed_ > needed_gain_ * usual || lasting_gain) {
      toggle_subject();
      schedule(*subject_, 2 * first_interval);
    } else {
      // A trial that cost much, or most of what the rail carries, is repeated seldom.
      const double loss = 1 - goodput_changed_ / usual;
      const bool costly = loss > 0.4 || (!subject_->standby && loss > 0.75 * subject_share_);
      schedule(*subject_, subject_->trial_interval * (costly ? 16 : 3));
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
  Duration warm_up_time_{};
  /// This is the subject's part of the channel's rate while it is active.
  double subject_share_ = 0;
  double needed_gain_ = 1;
  std::uint64_t step_bytes_ = 0;
  double goodput_before_ = 0;
  double goodput_changed_ = 0;
};

}  // namespace headrace::detail
