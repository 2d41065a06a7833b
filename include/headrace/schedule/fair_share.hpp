#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace headrace::detail {

inline constexpr double min_boost = 0.1;
/// A flow's boost is the product of two factors: one for its share, and one for the number of flows.
inline constexpr double max_share_boost = 4;
inline constexpr double max_crowd_boost = 16;
inline constexpr double max_boost = max_share_boost * max_crowd_boost;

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

/// Returns the factor by which a crowd of equal flows lengthens its queues. The flows' bytes took `seconds`.
///
/// Chunks are a fixed part of a queue, and each costs system calls and wakes a thread. Flows that divided one
/// short queue among them would spend their cores on that, so each gets the bytes that it would have alone.
/// On a slow link the cores have time to spare and the queue may be in a switch, so there it stays short.
template <class ForEach>
double crowd_boost(ForEach for_each, double seconds) {
  constexpr double slow_link = 125e6;
  double sum = 0;
  double squares = 0;
  for_each([&](const FlowUse& flow) {
    const auto bytes = static_cast<double>(flow.bytes);
    sum += bytes;
    squares += bytes * bytes;
  });
  if (sum == 0) return 1;
  // A flow that moves little counts for little.
  const double flows = sum * sum / squares;
  return std::clamp(std::min(flows, sum / seconds / slow_link), 1.0, max_crowd_boost);
}

/// Sets each flow's boost. `for_each` passes every flow to the function that it is given.
///
/// Flows that meet at a bottleneck share it as they share its queue, so they drift until their bytes per
/// weight are equal. Flows that do not meet are not slowed, since even the shortest queue keeps a path full.
/// So nothing needs to know where the bottleneck is. The cube root damps the loop. The trim makes up for what
/// would bias it: windows hold whole chunks, and a latecomer takes others' queues for delay.
template <class ForEach>
void set_boosts(ForEach for_each, double seconds) {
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
  const double max_ratio = weighted ? 16 : max_share_boost;
  const auto bytes_per_weight = [](const FlowUse& flow) {
    return static_cast<double>(flow.bytes) / flow.weight;
  };
  double lowest = 1;
  double highest = 1;
  for_each([&](FlowUse& flow) {
    flow.boost = 0;
    if (count < 2 || flow.bytes == 0) return;
    const double shortfall = std::clamp(bytes_per_weight(largest) / bytes_per_weight(flow), 1.0 / 8, 8.0);
    flow.trim = std::clamp(flow.trim / largest.trim * std::pow(shortfall, 0.2), 1 / max_ratio, max_ratio);
    flow.boost = std::max(flow.trim * std::cbrt(shortfall), 1 / max_ratio);
    lowest = std::min(lowest, flow.boost);
    highest = std::max(highest, flow.boost);
  });
  // Where one cannot shorten its queue enough, the others lengthen theirs.
  const double scale = std::max(weighted ? std::min(1.0, 2 / highest) : 1, floor / lowest);
  // Unequal weights need the short queues.
  const double crowd = weighted ? 1 : crowd_boost(for_each, seconds);
  for_each([&](FlowUse& flow) { flow.boost = crowd * std::min(flow.boost * scale, max_share_boost); });
}

}  // namespace headrace::detail
