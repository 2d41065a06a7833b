#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "headrace/seam/rail.hpp"
#include "headrace/transport/dpdk/memif.hpp"
#include "headrace/transport/dpdk/seat.hpp"

namespace headrace::detail::dpdk {

/// What the accepting end tells the dialler, over the set-up socket.
struct Offer {
  std::uint64_t connection = 0;
  std::uint32_t ip = 0;
  std::uint16_t udp_port = 0;
  std::uint16_t on_memif = 0;
  Memif::Address memif;
};

/// The way to one peer: the node's seat on a device, or a memif link of its own.
class Wire {
 public:
  explicit Wire(Seat& seat) noexcept : seat_{&seat}, transmitter_{seat.transmitter()} {
    route_.from = seat.station();
  }
  explicit Wire(std::unique_ptr<Memif> memif) noexcept
      : memif_{std::move(memif)}, transmitter_{memif_->transmitter()} {}

  [[nodiscard]] const Port& port() const noexcept { return transmitter_.port(); }
  [[nodiscard]] Transmitter& transmitter() const noexcept { return transmitter_; }
  [[nodiscard]] Memif* memif() const noexcept { return memif_.get(); }
  [[nodiscard]] const Route& route() const noexcept { return route_; }
  /// How many times the driver copies what it carries.
  [[nodiscard]] unsigned driver_copies() const noexcept {
    return port().copies && route_.inbox == nullptr ? 1 : 0;
  }

  [[nodiscard]] Offer offer(std::uint64_t connection) const noexcept {
    return {connection, route_.from.ip, route_.from.port, memif_ != nullptr,
            memif_ ? memif_->address() : Memif::Address{}};
  }

  /// Throws if there is no way there.
  void aim_at(std::uint32_t ip, std::uint16_t udp_port) {
    route_.to = {{}, udp_port, ip};
    if (seat_ == nullptr) return;
    next_hop_ = seat_->nic().subnet.next_hop(ip);
    if (ip == route_.from.ip) route_.inbox = seat_->nic().inbox(udp_port);
  }

  [[nodiscard]] bool comes_from_peer(const packet::IpUdpHeader& header) const noexcept {
    return header.from_ip == route_.to.ip && header.from_port == route_.to.port;
  }

  /// Whether frames can be sent. With `ask`, the next hop is asked for its address, even if that is known.
  bool resolve(bool ask) {
    if (memif_) return memif_->connected();
    if (route_.inbox != nullptr) return true;
    const auto mac = seat_->nic().neighbour(next_hop_);
    if (ask) seat_->ask_for(next_hop_);
    route_.to.mac = mac.value_or(packet::Mac{});
    return mac.has_value();
  }

  /// Null if the driver can take the piece from where it is, or else why not.
  const char* why_copied(const Piece& piece) {
    if (route_.inbox != nullptr) return "the peer shares this port";
    if (port().outside == Outside::copied) return nullptr;
    if (port().outside == Outside::refused)
      return "the driver takes no external buffers, or there is no IOMMU";
    if (piece.size < 128 * kib)
      return "a piece under 128 KiB is copied sooner than the NIC would give it back";
    return seat_->dma().why_unreadable(piece);
  }

  /// Why the peer may not have been heard.
  [[nodiscard]] std::string diagnose() {
    if (memif_) return "the memif link did not answer";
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
    if (port().copies)
      report.fallbacks.push_back({"dpdk zero copy", port().driver + " is software, and copies each frame"});
    if (memif_) return;
    if (port().sums == packet::Sums::software)
      report.fallbacks.push_back({"dpdk checksum offload", port().name + " has none"});
    if (seat_->steered()) {
      report.detail += ", own queue";
    } else if (!seat_->nic().has_one_seat()) {
      report.fallbacks.push_back(
          {"dpdk flow steering", "nodes take turns at one queue, since " + seat_->nic().why_unsteered()});
    }
  }

  static std::string text(const packet::Station& station) {
    return packet::ip_text(station.ip) + ":" + std::to_string(ntohs(station.port));
  }

 private:
  Seat* seat_ = nullptr;
  std::unique_ptr<Memif> memif_;
  Transmitter& transmitter_;
  Route route_;
  std::uint32_t next_hop_ = 0;
};

}  // namespace headrace::detail::dpdk
