// A seeded datagram network in virtual time: every host behind a link of its own to one switch.
#pragma once

#include <headrace/packet/datagram.hpp>
#include <headrace/packet/wire.hpp>
#include <map>
#include <vector>

#include "sim/harness/random.hpp"
#include "support/bytes.hpp"
#include "support/time.hpp"

namespace test::packets {

namespace packet = headrace::detail::packet;
using headrace::detail::Duration;
using headrace::detail::Instant;

struct Conditions {
  double gigabits = 10;
  Duration delay = 10us;          // one way, with no queue
  std::size_t buffer = 1 * mib;   // of each port of the switch
  std::size_t mtu = 1500;         // what the ends agree on
  std::size_t switch_mtu = 9000;  // what gets through
  double loss = 0;                // these four are shares of the packets
  double duplication = 0;
  double corruption = 0;
  double reordering = 0;
  Duration lateness = 100us;  // of a reordered or repeated packet, at most
};

class Fabric {
 public:
  Fabric(const Conditions& chosen, std::uint64_t seed) : conditions{chosen}, random_{seed} {}

  static packet::UdpEndpoint endpoint(std::size_t host) {
    return {{2, 0, 0, 0, 0, static_cast<std::uint8_t>(host)},
            htons(7000),
            htonl(0x0a000001 + static_cast<std::uint32_t>(host))};
  }

  // Returns false when the host's own queue is full.
  bool send(std::size_t from, std::size_t to, std::span<const std::byte> header,
            std::span<const std::byte> payload) {
    Instant& uplink = free_at_[2 * from];
    if (uplink - now > time_for(64 * kib)) return false;
    Bytes frame(packet::datagram_overhead);
    frame.insert(frame.end(), header.begin(), header.end());
    frame.insert(frame.end(), payload.begin(), payload.end());
    packet::write_datagram_headers(frame, endpoint(from), endpoint(to));
    uplink = std::max(uplink, now) + time_for(frame.size());
    if (happens(conditions.loss) || frame.size() > conditions.switch_mtu + sizeof(packet::EthernetHeader))
      return true;
    if (happens(conditions.corruption))
      frame[random_.below(frame.size())] ^= std::byte{1} << random_.below(8);
    // Real hosts have some jitter. Without it, a full queue would drop the same sender's packets for ever.
    const Instant at_switch = uplink + conditions.delay / 2 + random_.up_to(time_for(frame.size()) / 2);
    if (happens(conditions.duplication))
      events_.insert({at_switch + random_.up_to(conditions.lateness), {to, frame, false}});
    const Duration late = happens(conditions.reordering) ? random_.up_to(conditions.lateness) : Duration{};
    Instant& in_order = last_at_switch_[from];
    in_order = std::max(in_order, at_switch);
    events_.insert({in_order + late, {to, std::move(frame), false}});
    return true;
  }

  [[nodiscard]] Instant next_event() const {
    return events_.empty() ? Instant::max() : events_.begin()->first;
  }

  // Passes each undamaged packet that is due to `arrive(host, packet)`.
  template <class Arrive>
  void run(Arrive arrive) {
    while (next_event() <= now) {
      Event event = std::move(events_.extract(events_.begin()).mapped());
      Instant& downlink = free_at_[2 * event.to + 1];
      if (event.switched) {
        const auto payload = packet::verified_payload(event.frame, endpoint(event.to));
        if (payload) {
          arrive(event.to, *payload);
        } else {
          ++damaged;
        }
      } else if (downlink - now > time_for(conditions.buffer)) {
        ++overflowed;
      } else {
        downlink = std::max(downlink, now) + time_for(event.frame.size());
        events_.insert({downlink + conditions.delay / 2, {event.to, std::move(event.frame), true}});
      }
    }
  }

  Conditions conditions;
  Instant now{1s};
  std::size_t damaged = 0;
  std::size_t overflowed = 0;

 private:
  struct Event {
    std::size_t to;
    Bytes frame;
    bool switched;
  };

  [[nodiscard]] Duration time_for(std::size_t bytes) const {
    return Duration{static_cast<Duration::rep>(static_cast<double>(bytes) * 8 / conditions.gigabits)};
  }

  bool happens(double share) {
    return share > 0 && static_cast<double>(random_.below(1'000'000)) < share * 1e6;
  }

  sim::Random random_;
  std::multimap<Instant, Event> events_;
  std::map<std::size_t, Instant> free_at_;  // each host's link, up and then down
  std::map<std::size_t, Instant> last_at_switch_;
};

}  // namespace test::packets
