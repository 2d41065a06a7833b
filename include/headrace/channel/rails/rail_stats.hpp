#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "headrace/channel/rails/rail_set.hpp"

namespace headrace::detail {

inline RailState state_of(const Lane& lane, const RailSet& rails) noexcept {
  if (lane.state() != Lane::State::in_service)
    return lane.state() == Lane::State::up ? RailState::probing : RailState::down;
  if (!rails.striped()) return RailState::active;
  if (!lane.schedule.usable) return RailState::probing;
  return rails.scheduler().carries_bulk(lane.schedule) ? RailState::active : RailState::standby;
}

/// Adds what the rails know to `stats`. An extra connection counts towards the rail of its first.
inline void add_rail_stats(const RailSet& rails, ChannelStats& stats) {
  const auto exclusive = [](const auto& lane) { return lane->has_served() && lane->capabilities.exclusive; };
  // Nothing is faster than an exclusive rail, so a channel that has one reports no other as missing.
  const bool fastest = std::any_of(rails.lanes().begin(), rails.lanes().end(), exclusive);
  if (fastest) stats.fallbacks.clear();
  for (const auto& lane : rails.lanes()) {
    const std::string name{lane->capabilities.name};
    if (!lane->why_down().empty() && !fastest)
      add_fallback(stats.fallbacks, {lane->extra() ? name + " connections" : lane->name(), lane->why_down()});
    if (!lane->has_served() || !lane->first->has_served()) continue;

    const Lane::Counters& counters = lane->counters();
    RailReport report = lane->report();
    const RailEstimate& estimate = lane->schedule.estimate;
    if (!lane->extra()) {
      stats.rails.push_back({.transport = name,
                             .address = lane->address(),
                             .detail = std::move(report.detail),
                             .state = state_of(*lane, rails),
                             .delay = rails.scheduled() ? estimate.delay() : Duration{},
                             .failovers = counters.failovers});
    }
    RailStats& rail = stats.rails.back();
    const std::uint64_t sent = counters.frame_bytes_sent + counters.chunk_bytes_sent;
    const std::uint64_t received = counters.frame_bytes_received + counters.chunk_bytes_received;
    rail.bytes_sent += sent;
    rail.bytes_received += received;
    if (rails.scheduled() && estimate.measured_at() != Instant{} && lane->schedule.usable)
      rail.rate += estimate.rate();
    if (lane->state() == Lane::State::in_service) ++rail.connections;

    const std::uint64_t in_frames = counters.frame_bytes_sent + counters.frame_bytes_received;
    // A striped channel also copies its frames into its log.
    const std::uint64_t logged = rails.striped() ? counters.frame_bytes_sent : 0;
    stats.bytes_sent += sent;
    stats.bytes_received += received;
    stats.bytes_copied += report.bytes_copied + in_frames * lane->capabilities.frame_copies + logged;
    stats.bytes_staged += report.bytes_staged + in_frames + logged;
    for (Fallback& fallback : report.fallbacks) add_fallback(stats.fallbacks, std::move(fallback));
  }
}

}  // namespace headrace::detail
