#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace headrace::detail {

/// One direction of one channel, over the last interval.
struct FlowUse {
  std::uint64_t bytes = 0;
  double weight = 1;
};

/// By how much a flow should lengthen the queue that it keeps, compared with the `largest` flow.
///
/// Flows that meet at a bottleneck share it as they share its queue, so they drift until their bytes
/// per weight are equal. Flows that do not meet are not slowed, since even the shortest queue keeps a
/// path full; so nothing needs to know where the bottleneck is. The root damps the loop.
inline double queue_boost(const FlowUse& flow, const FlowUse& largest) noexcept {
  if (flow.bytes == 0) return 1;
  const auto level = [](const FlowUse& use) { return static_cast<double>(use.bytes) / use.weight; };
  return std::clamp(std::cbrt(level(largest) / level(flow)), 0.5, 2.0);
}

}  // namespace headrace::detail
