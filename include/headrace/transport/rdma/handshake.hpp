#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/bytes.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/size.hpp"

// The offer and the answer of an RDMA rail each hold one `Handshake`.
namespace headrace::detail::rdma {

inline constexpr std::uint8_t wire_format_version = 2;

using Gid = std::array<std::uint8_t, 16>;

/// Says what a port speaks. Only ports that speak the same can be joined.
enum class Protocol : std::uint8_t { infiniband, roce_v2, roce_v1, iwarp };

/// Tells the peer how to reach a port.
struct PortAddress {
  /// On RoCE v2 and iWARP this is an IP address, with IPv4 mapped into IPv6.
  Gid gid{};
  std::uint16_t lid = 0;
  /// On iWARP the acceptor's rdma_cm listens here.
  std::uint16_t tcp_port = 0;
  Protocol protocol = Protocol::infiniband;
  /// This is an `ibv_mtu`.
  std::uint8_t mtu = 0;
  /// This is 1 if the port takes only packets with a global route header, as RoCE and virtual ports do.
  std::uint16_t needs_grh = 0;
};

/// Says what a queue pair is for. One whose role the peer does not know is left unjoined.
enum class QpRole : std::uint8_t {
  /// It carries the packets.
  control,
  /// Either end READs the other's chunks through it.
  data,
  /// The peer READs chunks of read-only memory through it. It is joined to a `read_only_reader`.
  read_only_source,
  read_only_reader,
  /// It starts direct reads and writes. It is joined to a `target`.
  initiator,
  target,
};

struct QpDescription {
  std::uint32_t number = 0;
  std::uint32_t first_psn = 0;
  std::uint32_t ece_options = 0;
  QpRole role = QpRole::control;
  QpRole peer_role = QpRole::control;
  std::uint16_t unused = 0;
};

/// Describes one end of a rail.
struct Handshake {
  struct Header {
    PortAddress port;
    std::uint32_t max_message = 0;
    /// This is zero if the device has no enhanced connection establishment.
    std::uint32_t ece_vendor = 0;
    /// The sender has posted this many receives, and each of its queue pairs serves this many READs at once.
    std::uint16_t receives = 0;
    std::uint8_t reads = 0;
    std::uint8_t queue_pairs = 0;
  };

  Header header;
  std::vector<QpDescription> queue_pairs;

  [[nodiscard]] std::string encode() const {
    Header counted = header;
    counted.queue_pairs = static_cast<std::uint8_t>(queue_pairs.size());
    std::string text{reinterpret_cast<const char*>(&counted), sizeof counted};
    for (const QpDescription& qp : queue_pairs) text.append(reinterpret_cast<const char*>(&qp), sizeof qp);
    return text;
  }

  /// Throws if the text is malformed. It ignores what follows, which a later release may fill.
  static Handshake decode(std::string_view text) {
    const auto require = [](bool holds, const char* fault) {
      if (!holds) throw Error{Errc::protocol_violation, std::string{"the peer's RDMA handshake "} + fault};
    };
    const ConstBytes bytes = std::as_bytes(std::span{text});
    require(bytes.size() >= sizeof(Header), "is cut short");
    Handshake peer{load<Header>(bytes.data()), {}};
    const Header& header = peer.header;
    require(bytes.size() >= sizeof header + header.queue_pairs * sizeof(QpDescription), "is cut short");
    require(header.port.protocol <= Protocol::iwarp && header.port.mtu != 0, "names no usable port");
    require(header.reads != 0 && header.receives >= 8 && header.max_message >= 8 * kib,
            "has limits that are too low");
    for (std::size_t index = 0; index < header.queue_pairs; ++index)
      peer.queue_pairs.push_back(load<QpDescription>(&bytes[sizeof header + index * sizeof(QpDescription)]));
    return peer;
  }

  /// Returns the queue pair of this end that is joined to `other.queue_pairs[index]`, or null. Those with
  /// matching roles are joined in the order that each end lists them.
  [[nodiscard]] const QpDescription* partner_of(const Handshake& other, std::size_t index) const noexcept {
    const QpDescription& wanted = other.queue_pairs[index];
    auto earlier = std::ranges::count_if(std::span{other.queue_pairs}.first(index), [&](const auto& qp) {
      return qp.role == wanted.role && qp.peer_role == wanted.peer_role;
    });
    for (const QpDescription& qp : queue_pairs) {
      if (qp.role != wanted.peer_role || qp.peer_role != wanted.role) continue;
      if (earlier == 0) return &qp;
      --earlier;
    }
    return nullptr;
  }
};

}  // namespace headrace::detail::rdma
