#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace headrace::detail {

inline constexpr double min_boost = 0.1;
inline constexpr double max_boost = 4;

/// Describes one direction of one channel.
struct FlowUse {
  /// The flow moved this many bytes in the last interval.
  std::uint64_t bytes = 0;
  double weight = 1;
  /// The flow should lengthen its queue by this factor. It is zero if the flow has no competitor.
  double boost = 0;
  /// This is the part of the boost that carries over between intervals, relative to the largest flow's.
  double trim = 1;
};

/// Sets each flow's boost. `for_each` passes every flow to the function that it is given.
///
/// Flows that meet at a bottleneck share it as they share its queue, so they drift until their bytes per
/// weight are equal. Flows that do not meet are not slowed, since even the shortest queue keeps a path full.
/// So nothing needs to know where the bottleneck is. The cube root damps the loop. The trim makes up for what
/// would bias it: windows hold whole chunks, and a latecomer takes others' queues for delay.
template <class ForEach>
void set_boosts(ForEach for_each) {
  FlowUse largest;
  int count = 0;
  for_each([&](const FlowUse& flow) {
    count += flow.bytes != 0;
    if (flow.bytes > largest.bytes) largest = flow;
  });
  bool weighted = false;
  for_each([&](const FlowUse& flow) { weighted |= flow.bytes != 0 && flow.weight != largest.weight; });

  // Linux lets one socket hold only about a millisecond of its device's queue, however wide its window.
  // Unequal shares must therefore come from a very short queue for the lighter flow.
  const double floor = weighted ? min_boost : 0.5;
  const double max_ratio = weighted ? 16 : max_boost;
  const auto bytes_per_weight = [](const FlowUse& flow) {
    return static_cast<double>(flow.bytes) / flow.weight;
  };
  double lowest = 1;
  double highest = 1;
  for_each([&](FlowUse& flow) {
    flow.boost = 0;
    if (count < 2 || flow.bytes == 0) return;
    const double shortfall = std::clamp(bytes_per_weight(largest) / bytes_per_weight(flow), 1.0 / 8, 8.0);
    flow.trim = std::clamp(flow.trim / largest.trim * std::pow(shortfall, 0.08), 1 / max_ratio, max_ratio);
    flow.boost = std::max(flow.trim * std::cbrt(shortfall), 1 / max_ratio);
    lowest = std::min(lowest, flow.boost);
    highest = std::max(highest, flow.boost);
  });
  // Where one cannot shorten its queue enough, the others lengthen theirs.
  const double scale = std::max(weighted ? std::min(1.0, 2 / highest) : 1, floor / lowest);
  for_each([&](FlowUse& flow) { flow.boost = std::min(flow.boost * scale, max_boost); });
}

}  // namespace headrace::detail
