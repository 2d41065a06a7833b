#pragma once

#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netpacket/packet.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/cm_events.hpp"
#include "headrace/transport/rdma/device_table.hpp"
#include "headrace/transport/rdma/nic.hpp"

namespace headrace::detail::rdma {

/// Chooses the device, the port and the GID of each rail. The acceptor chooses first, and the dialler chooses
/// a port that can be joined to that one. Unless the channel names a NIC, each prefers the port that has its
/// set-up socket's address, so that the route to the peer decides.
class PortChooser {
 public:
  /// Both must outlive this.
  PortChooser(DeviceTable& devices, CmEvents& cm_events) noexcept
      : devices_{devices}, cm_events_{cm_events} {}

  /// `peer` is the acceptor's choice, or null at the acceptor. Throws if there is no port to use.
  Port choose(const RailParams& params, const PortAddress* peer) {
    if (!params.nic.empty() && !devices_.filter().names_any() && !can_pin_for_another_nic()) {
      throw Error{Errc::memlock_limit,
                  "a further rail would pass half of the memlock limit; raise `ulimit -l`, or name the "
                  "devices to use"};
    }
    std::vector<Candidate> candidates = survey(params.local);
    std::erase_if(candidates, [&](const Candidate& candidate) {
      const Port& port = candidate.port;
      if (!is_allowed(port) || (!params.nic.empty() && port.nic != params.nic)) return true;
      const bool usable = candidate.on_route || port.active();
      return !usable || (peer != nullptr && !can_join(port.address, *peer));
    });
    if (candidates.empty() && !params.nic.empty()) {
      throw Error{
          Errc::no_transport,
          params.nic + (peer != nullptr ? " is down, or cannot reach " + describe(*peer) : " is down")};
    }
    if (candidates.empty() && peer != nullptr)
      throw Error{Errc::no_transport,
                  "no active RDMA port can reach the peer's, which is " + describe(*peer)};
    if (candidates.empty())
      throw Error{Errc::no_transport, why_no_iwarp_.empty() ? "no RDMA port is active" : why_no_iwarp_};
    const Port& best = std::ranges::min_element(candidates, {}, [&](const Candidate& candidate) {
                         return rank_of(candidate, peer);
                       })->port;
    if (!best.active())
      throw Error{system_code(ENETDOWN), "the route leads to " + best.name() + ", which is down"};
    return best;
  }

  /// Lists the active ports. iWARP is left out, since it keeps to the route. So is a RoCE port with no
  /// address but its link's, which is cabled and not configured, unless the user has named it.
  [[nodiscard]] std::vector<Nic> nics() const {
    std::vector<Candidate> candidates;
    for (const std::shared_ptr<Device>& device : devices_.open()) {
      if (!device->iwarp()) add_gids(candidates, device, {});
    }
    // Equal ranks keep their order. Clang 19 warns of GCC 12's `stable_sort`.
    std::multimap<decltype(rank_of(candidates[0], nullptr)), const Port*> ranked;
    for (const Candidate& candidate : candidates)
      ranked.emplace(rank_of(candidate, nullptr), &candidate.port);
    const bool named = devices_.filter().names_any();
    const Interfaces interfaces = list_interfaces();
    std::vector<Nic> nics;
    for (const auto& entry : ranked) {
      const Port& port = *entry.second;
      const bool configured =
          port.address.protocol == Protocol::infiniband || !is_link_local(port.address.gid);
      const bool listed = std::ranges::find(nics, port.nic, &Nic::name) != nics.end();
      if (!listed && port.active() && is_allowed(port) && (configured || named))
        nics.push_back(nic_of(port, interfaces.get(), named));
    }
    return nics;
  }

 private:
  using Interfaces = std::unique_ptr<ifaddrs, Deleter<&::freeifaddrs>>;

  struct Candidate {
    Port port;
    /// The port has the set-up socket's address.
    bool on_route = false;
  };

  static bool can_join(const PortAddress& own, const PortAddress& peer) noexcept {
    if (own.protocol != peer.protocol) return false;
    // The first half of an InfiniBand GID names the subnet, and a LID means nothing outside that.
    if (own.protocol == Protocol::infiniband) return common_bytes(own.gid, peer.gid) >= 8;
    return is_ipv4(own.gid) == is_ipv4(peer.gid) && is_link_local(own.gid) == is_link_local(peer.gid);
  }

  static std::ptrdiff_t common_bytes(const Gid& own, const Gid& peer) noexcept {
    return std::ranges::mismatch(own, peer).in1 - own.begin();
  }

  /// The least is the best. Of ports off the route, one on the peer's subnet is likeliest to reach it.
  static std::tuple<bool, std::ptrdiff_t, Protocol, bool, bool, std::uint32_t> rank_of(
      const Candidate& candidate, const PortAddress* peer) noexcept {
    const PortAddress& own = candidate.port.address;
    const std::ptrdiff_t likeness = peer != nullptr ? common_bytes(own.gid, peer->gid) : 0;
    return {!candidate.on_route,    -likeness,         own.protocol,
            is_link_local(own.gid), !is_ipv4(own.gid), candidate.port.interface};
  }

  [[nodiscard]] bool is_allowed(const Port& port) const noexcept {
    return devices_.filter().allows(port.device->name(), port.number);
  }

  /// It is null if they cannot be listed.
  static Interfaces list_interfaces() noexcept {
    ifaddrs* first = nullptr;
    return Interfaces{::getifaddrs(&first) == 0 ? first : nullptr};
  }

  std::vector<Candidate> survey(const SocketAddress& local) {
    const Interfaces interfaces = list_interfaces();
    if (!interfaces) throw system_failure("cannot list this host's addresses");
    const ifaddrs* const first = interfaces.get();
    std::vector<Candidate> found;
    for (const std::shared_ptr<Device>& device : devices_.refresh()) {
      if (device->iwarp()) {
        add_iwarp_ports(found, device, local, first);
      } else {
        add_gids(found, device, local);
      }
    }
    if (const ifaddrs* const link = ipoib_link_of(local, first)) follow_ipoib(found, *link);
    return found;
  }

  static void add_gids(std::vector<Candidate>& found, const std::shared_ptr<Device>& device,
                       const SocketAddress& local) {
    for (const ibv_gid_entry& entry : device->gids()) {
      // The other GIDs of an InfiniBand port share its LID.
      if (entry.gid_type == IBV_GID_TYPE_IB && entry.gid_index != 0) continue;
      const Port port = Port::of_gid(device, entry);
      const bool on_route =
          local && port.address.protocol != Protocol::infiniband && port.address.gid == gid_of(local);
      found.push_back({port, on_route});
    }
  }

  /// iWARP runs on TCP, so it keeps to the route. No device serves loopback, but two ends that met there are
  /// on one host, and any of its addresses will do.
  void add_iwarp_ports(std::vector<Candidate>& found, const std::shared_ptr<Device>& device,
                       const SocketAddress& local, const ifaddrs* interfaces) {
    why_no_iwarp_ = "no RDMA device has the address " + local.host();
    for (const ifaddrs* at = interfaces; at != nullptr; at = at->ifa_next) {
      const SocketAddress address = at->ifa_addr != nullptr ? SocketAddress{at->ifa_addr} : SocketAddress{};
      if (!address || address.loopback()) continue;
      const bool on_route = address == local.with_port(0);
      if (!on_route && (!local.loopback() || is_link_local(gid_of(address)))) continue;
      try {
        const CmId id = cm_events_.bind(address, nullptr);
        if (!id || device->name() != ::ibv_get_device_name(id->verbs->device)) continue;
        found.push_back(
            {Port::of_ip(device, id->port_num, address, ::if_nametoindex(at->ifa_name)), on_route});
      } catch (const Error& error) {
        why_no_iwarp_ = error.what();
      }
    }
  }

  /// Returns the link of the interface that has the address, if that is IP over InfiniBand.
  static const ifaddrs* ipoib_link_of(const SocketAddress& local, const ifaddrs* interfaces) noexcept {
    const ifaddrs* owner = interfaces;
    while (owner != nullptr &&
           (owner->ifa_addr == nullptr || SocketAddress{owner->ifa_addr} != local.with_port(0)))
      owner = owner->ifa_next;
    for (const ifaddrs* at = interfaces; owner != nullptr && at != nullptr; at = at->ifa_next) {
      if (at->ifa_addr == nullptr || at->ifa_addr->sa_family != AF_PACKET || at->ifa_broadaddr == nullptr)
        continue;
      const auto& link = *reinterpret_cast<const sockaddr_ll*>(at->ifa_addr);
      if (link.sll_hatype == ARPHRD_INFINIBAND && std::strcmp(at->ifa_name, owner->ifa_name) == 0) return at;
    }
    return nullptr;
  }

  /// An IPoIB link's address ends with its port's GUID, and its broadcast address holds its partition key.
  /// The host's other ports take that partition too, if they are in it.
  static void follow_ipoib(std::vector<Candidate>& found, const ifaddrs& link) {
    const auto bytes_at = [](const sockaddr* address, std::size_t offset) {
      return reinterpret_cast<const std::byte*>(address) + offsetof(sockaddr_ll, sll_addr) + offset;
    };
    for (Candidate& candidate : found) {
      Port& port = candidate.port;
      if (port.address.protocol != Protocol::infiniband) continue;
      candidate.on_route = std::memcmp(&port.address.gid[8], bytes_at(link.ifa_addr, 12), 8) == 0;
      const auto key = load<std::uint16_t>(bytes_at(link.ifa_broadaddr, 8));
      const int index = ::ibv_get_pkey_index(port.device->context(), port.number, key);
      port.pkey_index = static_cast<std::uint16_t>(std::max(index, 0));
    }
  }

  DeviceTable& devices_;
  CmEvents& cm_events_;
  std::string why_no_iwarp_;
};

}  // namespace headrace::detail::rdma
