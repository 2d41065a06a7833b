#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "headrace/transport/dpdk/rail.hpp"

namespace headrace::detail::dpdk {

/// Polls a node's seat on a device, or its memif links, and gives each packet to its rail.
template <class Sink, packet::Controller Control>
class Driver {
 public:
  using Rail = dpdk::Rail<Sink, Control>;

  explicit Driver(DriverContext context)
      : poller_{context.poller}, rails_{context.options, context.poller.timers(), {}, {}, {}} {
    const DpdkOptions& options = context.options.dpdk;
    if (options.device.empty()) {
      Eal::require(options);
    } else {
      const auto subnet = packet::Subnet::parse(options.address, options.gateway);
      Eal::require(options);
      seat_.emplace(options, subnet);
    }
  }

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& plan, std::string& offer) {
    auto rail = std::make_unique<Rail>(rails_, sink, open_wire(plan.secret), nullptr);
    Offer made = rail->offer();
    // So that only the end with the rail's secret can address it.
    made.connection ^= plan.secret[0];
    offer.assign(reinterpret_cast<const char*>(&made), sizeof made);
    return rail;
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& plan) {
    auto offer = offer_as<Offer>(plan.offer);
    offer.connection ^= plan.secret[0];
    if ((offer.on_memif != 0) == seat_.has_value())
      throw Error{Errc::no_transport, "only one end has an Options::dpdk.device; give both one, or neither"};
    return std::make_unique<Rail>(rails_, sink, open_wire(plan.secret, offer.memif), &offer);
  }

  void flush() {
    if (!rails_.busy.empty()) work(rails_.timers.now());
  }

  bool poll() {
    if (rails_.all.empty() && !seat_) return false;
    Eal::enrol_thread();
    const Instant now = rails_.timers.now();
    const bool received = receive(now);
    return work(now) || received;
  }

  /// No interrupt wakes a port, so a sleep is a nap: the longer it has been quiet, the longer.
  bool arm() {
    using std::chrono::microseconds;
    if (rails_.all.empty()) return true;
    const Instant now = rails_.timers.now();
    const Duration quiet = now - last_traffic_;
    if (quiet < microseconds{50}) return false;
    poller_.look_again_by(now + std::clamp<Duration>(quiet / 8, microseconds{20}, microseconds{1000}));
    return true;
  }

  [[nodiscard]] std::string describe() const {
    if (!seat_) return "memif, to peers on this host";
    const Port& port = seat_->port();
    return port.name + " (" + port.driver + "), " + Wire::text(seat_->station()) + ", MTU " +
           std::to_string(port.mtu);
  }

 private:
  template <class... Offered>
  Wire open_wire(const Secret& secret, const Offered&... offered) {
    last_traffic_ = rails_.timers.now();
    if (seat_) return Wire{*seat_};
    const std::size_t mtu = rails_.options.dpdk.mtu;
    return Wire{std::make_unique<Memif>(poller_, secret, mtu != 0 ? mtu : 9000, offered...)};
  }

  bool receive(Instant now) {
    // What has queued up since the last poll may have waited for all of that time.
    away_ = std::max(away_, now - std::exchange(last_poll_, now));
    bool worked = false;
    const auto take = [&](const packet::Datagram& datagram) {
      if (datagram.payload.size() < sizeof(packet::Greeting)) return;
      Rail* const rail = rails_.all.find(load<std::uint64_t>(datagram.payload.data()));
      if (rail == nullptr) return;
      worked |= rail->take(now, datagram, away_);
      last_traffic_ = now;
    };
    std::size_t most = seat_ ? seat_->receive(now, take) : 0;
    rails_.on_memif.for_each([&](Rail& rail) {
      Memif& link = *rail.wire().memif();
      const std::size_t count = link.receive(take);
      if (count == 0 && link.ending()) rail.on_link_drained();
      most = std::max(most, count);
    });
    backlog_ += most;
    if (most < burst || backlog_ >= Port::receive_ring) {
      away_ = {};
      backlog_ = 0;
    }
    return worked;
  }

  bool work(Instant now) {
    bool worked = false;
    // In turns, so that the first cannot keep a full queue to itself.
    if (Rail* const first = rails_.busy.pop_front()) rails_.busy.push_back(*first);
    rails_.busy.for_each([&](Rail& rail) { worked |= rail.work(now); });
    if (seat_) seat_->transmitter().flush();
    rails_.on_memif.for_each([](Rail& rail) { rail.wire().transmitter().flush(); });
    if (worked) last_traffic_ = now;
    return worked;
  }

  Poller& poller_;
  std::optional<Seat> seat_;
  Rails<Rail> rails_;
  Instant last_poll_;
  Instant last_traffic_;
  Duration away_{};
  std::size_t backlog_ = 0;
};

}  // namespace headrace::detail::dpdk
