#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "headrace/seam/rail.hpp"
#include "headrace/transport/dpdk/memif_link.hpp"
#include "headrace/transport/dpdk/port_share.hpp"

namespace headrace::detail::dpdk {

/// The accepting end sends this to the dialler, over the set-up socket.
struct Offer {
  std::uint64_t connection = 0;
  std::uint32_t ip = 0;
  std::uint16_t udp_port = 0;
  std::uint16_t on_memif = 0;
  MemifLink::Address memif;
};

/// Reaches one peer, through the node's share of a port or through a memif link of its own.
class NetworkPath {
 public:
  explicit NetworkPath(PortShare& share) noexcept : share_{&share}, tx_queue_{share.tx_queue()} {
    route_.from = share.endpoint();
  }
  explicit NetworkPath(std::unique_ptr<MemifLink> memif) noexcept
      : memif_{std::move(memif)}, tx_queue_{memif_->tx_queue()} {}

  [[nodiscard]] const Port& port() const noexcept { return tx_queue_.port(); }
  [[nodiscard]] TxQueue& tx_queue() const noexcept { return tx_queue_; }
  [[nodiscard]] MemifLink* memif() const noexcept { return memif_.get(); }
  [[nodiscard]] const Route& route() const noexcept { return route_; }
  /// Returns how many times the driver copies what it carries.
  [[nodiscard]] unsigned driver_copies() const noexcept {
    return port().driver_copies && route_.peer_rx_ring == nullptr ? 1 : 0;
  }

  [[nodiscard]] Offer offer(std::uint64_t connection) const noexcept {
    return {connection, route_.from.ip, route_.from.port, memif_ != nullptr,
            memif_ ? memif_->address() : MemifLink::Address{}};
  }

  /// Throws if there is no route there.
  void set_destination(std::uint32_t ip, std::uint16_t udp_port) {
    route_.to = {{}, udp_port, ip};
    if (share_ == nullptr) return;
    next_hop_ = share_->nic().subnet.next_hop(ip);
    if (ip == route_.from.ip) route_.peer_rx_ring = share_->nic().rx_ring(udp_port);
  }

  [[nodiscard]] bool comes_from_peer(const packet::Datagram& datagram) const noexcept {
    return datagram.from_ip() == route_.to.ip && datagram.from_port() == route_.to.port;
  }

  /// Returns whether frames can be sent. With `send_arp`, it asks the next hop for its address even if that
  /// is known.
  bool resolve(bool send_arp) {
    if (memif_) return memif_->poll_link();
    if (route_.peer_rx_ring != nullptr) return true;
    const auto mac = share_->nic().neighbour(next_hop_);
    if (send_arp) share_->send_arp_request(next_hop_);
    route_.to.mac = mac.value_or(packet::Mac{});
    return mac.has_value();
  }

  /// Returns null if the driver can send the piece from where it is, and otherwise the reason.
  const char* why_copied(const Piece& piece) {
    if (route_.peer_rx_ring != nullptr) return "the peer shares this port";
    if (port().external_memory == ExternalMemory::copied) return nullptr;
    if (port().external_memory == ExternalMemory::unsupported)
      return "the driver takes no external buffers, or there is no IOMMU";
    if (piece.size < 128 * kib)
      return "a piece under 128 KiB is copied sooner than the NIC would give it back";
    return share_->dma().why_unreadable(piece);
  }

  /// Returns the likely reason why the peer has not answered.
  [[nodiscard]] std::string diagnose() {
    if (memif_) return "the memif link did not answer";
    if (ResetWatch::is_due(port())) return ResetWatch::explain(port());
    if (!port().link_is_up()) return "the link of " + port().name + " is down";
    if (!resolve(false))
      return packet::ip_text(next_hop_) + " does not answer ARP on " + port().name +
             "; check Options::dpdk.address at both ends, and the link";
    return "no answer from " + text(route_.to) + " on " + port().name +
           "; check the link, and any filter on UDP";
  }

  void describe(RailReport& report) const {
    report.detail =
        memif_ ? "memif"
               : port().name + " (" + port().driver + "), " + text(route_.from) + " to " + text(route_.to);
    if (port().driver_copies)
      report.fallbacks.push_back({"dpdk zero copy", port().driver + " is software, and copies each frame"});
    if (memif_) return;
    if (port().checksums == packet::ChecksumMode::software)
      report.fallbacks.push_back({"dpdk checksum offload", port().name + " has none"});
    if (share_->has_own_rx_queue()) {
      report.detail += ", own queue";
    } else if (!share_->nic().has_one_slot()) {
      report.fallbacks.push_back(
          {"dpdk flow steering", "nodes take turns at one queue, since " + share_->nic().why_unsteered()});
    }
  }

  static std::string text(const packet::UdpEndpoint& endpoint) {
    return packet::ip_text(endpoint.ip) + ":" + std::to_string(ntohs(endpoint.port));
  }

 private:
  PortShare* share_ = nullptr;
  std::unique_ptr<MemifLink> memif_;
  TxQueue& tx_queue_;
  Route route_;
  std::uint32_t next_hop_ = 0;
};

}  // namespace headrace::detail::dpdk
