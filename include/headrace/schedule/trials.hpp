#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <utility>

#include "headrace/schedule/rail.hpp"

namespace headrace::detail {

/// Finds the rails that do harm. Where rails share a wire or a core, their own rates do not show it, so
/// now and then one rail is briefly benched, or brought back, and the channel's goodput is compared with
/// that just before and just after. A change stays only if it beats them.
class Trials {
 public:
  using Rails = std::span<ScheduledRail* const>;

  /// A rail has come or gone.
  void restart(Rails rails) noexcept {
    subject_ = nullptr;
    for (ScheduledRail* const rail : rails) {
      rail->benched = false;
      schedule(*rail, first_interval);
    }
  }

  /// `bytes` were delivered since the last call, and are zero when it is time to send. Time counts only while
  /// the channel is `busy`.
  void advance(Instant now, std::uint64_t bytes, bool busy, Rails rails) noexcept {
    const Duration passed = now - std::exchange(last_call_, now);
    if (std::exchange(busy_, busy)) {
      clock_ += passed;
      bytes_ += bytes;
    }
    // Steps begin and end just after a burst of deliveries, or part of it would be counted in the wrong one.
    if (!std::exchange(delivering_, bytes != 0) || bytes != 0) return;
    if (subject_ == nullptr) return pick_subject(rails);
    const Duration length = clock_ - step_start_;
    if (length < measure_time_ / 4) return;
    if (step_ == 2 && static_cast<double>(bytes_) < 0.4 * goodput_[0] * in_seconds(length)) return call_off();
    if (step_ % 2 != 0 || length >= measure_time_) next_step();
  }

 private:
  static constexpr Duration first_interval = std::chrono::milliseconds{100};
  static constexpr Duration longest_interval = std::chrono::seconds{8};

  void schedule(ScheduledRail& rail, Duration interval) const noexcept {
    // A benched rail is not left for long: it may have become the better one.
    rail.trial_interval = std::min(interval, rail.benched ? longest_interval / 4 : longest_interval);
    rail.next_trial = clock_ + rail.trial_interval;
  }

  void pick_subject(Rails rails) noexcept {
    int active = 0;
    Duration delay{};
    for (ScheduledRail* const rail : rails) {
      if (!rail->usable) continue;
      active += !rail->benched;
      if (!rail->benched) delay = std::max(delay, rail->estimate.delay());
    }
    for (ScheduledRail* const rail : rails) {
      // Even a rail that carries nearly everything may be what keeps the others slow.
      const bool vital = !rail->benched && active == 1;
      if (!rail->usable || vital || rail->next_trial > clock_) continue;
      if (subject_ == nullptr || rail->estimate.rate() < subject_->estimate.rate()) subject_ = rail;
    }
    measure_time_ =
        std::clamp<Duration>(6 * delay, std::chrono::milliseconds{16}, std::chrono::milliseconds{250});
    step_ = 0;
    step_start_ = clock_;
    bytes_ = 0;
  }

  /// The change plainly does harm.
  void call_off() noexcept {
    subject_->benched = !subject_->benched;
    schedule(*subject_, subject_->trial_interval * 16);
    subject_ = nullptr;
  }

  /// The steps: measure, change and settle, measure, change back and settle, measure.
  void next_step() noexcept {
    const double goodput = static_cast<double>(std::exchange(bytes_, 0)) / in_seconds(clock_ - step_start_);
    step_start_ = clock_;
    if (step_ % 2 == 0) goodput_[step_ / 2] = goodput;
    if (step_ == 0 || step_ == 2) subject_->benched = !subject_->benched;
    if (step_++ < 4) return;

    const double usual = std::max(goodput_[0], goodput_[2]);
    // A clear gain may outlast its trial, because the rail that was crowded out keeps its wider window.
    const bool lasting_gain = goodput_[1] > 1.1 * goodput_[0] && goodput_[1] > 0.97 * goodput_[2];
    if (goodput_[1] > 1.03 * usual || lasting_gain) {
      subject_->benched = !subject_->benched;
      schedule(*subject_, 2 * first_interval);
    } else {
      // A trial that cost much is repeated seldom.
      schedule(*subject_, subject_->trial_interval * (goodput_[1] < 0.6 * usual ? 16 : 3));
    }
    subject_ = nullptr;
  }

  Instant last_call_;
  bool busy_ = false;
  bool delivering_ = false;
  Duration clock_{};
  ScheduledRail* subject_ = nullptr;
  std::size_t step_ = 0;
  Duration step_start_{};
  Duration measure_time_{};
  std::uint64_t bytes_ = 0;
  std::array<double, 3> goodput_{};
};

}  // namespace headrace::detail
