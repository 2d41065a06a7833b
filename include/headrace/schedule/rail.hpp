#pragma once

#include "headrace/schedule/estimate.hpp"

namespace headrace::detail {

/// One rail as the scheduler sees it.
struct ScheduledRail {
  RailEstimate estimate;
  bool offload = false;
  /// It is connected, and has answered.
  bool usable = false;
  /// Its transport takes no more just now.
  bool blocked = false;

  /// `ScheduleMode::weighted`: its share, and the bytes that it has had for each unit of that.
  double share = 1;
  double served = 0;

  /// `ScheduleMode::fastest`: the channel does better without it. The times are of the channel's busy time.
  bool benched = false;
  Duration next_trial{};
  Duration trial_interval{};
};

}  // namespace headrace::detail
