#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace headrace {

enum class ChannelState : std::uint8_t { connecting, open, closing, closed, failed };

enum class RailState : std::uint8_t {
  active,
  /// It works, and the mode gives it no bulk for now.
  standby,
  /// It has connected again, and has yet to answer.
  probing,
  down,
};

struct RailStats {
  std::string transport;
  /// This is the peer's address on this rail.
  std::string address;
  /// This says how the rail runs, in words.
  std::string detail;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  RailState state = RailState::active;
  /// The rate is from this end, in bytes a second, and the delay is the round trip with its queue. Both are
  /// zero where they are not measured, as on a lone rail with no priority, weight or limit in use.
  double rate = 0;
  std::chrono::nanoseconds delay{};
  /// This counts how often it has failed and left its work to the others.
  std::uint64_t failovers = 0;
  /// This counts its connections that are open. A `Tcp` rail may have several, whose bytes and rates are
  /// added up here.
  std::uint32_t connections = 0;
};

/// Names a faster path that is not in use, and says why.
struct Fallback {
  std::string what;
  std::string reason;
};

/// Says how payload gets to or from device memory.
enum class GpuRoute : std::uint8_t {
  /// An RDMA NIC reaches it, by one of the two kinds of registration.
  dma_buf,
  peer_memory,
  /// The receiver's GPU copies it from the sender's.
  ipc,
  /// The GPU copies it through host memory.
  staged,
};

struct GpuRouteStats {
  GpuRoute route = GpuRoute::staged;
  /// This says why it was this route and no faster one.
  std::string reason;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

/// Holds a snapshot of one end of a channel. Byte counts are of payload.
struct ChannelStats {
  std::string peer;
  ChannelState state = ChannelState::connecting;
  std::error_code error;
  std::string reason;
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  /// This counts what a CPU copied at this end, once per copy. The kernel's socket copies count.
  std::uint64_t bytes_copied = 0;
  /// This is the part of `bytes_copied` that went through a buffer of the library's.
  std::uint64_t bytes_staged = 0;
  std::vector<RailStats> rails;
  std::vector<GpuRouteStats> gpu_routes;
  std::vector<Fallback> fallbacks;
};

struct ListenerStats {
  std::uint64_t accepted = 0;
  /// This counts callers that are not headrace, and failed handshakes.
  std::uint64_t refused = 0;
  std::string last_refusal;
};

struct TransportReport {
  std::string transport;
  bool usable = false;
  /// This says how the transport runs here, or why it cannot.
  std::string detail;
};

namespace detail {

/// Skips duplicates, since several rails may give the same reason.
inline void add_fallback(std::vector<Fallback>& list, Fallback added) {
  for (const Fallback& known : list) {
    if (known.what == added.what && known.reason == added.reason) return;
  }
  list.push_back(std::move(added));
}

}  // namespace detail
}  // namespace headrace
