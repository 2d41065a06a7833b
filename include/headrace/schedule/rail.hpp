#pragma once

#include <optional>

#include "headrace/schedule/estimate.hpp"
#include "headrace/schedule/nic_costs.hpp"

namespace headrace::detail {

/// Describes one rail to the scheduler.
struct ScheduledRail {
  RailEstimate estimate;
  /// An extra connection points to the first one of its transport and address. It goes on standby with that,
  /// and carries no frames.
  const ScheduledRail* first = nullptr;
  bool offload = false;
  /// The rail is connected, and has answered.
  bool usable = false;
  /// Its transport takes no more just now.
  bool blocked = false;

  /// It is empty unless the rail runs on one of its node's NICs. The peer's index is 0 until it has said.
  std::optional<NicPair> nics;
  /// The rail is one of several with NICs, among which distance chooses.
  bool ranked = false;
  /// Another of those is nearer to the memory of the present `Affinity`.
  bool outranked = false;

  /// `ScheduleMode::weighted` uses the rail's share, and the bytes that it has had for each unit of that.
  double share = 1;
  double bytes_per_share = 0;

  /// `ScheduleMode::fastest` puts a rail on standby if the channel does better without it. The two times
  /// count only the channel's busy time.
  bool standby = false;
  Duration last_trial{};
  Duration trial_interval{};

  [[nodiscard]] unsigned cost(const Affinity& affinity) const noexcept {
    return nics ? affinity.cost(*nics) : 0;
  }
};

}  // namespace headrace::detail
