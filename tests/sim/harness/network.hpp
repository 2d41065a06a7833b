// What lies between simulated rails: cables, the wires that set their rates, and the bytes on their way.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "sim/harness/random.hpp"
#include "support/backend.hpp"
#include "support/bytes.hpp"
#include "support/internals.hpp"
#include "support/time.hpp"

namespace test::sim {

using hr::detail::Duration;
using hr::detail::Instant;
using hr::detail::never;

// In bytes a second.
constexpr double gbit(double count) { return count * 125e6; }
constexpr double mbit(double count) { return count * 125e3; }

// Arrays of two go by side: the dialling end, or what it sends, is first.
inline constexpr std::size_t dialler = 0;
inline constexpr std::size_t acceptor = 1;

struct CableSpec {
  double rate = gbit(1);
  Duration delay = 50us;
  Duration jitter = 10us;
  int wire = 0;             // cables with the same number, if not zero, share one queue and one rate
  double cpu_per_byte = 0;  // nanoseconds of each end's core
  bool lends = false;       // the source is read only as its bytes arrive, and released a trip later
  std::size_t packet = 64 * kib;
  std::size_t buffer = 4 * mib;  // sent, and not yet read by the peer
  std::size_t max_chunk = mib;
  std::size_t max_chunks = 32;  // waiting for the buffer, as are these:
  std::size_t max_frames = 256;
  // If it is not zero, each connection is held to this rate, and the channel may open more by itself.
  double connection_rate = 0;
  // If it is not zero, the rail has TCP's slow start: it may have this many bytes unacknowledged at first,
  // and again after 200 ms of idleness. That doubles with each round trip, up to `buffer`.
  std::size_t initial_window = 0;
  Duration cpu_per_chunk{};  // of each end's core, for its system calls
};

inline constexpr CableSpec nic_cable{.lends = true};

// Ways for a rail to break its contract, to show that the checks notice.
enum class Flaw : std::uint8_t { none, late_write, lost_bytes, early_release, no_release, repeated_frame };

struct Packet {
  enum class Kind : std::uint8_t { hello, frame, payload, reset };

  Kind kind = Kind::frame;
  hr::detail::FrameHeader head;
  // A payload is the `size` bytes from `at` on, of a chunk of `length`.
  hr::detail::ChunkHeader place;
  std::size_t length = 0;
  std::size_t at = 0;
  std::size_t size = 0;
  const std::byte* lent = nullptr;
  Bytes bytes;
  Instant arrives = never;

  [[nodiscard]] std::size_t wire_size() const { return size + 32; }
};

// The congestion window of one direction of one connection.
class SlowStart {
 public:
  [[nodiscard]] bool has_room() const { return unacknowledged_ == 0 || unacknowledged_ < window_; }
  [[nodiscard]] Instant next_ack() const { return acks_.empty() ? never : acks_.front().first; }

  void on_sent(Instant now, std::size_t size, const CableSpec& spec) {
    if (now - last_sent_ > 200ms) window_ = spec.initial_window;
    last_sent_ = now;
    unacknowledged_ += size;
    // Only a window that is used grows.
    limit_ = std::min(std::max(window_, 2 * unacknowledged_), spec.buffer);
  }

  void ack_at(Instant time, std::size_t size) { acks_.emplace_back(time, size); }

  void take_acks(Instant now) {
    for (; next_ack() <= now; acks_.pop_front()) {
      unacknowledged_ -= acks_.front().second;
      window_ = std::min(window_ + acks_.front().second, limit_);
    }
  }

 private:
  std::size_t window_ = 0;
  std::size_t limit_ = 0;
  std::size_t unacknowledged_ = 0;
  Instant last_sent_;
  std::deque<std::pair<Instant, std::size_t>> acks_;
};

// One direction of one connection. It is reliable and in order.
struct Pipe {
  // Holds a packet that leaves the wire at `time` to the connection's own rate, and gives when it goes on.
  Instant pass_cap(Instant time, Instant queued, std::size_t size, const CableSpec& spec) {
    if (spec.connection_rate == 0) return time;
    const Duration length = hr::detail::from_seconds(static_cast<double>(size) / spec.connection_rate);
    cap_free_at = std::max(time, std::max(cap_free_at, queued) + length);
    round_trip = cap_free_at - queued + 2 * spec.delay;
    least_round_trip = std::min(least_round_trip, round_trip);
    return cap_free_at;
  }

  Instant cap_free_at;
  Duration round_trip{};
  Duration least_round_trip = 1h;
  std::uint64_t bytes_read = 0;
  std::deque<Packet> packets;
  std::size_t bytes = 0;
  std::size_t departed = 0;     // how many of the packets have left the wire's queue
  std::deque<Instant> returns;  // when the sender learns that a lent chunk has arrived
  SlowStart slow_start;
};

struct Cable;

struct Connection {
  Cable* cable = nullptr;
  bool extra = false;
  std::array<Pipe, 2> pipes;
  std::array<Instant, 2> fails_at{never, never};

  [[nodiscard]] bool severed() const { return fails_at[dialler] != never; }
};

// One direction of a bottleneck, first come first served.
struct Wire {
  struct Entry {
    Pipe* pipe;
    const CableSpec* spec;
    std::size_t size;
    Instant queued;
  };

  double rate = 0;
  Instant free_at;
  std::deque<Entry> queue;

  [[nodiscard]] Instant next_departure() const {
    if (queue.empty()) return never;
    return std::max(free_at, queue.front().queued) +
           hr::detail::from_seconds(static_cast<double>(queue.front().size) / rate);
  }

  void depart(Random& random) {
    free_at = next_departure();
    const Entry& entry = queue.front();
    const Instant arrives = entry.pipe->pass_cap(free_at, entry.queued, entry.size, *entry.spec) +
                            entry.spec->delay + random.up_to(entry.spec->jitter);
    entry.pipe->packets[entry.pipe->departed++].arrives = arrives;
    if (entry.spec->initial_window != 0)
      entry.pipe->slow_start.ack_at(arrives + entry.spec->delay, entry.size);
    queue.pop_front();
  }
};

// The route of one rail, and of each that replaces it.
struct Cable {
  CableSpec spec;
  std::array<Wire, 2>* wires = nullptr;
  // A black hole. As with a transport that retransmits, what it held back arrives once it has healed.
  std::array<bool, 2> silent{};
  // Its connections fail with an error, new ones too.
  bool broken = false;
  bool refuses_extra_connections = false;
  // A larger packet never arrives, and neither does any behind it.
  std::size_t mtu = SIZE_MAX;

  void set_rate(double rate) const {
    for (Wire& wire : *wires) wire.rate = rate;
  }

  void cut() { silent = {true, true}; }

  void heal() {
    silent = {};
    broken = false;
    mtu = SIZE_MAX;
  }
};

struct Network {
  struct LateWrite {
    Instant due;
    hr::detail::Piece piece;
  };

  explicit Network(std::uint64_t seed) : random{seed} {}

  Cable& add_cable(const std::string& name, const CableSpec& spec) {
    Cable& cable = cables[name];
    cable.spec = spec;
    cable.wires = &wires[spec.wire != 0 ? spec.wire : -static_cast<int>(cables.size())];
    cable.set_rate(spec.rate);
    return cable;
  }

  // Finds or adds the cable between a NIC of the dialler and one of the acceptor.
  Cable& cable_between(std::size_t at_dialler, std::size_t at_acceptor) {
    const std::string name = "nic" + std::to_string(at_dialler) + " to nic" + std::to_string(at_acceptor);
    return cables.contains(name) ? cables.at(name) : add_cable(name, nic_cable);
  }

  // One end learns of it at once, and the other up to `lag` later.
  void break_cable(Cable& cable, Instant now, Duration lag = {}) {
    cable.broken = true;
    for (Connection& connection : connections) {
      if (connection.cable != &cable || connection.severed()) continue;
      connection.fails_at = {now, now + random.up_to(lag)};
      if (random.one_in(2)) std::swap(connection.fails_at[dialler], connection.fails_at[acceptor]);
    }
  }

  Random random;
  bool moves_payload = false;  // tests of speed leave chunks' bytes out, and so run gigabytes in a moment
  Flaw flaw = Flaw::none;
  std::map<std::string, Cable> cables;  // by the accepting end's host and the transport's name
  std::map<int, std::array<Wire, 2>> wires;
  std::deque<Connection> connections;
  std::deque<LateWrite> late_writes;
  std::uint64_t frames_sent = 0;
};

}  // namespace test::sim
