#pragma once

#include <rte_flow.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "headrace/packet/subnet.hpp"
#include "headrace/transport/dpdk/transmitter.hpp"

namespace headrace::detail::dpdk {

/// A device that the user named, shared by the nodes of this process. Each has a seat: a UDP port, and where
/// the driver can, a pair of queues. Queue 0 is common: whoever polls reads it for all, so that no node waits
/// for another. Any thread; it is made and destroyed under the EAL's lock.
class Nic {
 public:
  static constexpr unsigned inbox_size = 1024;

  /// Under the EAL's lock. Throws.
  static std::shared_ptr<Nic> open(const DpdkOptions& options, const packet::Subnet& subnet) {
    static auto* const all = new std::map<std::string, std::weak_ptr<Nic>>;
    const DeviceName device{options.device};
    const std::size_t mtu = options.mtu != 0 ? options.mtu : 1500;
    std::shared_ptr<Nic> nic = (*all)[device.name].lock();
    if (!nic) (*all)[device.name] = nic = std::make_shared<Nic>(probe(device), mtu, subnet, options);
    if (nic->subnet != subnet || nic->port.mtu != mtu || nic->first_udp_port_ != options.udp_port ||
        nic->seats_.size() != options.nodes) {
      throw Error{Errc::bad_option, "another node has " + device.name + " open with other Options::dpdk"};
    }
    return nic;
  }

  Nic(std::uint16_t id, std::size_t mtu, const packet::Subnet& place, const DpdkOptions& options)
      : port{id, mtu}, subnet{place}, first_udp_port_{options.udp_port}, seats_(options.nodes) {
    const std::size_t most = std::min<std::size_t>(port.info.max_mtu, port.info.max_rx_pktlen - 18);
    if (mtu > most) {
      throw Error{Errc::bad_option, "Options::dpdk.mtu is " + std::to_string(mtu) + ", and " + port.name +
                                        " takes at most " + std::to_string(most)};
    }
    // The tap driver lists its queues' descriptors in one message, and overruns its stack if they do not fit.
    const unsigned safe = port.driver == "net_tap" ? RTE_MP_MAX_FD_NUM / 2 : port.info.max_rx_queues;
    const auto queues =
        static_cast<std::uint16_t>(std::min<unsigned>({options.nodes == 1 ? 1U : options.nodes + 1U, safe,
                                                       port.info.max_rx_queues, port.info.max_tx_queues}));
    const unsigned mbufs =
        queues * (Port::receive_ring + Port::send_ring + 0U) + options.nodes * (inbox_size + 8U * burst);
    // The pool is kept for good, since a stopped driver may still hold some of it.
    const std::string pool =
        "hr-" + std::to_string(id) + "-" + std::to_string(mtu) + "-" + std::to_string(mbufs);
    rte_mempool* const known = ::rte_mempool_lookup(pool.c_str());
    for (Seat& seat : seats_) {
      const std::string name = "hr-" + std::to_string(id) + "-seat-" + std::to_string(&seat - seats_.data());
      seat.inbox.reset(::rte_ring_create(name.c_str(), inbox_size, SOCKET_ID_ANY, RING_F_SC_DEQ));
      if (!seat.inbox) throw Eal::failure("cannot create a ring", rte_errno);
    }
    Eal::forget_log();
    port.start(known != nullptr ? known : create_pool(pool, mbufs, mtu), queues, mtu);
    steer();
  }

  Nic(const Nic&) = delete;
  Nic& operator=(const Nic&) = delete;

  ~Nic() {
    rte_flow_error ignored{};
    if (steered_ != 0) ::rte_flow_flush(port.id, &ignored);
    ::rte_eth_dev_stop(port.id);
  }

  /// Under the EAL's lock, as is `vacate`. Throws.
  std::size_t take_seat() {
    const auto free =
        std::find_if(seats_.begin(), seats_.end(), [](const Seat& seat) { return !seat.taken; });
    if (free == seats_.end()) {
      throw Error{Errc::no_transport, std::to_string(seats_.size()) + " nodes share " + port.name +
                                          " already; raise Options::dpdk.nodes"};
    }
    free->taken = true;
    return static_cast<std::size_t>(free - seats_.begin());
  }

  void vacate(std::size_t seat) noexcept { seats_[seat].taken = false; }

  [[nodiscard]] packet::Station station(std::size_t seat) const noexcept {
    return {port.mac, htons(static_cast<std::uint16_t>(first_udp_port_ + seat)), subnet.ip};
  }

  /// Where another node leaves what it has for this UDP port. Null if the port is no seat's.
  [[nodiscard]] rte_ring* inbox(std::uint16_t udp_port) const noexcept {
    const auto seat = static_cast<std::uint16_t>(ntohs(udp_port) - first_udp_port_);
    return seat < seats_.size() ? seats_[seat].inbox.get() : nullptr;
  }

  [[nodiscard]] bool has_one_seat() const noexcept { return seats_.size() == 1; }
  /// Queues 1 to this get only their own seat's datagrams. The rest are common.
  [[nodiscard]] std::size_t steered() const noexcept { return steered_; }
  /// Why a seat past those has no receive queue of its own.
  [[nodiscard]] const std::string& why_unsteered() const noexcept { return why_unsteered_; }

  std::optional<packet::Mac> neighbour(std::uint32_t ip) {
    const std::lock_guard held{neighbours_mutex_};
    return neighbours_[ip];
  }

  /// Only addresses that a rail has asked for are kept, so strangers cannot fill the table.
  void learn(const packet::Station& station) {
    const std::lock_guard held{neighbours_mutex_};
    if (const auto found = neighbours_.find(station.ip); found != neighbours_.end())
      found->second = station.mac;
  }

  Port port;
  const packet::Subnet subnet;
  /// Held by whoever uses the common queues.
  std::mutex common_receive;
  std::mutex common_send;

 private:
  struct FreeRing {
    void operator()(rte_ring* ring) const noexcept {
      for (void* left = nullptr; ::rte_ring_sc_dequeue(ring, &left) == 0;)
        ::rte_pktmbuf_free(static_cast<rte_mbuf*>(left));
      ::rte_ring_free(ring);
    }
  };

  struct Seat {
    std::unique_ptr<rte_ring, FreeRing> inbox;
    bool taken = false;
  };

  /// The device stays probed, as one of the application's must.
  static std::uint16_t probe(const DeviceName& device) {
    if (const auto id = find_port(device.name)) return *id;
    const int status = ::rte_dev_probe(device.text().c_str());
    if (const auto id = find_port(device.name)) return *id;
    const Error why = Eal::failure("cannot open the DPDK device " + in_quotes(device.text()),
                                   status < -1 ? -status : ENODEV);
    throw Error{
        why.code(),
        why.what() +
            std::string{
                device.pci
                    ? "; check that its driver is installed, that no other process has it, and `ulimit -l`"
                    : "; check its name and arguments, that its driver is installed, and this user's "
                      "permission (af_packet and af_xdp need CAP_NET_RAW, and room under `ulimit -l`)"}};
  }

  /// Sends what matches to a queue. Gives null, or why not.
  [[nodiscard]] const char* add_rule(const rte_flow_item* pattern, std::uint32_t priority,
                                     std::size_t queue) const {
    rte_flow_attr attributes{};
    attributes.ingress = 1;
    attributes.priority = priority;
    const rte_flow_action_queue target{static_cast<std::uint16_t>(queue)};
    const std::array<rte_flow_action, 2> actions{
        {{RTE_FLOW_ACTION_TYPE_QUEUE, &target}, {RTE_FLOW_ACTION_TYPE_END, nullptr}}};
    rte_flow_error error{};
    if (::rte_flow_create(port.id, &attributes, pattern, actions.data(), &error) != nullptr) return nullptr;
    return error.message != nullptr ? error.message : "no reason given";
  }

  void steer() {
    rte_flow_item_udp wanted{};
    rte_flow_item_udp mask{};
    mask.hdr.dst_port = 0xffff;
    std::array<rte_flow_item, 4> pattern{{{RTE_FLOW_ITEM_TYPE_ETH, nullptr, nullptr, nullptr},
                                          {RTE_FLOW_ITEM_TYPE_IPV4, nullptr, nullptr, nullptr},
                                          {RTE_FLOW_ITEM_TYPE_UDP, &wanted, nullptr, &mask},
                                          {RTE_FLOW_ITEM_TYPE_END, nullptr, nullptr, nullptr}}};
    why_unsteered_ = port.name + " has too few queues";
    for (; steered_ + 1 < port.queues; ++steered_) {
      wanted.hdr.dst_port = station(steered_).port;
      if (const char* const why = add_rule(pattern.data(), 0, steered_ + 1)) {
        why_unsteered_ = port.name + " refuses to steer by UDP port: " + why;
        break;
      }
    }
    // ARP must not land on the queue of a node that is away. A NIC that refuses this rule does as much
    // unasked.
    pattern[1] = pattern.back();
    if (steered_ != 0) static_cast<void>(add_rule(pattern.data(), 1, 0));
  }

  std::uint16_t first_udp_port_;
  std::vector<Seat> seats_;
  std::size_t steered_ = 0;
  std::string why_unsteered_;
  std::mutex neighbours_mutex_;
  std::map<std::uint32_t, std::optional<packet::Mac>> neighbours_;
};

}  // namespace headrace::detail::dpdk
