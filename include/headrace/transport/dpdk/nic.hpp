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

#include "headrace/core/assert.hpp"
#include "headrace/packet/subnet.hpp"
#include "headrace/transport/dpdk/reset_watch.hpp"
#include "headrace/transport/dpdk/tx_queue.hpp"

namespace headrace::detail::dpdk {

/// Runs a device that the user named, which the nodes of this process share. Each node has a slot, with a UDP
/// port and, where the driver allows, a pair of queues. Queue 0 is common: whoever polls reads it for all, so
/// that no node waits for another. Any thread may use it, but it is made and destroyed under the EAL's lock.
class Nic {
 public:
  static constexpr unsigned rx_ring_capacity = 1024;

  /// The caller holds the EAL's lock. Throws on failure.
  static std::shared_ptr<Nic> open(const DpdkOptions& options, const packet::Subnet& subnet) {
    auto& by_name = eal_wide<Table>().by_name;
    const DeviceName device{options.device};
    const std::size_t mtu = options.mtu != 0 ? options.mtu : 1500;
    std::shared_ptr<Nic> nic = by_name[device.name].lock();
    if (!nic) {
      const std::uint16_t id = probe(device);
      ResetWatch::prepare(id);
      nic = std::make_shared<Nic>(id, mtu, subnet, options);
      by_name[device.name] = nic;
    }
    if (ResetWatch::is_due(nic->port)) throw Error{system_code(ENETRESET), ResetWatch::explain(nic->port)};
    if (nic->subnet != subnet || nic->port.mtu != mtu || nic->first_udp_port_ != options.udp_port ||
        nic->slots_.size() != options.nodes) {
      throw Error{Errc::bad_option, "another node has " + device.name + " open with other Options::dpdk"};
    }
    return nic;
  }

  Nic(std::uint16_t id, std::size_t mtu, const packet::Subnet& port_subnet, const DpdkOptions& options)
      : port{id, mtu}, subnet{port_subnet}, first_udp_port_{options.udp_port}, slots_(options.nodes) {
    if (mtu > port.max_mtu()) {
      throw Error{Errc::bad_option, "Options::dpdk.mtu is " + std::to_string(mtu) + ", and " + port.name +
                                        " takes at most " + std::to_string(port.max_mtu())};
    }
    // The tap driver lists its queues' descriptors in one message, and overruns its stack if they do not fit.
    const unsigned max_queues = port.driver == "net_tap" ? RTE_MP_MAX_FD_NUM / 2 : port.info.max_rx_queues;
    const auto queues = static_cast<std::uint16_t>(
        std::min<unsigned>({options.nodes == 1 ? 1U : options.nodes + 1U, max_queues, port.info.max_rx_queues,
                            port.info.max_tx_queues}));
    const unsigned mbufs = queues * (Port::rx_ring_size + Port::tx_ring_size + 0U) +
                           options.nodes * (rx_ring_capacity + 8U * max_burst);
    // The pool is kept for good, since a stopped driver may still hold some of it.
    const std::string pool =
        "hr-" + std::to_string(id) + "-" + std::to_string(mtu) + "-" + std::to_string(mbufs);
    rte_mempool* const existing = ::rte_mempool_lookup(pool.c_str());
    for (Slot& slot : slots_) {
      // This name must not change. A release with a `Table` of its own then fails here, and does not restart
      // a port that is in use.
      const std::string name = "hr-" + std::to_string(id) + "-share-" + std::to_string(&slot - slots_.data());
      slot.rx_ring.reset(::rte_ring_create(name.c_str(), rx_ring_capacity, SOCKET_ID_ANY, RING_F_SC_DEQ));
      if (!slot.rx_ring) throw Eal::failure("cannot create a ring", rte_errno);
    }
    Eal::clear_log();
    const int socket = ::rte_eth_dev_socket_id(id);
    port.start(existing != nullptr ? existing : create_pool(pool, mbufs, 2 * max_burst, mtu, socket), queues,
               mtu);
    create_flow_rules();
  }

  Nic(const Nic&) = delete;
  Nic& operator=(const Nic&) = delete;

  ~Nic() {
    rte_flow_error ignored{};
    if (steered_queues_ != 0) ::rte_flow_flush(port.id, &ignored);
    ::rte_eth_dev_stop(port.id);
  }

  /// The caller holds the EAL's lock, as it does for `release_slot`. Throws if no slot is free.
  std::size_t acquire_slot() {
    const auto free =
        std::find_if(slots_.begin(), slots_.end(), [](const Slot& slot) { return !slot.in_use; });
    if (free == slots_.end()) {
      throw Error{Errc::no_transport, std::to_string(slots_.size()) + " nodes share " + port.name +
                                          " already; raise Options::dpdk.nodes"};
    }
    free->in_use = true;
    return static_cast<std::size_t>(free - slots_.begin());
  }

  void release_slot(std::size_t slot) noexcept {
    HEADRACE_ASSERT(slots_[slot].in_use, "only a slot that was acquired is released");
    slots_[slot].in_use = false;
  }

  [[nodiscard]] packet::UdpEndpoint endpoint(std::size_t slot) const noexcept {
    return {port.mac, htons(static_cast<std::uint16_t>(first_udp_port_ + slot)), subnet.ip};
  }

  /// Returns the ring in which other nodes leave the packets for this UDP port, or null if no slot has it.
  [[nodiscard]] rte_ring* rx_ring(std::uint16_t udp_port) const noexcept {
    const auto slot = static_cast<std::uint16_t>(ntohs(udp_port) - first_udp_port_);
    return slot < slots_.size() ? slots_[slot].rx_ring.get() : nullptr;
  }

  [[nodiscard]] bool has_one_slot() const noexcept { return slots_.size() == 1; }
  /// Queues 1 to this number get only their own slot's datagrams. The rest are common.
  [[nodiscard]] std::size_t steered_queues() const noexcept { return steered_queues_; }
  /// Returns why a slot past those has no receive queue of its own.
  [[nodiscard]] const std::string& why_unsteered() const noexcept { return why_unsteered_; }

  std::optional<packet::Mac> neighbour(std::uint32_t ip) {
    const std::lock_guard lock{neighbours_mutex_};
    return neighbours_[ip];
  }

  /// Only addresses that a rail has asked for are kept, so strangers cannot fill the table.
  void learn_neighbour(const packet::UdpEndpoint& endpoint) {
    const std::lock_guard lock{neighbours_mutex_};
    if (const auto found = neighbours_.find(endpoint.ip); found != neighbours_.end())
      found->second = endpoint.mac;
  }

  Port port;
  const packet::Subnet subnet;
  /// Whoever uses a common queue holds its mutex.
  std::mutex common_rx_mutex;
  std::mutex common_tx_mutex;

 private:
  /// The EAL's lock guards this. The key's version covers `Nic` and `Port` too.
  struct Table {
    static constexpr const char* process_key = "dpdk::Nic 1";

    std::map<std::string, std::weak_ptr<Nic>> by_name;
  };

  struct RingDeleter {
    void operator()(rte_ring* ring) const noexcept {
      for (void* mbuf = nullptr; ::rte_ring_sc_dequeue(ring, &mbuf) == 0;)
        ::rte_pktmbuf_free(static_cast<rte_mbuf*>(mbuf));
      ::rte_ring_free(ring);
    }
  };

  struct Slot {
    std::unique_ptr<rte_ring, RingDeleter> rx_ring;
    bool in_use = false;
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

  /// Steers the packets that match to a queue. Returns null on success, and otherwise the reason.
  [[nodiscard]] const char* add_flow_rule(const rte_flow_item* pattern, std::uint32_t priority,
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

  void create_flow_rules() {
    rte_flow_item_udp wanted{};
    rte_flow_item_udp mask{};
    mask.hdr.dst_port = 0xffff;
    std::array<rte_flow_item, 4> pattern{{{RTE_FLOW_ITEM_TYPE_ETH, nullptr, nullptr, nullptr},
                                          {RTE_FLOW_ITEM_TYPE_IPV4, nullptr, nullptr, nullptr},
                                          {RTE_FLOW_ITEM_TYPE_UDP, &wanted, nullptr, &mask},
                                          {RTE_FLOW_ITEM_TYPE_END, nullptr, nullptr, nullptr}}};
    why_unsteered_ = port.name + " has too few queues";
    for (; steered_queues_ + 1 < port.queues; ++steered_queues_) {
      wanted.hdr.dst_port = endpoint(steered_queues_).port;
      if (const char* const why = add_flow_rule(pattern.data(), 0, steered_queues_ + 1)) {
        why_unsteered_ = port.name + " refuses to steer by UDP port: " + why;
        break;
      }
    }
    // ARP must not land on the queue of a node that is not polling. A NIC that refuses this rule does the
    // same by default.
    pattern[1] = pattern.back();
    if (steered_queues_ != 0) static_cast<void>(add_flow_rule(pattern.data(), 1, 0));
  }

  std::uint16_t first_udp_port_;
  std::vector<Slot> slots_;
  std::size_t steered_queues_ = 0;
  std::string why_unsteered_;
  std::mutex neighbours_mutex_;
  std::map<std::uint32_t, std::optional<packet::Mac>> neighbours_;
};

}  // namespace headrace::detail::dpdk
