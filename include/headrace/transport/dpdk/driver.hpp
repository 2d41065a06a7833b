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

/// Polls a node's share of a port, or its memif links, and gives each packet to its rail. The rails offer
/// none of the seam's optional calls.
template <class Sink, packet::CongestionController Congestion>
class Driver {
 public:
  using Rail = dpdk::Rail<Sink, Congestion>;

  explicit Driver(DriverContext context)
      : poller_{context.poller}, rails_{context.options, context.poller.timers(), {}, {}, {}} {
    const DpdkOptions& options = context.options.dpdk;
    if (options.device.empty()) {
      Eal::ensure_started(options);
    } else {
      const auto subnet = packet::Subnet::parse(options.address, options.gateway);
      Eal::ensure_started(options);
      port_share_.emplace(options, subnet);
    }
  }

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& params, std::string& offer) {
    auto rail = std::make_unique<Rail>(rails_, sink, open_path(params.secret), nullptr);
    Offer local = rail->offer();
    // The id is masked, so that only the end with the rail's secret can address the rail.
    local.connection ^= params.secret[0];
    offer.assign(reinterpret_cast<const char*>(&local), sizeof local);
    return rail;
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& params) {
    auto offer = offer_as<Offer>(params.offer);
    offer.connection ^= params.secret[0];
    if ((offer.on_memif != 0) == port_share_.has_value())
      throw Error{Errc::no_transport, "only one end has an Options::dpdk.device; give both one, or neither"};
    return std::make_unique<Rail>(rails_, sink, open_path(params.secret, offer.memif), &offer);
  }

  void flush() {
    if (rails_.active.empty()) return;
    follow_thread();
    progress(rails_.timers.now());
  }

  bool poll() {
    if (rails_.by_id.empty() && !port_share_) return false;
    follow_thread();
    const Instant now = rails_.timers.now();
    const bool received = receive(now);
    const bool progressed = progress(now);
    return progressed || received;
  }

  /// No interrupt wakes a port, so the node sleeps only briefly. The longer the port has been quiet, the
  /// longer it sleeps.
  bool arm() {
    using std::chrono::microseconds;
    if (rails_.by_id.empty()) return true;
    const Instant now = rails_.timers.now();
    const Duration quiet = now - last_traffic_;
    if (quiet < microseconds{50}) return false;
    poller_.limit_sleep(now + std::clamp<Duration>(quiet / 8, microseconds{20}, microseconds{1000}));
    return true;
  }

  [[nodiscard]] std::string describe() const {
    if (!port_share_) return "memif, to peers on this host";
    const Port& port = port_share_->port();
    return port.name + " (" + port.driver + "), " + NetworkPath::text(port_share_->endpoint()) + ", MTU " +
           std::to_string(port.mtu);
  }

 private:
  template <class... Offered>
  NetworkPath open_path(const Secret& secret, const Offered&... offered) {
    last_traffic_ = rails_.timers.now();
    if (port_share_) return NetworkPath{*port_share_};
    const std::size_t mtu = rails_.options.dpdk.mtu;
    return NetworkPath{std::make_unique<MemifLink>(poller_, secret, mtu != 0 ? mtu : 9000, offered...)};
  }

  /// A node may pass from thread to thread, and a few of them would otherwise keep a link's whole pool.
  void follow_thread() noexcept {
    if (::rte_lcore_id() == lcore_ && lcore_ != LCORE_ID_ANY) return;
    Eal::register_thread();
    rails_.on_memif.for_each([&](Rail& rail) { rail.path().memif()->flush_cache(lcore_); });
    lcore_ = ::rte_lcore_id();
  }

  /// A backlog is taken in several bursts, since each poll costs an acknowledgement at both ends.
  bool receive(Instant now) {
    constexpr int max_bursts = 8;
    constexpr std::size_t max_bytes = 192 * kib;
    bool worked = false;
    received_bytes_ = 0;
    for (int burst = 0; burst < max_bursts && received_bytes_ < max_bytes; ++burst) {
      worked |= receive_burst(now);
      if (backlog_ == 0) break;
    }
    if (received_bytes_ != 0) last_traffic_ = now;
    return worked;
  }

  bool receive_burst(Instant now) {
    // What has queued up since the last poll may have waited for all of that time.
    poll_delay_ = std::max(poll_delay_, now - last_poll_);
    last_poll_ = now;
    bool worked = false;
    // Most packets are for the same rail as the one before, and no rail is destroyed meanwhile.
    Rail* rail = nullptr;
    std::uint64_t rail_id = 0;
    const auto deliver = [&](const packet::Datagram& datagram) __attribute__((always_inline)) {
      if (datagram.payload.size() < sizeof(packet::Hello)) return;
      const auto id = load<std::uint64_t>(datagram.payload.data());
      if (rail == nullptr || id != rail_id) rail = rails_.by_id.find(id);
      rail_id = id;
      if (rail == nullptr) return;
      worked |= rail->on_datagram(now, datagram, poll_delay_);
      received_bytes_ += datagram.payload.size();
    };
    std::size_t largest_burst = port_share_ ? port_share_->receive(now, deliver) : 0;
    // A rail must act on its last packets before it hears that no more will come.
    const bool all_acted_on = received_bytes_ == 0;
    rails_.on_memif.for_each([&](Rail& owner) {
      MemifLink& link = *owner.path().memif();
      const std::size_t count = link.receive(deliver);
      if (count == 0 && all_acted_on && link.failure()) owner.on_link_drained();
      largest_burst = std::max(largest_burst, count);
    });
    backlog_ += largest_burst;
    if (largest_burst < max_burst || backlog_ >= Port::rx_ring_size) {
      poll_delay_ = {};
      backlog_ = 0;
    }
    return worked;
  }

  bool progress(Instant now) {
    bool worked = false;
    // The rails take turns to go first, so that none can keep a full queue to itself.
    if (Rail* const first = rails_.active.pop_front()) rails_.active.push_back(*first);
    rails_.active.for_each([&](Rail& rail) { worked |= rail.progress(now); });
    if (port_share_) port_share_->tx_queue().flush();
    rails_.on_memif.for_each([](Rail& rail) { rail.path().tx_queue().flush(); });
    if (worked) last_traffic_ = now;
    return worked;
  }

  Poller& poller_;
  std::optional<PortShare> port_share_;
  RailTable<Rail> rails_;
  /// This names the thread that last used the driver.
  unsigned lcore_ = LCORE_ID_ANY;
  Instant last_poll_;
  Instant last_traffic_;
  /// A packet that is received now may have waited this long for a poll.
  Duration poll_delay_{};
  /// This counts the packets received in full bursts since the queue was last seen to be drained.
  std::size_t backlog_ = 0;
  /// The rails have been given this much in the present poll.
  std::size_t received_bytes_ = 0;
};

}  // namespace headrace::detail::dpdk
