#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "headrace/core/stats.hpp"

namespace headrace::detail {

inline void add_gpu_route(std::vector<GpuRouteStats>& routes, const GpuRouteStats& added) {
  const auto same = std::ranges::find_if(routes, [&](const GpuRouteStats& known) {
    return known.route == added.route && known.reason == added.reason;
  });
  if (same == routes.end()) return routes.push_back(added);
  same->bytes_sent += added.bytes_sent;
  same->bytes_received += added.bytes_received;
}

/// Adds up the threads' shares of a channel. The state and the counts of messages are the main channel's.
inline ChannelStats sum_shares(const std::vector<ChannelStats>& shares, std::size_t main) {
  ChannelStats sum = shares[main];
  for (std::size_t step = 1; step < shares.size(); ++step) {
    const ChannelStats& share = shares[(main + step) % shares.size()];
    sum.bytes_sent += share.bytes_sent;
    sum.bytes_received += share.bytes_received;
    sum.bytes_copied += share.bytes_copied;
    sum.bytes_staged += share.bytes_staged;
    sum.rails.insert(sum.rails.end(), share.rails.begin(), share.rails.end());
    for (const GpuRouteStats& route : share.gpu_routes) add_gpu_route(sum.gpu_routes, route);
    for (const Fallback& fallback : share.fallbacks) add_fallback(sum.fallbacks, fallback);
  }
  return sum;
}

}  // namespace headrace::detail
