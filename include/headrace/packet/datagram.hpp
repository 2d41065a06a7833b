#pragma once

#include <arpa/inet.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "headrace/core/bytes.hpp"

// A packet travels in ordinary Ethernet, IPv4 and UDP. Every field of more than a byte is kept in network
// order.
namespace headrace::detail::packet {

using Mac = std::array<std::uint8_t, 6>;

/// Addresses one end of a datagram on its own link.
struct UdpEndpoint {
  Mac mac{};
  std::uint16_t port = 0;
  std::uint32_t ip = 0;
};

struct EthernetHeader {
  Mac to;
  Mac from;
  std::uint16_t type;
};

struct IpUdpHeader {
  std::uint8_t version_and_length;
  std::uint8_t type_of_service;
  std::uint16_t length;
  std::uint16_t id;
  std::uint16_t fragment;
  std::uint8_t time_to_live;
  std::uint8_t protocol;
  std::uint16_t ip_checksum;
  std::uint32_t from_ip;
  std::uint32_t to_ip;
  std::uint16_t from_port;
  std::uint16_t to_port;
  std::uint16_t udp_length;
  std::uint16_t udp_checksum;
};

inline constexpr std::uint16_t ipv4_type = 0x0800;
inline constexpr std::size_t ip_size = 20;
inline constexpr std::size_t udp_size = 8;
inline constexpr std::size_t datagram_overhead = sizeof(EthernetHeader) + ip_size + udp_size;

/// Adds to the Internet's ones' complement sum. Only the last run of a sum may have an odd length.
inline std::uint64_t add_to_sum(std::uint64_t sum, ConstBytes bytes) noexcept {
  // It adds whole words and counts the carries apart, so that no addition waits for another.
  std::array<std::uint64_t, 4> words{};
  std::array<std::uint64_t, 4> carries{};
  std::size_t at = 0;
  for (; at + sizeof words <= bytes.size(); at += sizeof words) {
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < words.size(); ++lane)
      carries[lane] +=
          __builtin_add_overflow(words[lane], load<std::uint64_t>(&bytes[at + 8 * lane]), &words[lane]);
  }
  for (std::size_t lane = 0; lane < words.size(); ++lane)
    sum += (words[lane] >> 32) + (words[lane] & 0xffffffff) + carries[lane];
  for (; at + 2 <= bytes.size(); at += 2) sum += load<std::uint16_t>(&bytes[at]);
  return at < bytes.size() ? sum + std::to_integer<unsigned>(bytes[at]) : sum;
}

inline std::uint16_t fold_sum(std::uint64_t sum) noexcept {
  while (sum >> 16 != 0) sum = (sum & 0xffff) + (sum >> 16);
  return static_cast<std::uint16_t>(sum);
}

/// The result is zero over anything that includes its own checksum.
inline std::uint16_t checksum(ConstBytes bytes, std::uint64_t sum = 0) noexcept {
  return static_cast<std::uint16_t>(~fold_sum(add_to_sum(sum, bytes)));
}

/// Sums what UDP's checksum covers besides the datagram.
inline std::uint64_t pseudo_header_sum(const IpUdpHeader& header) noexcept {
  return std::uint64_t{header.from_ip} + header.to_ip + htons(IPPROTO_UDP) + header.udp_length;
}

/// Says who computes a datagram's checksums.
enum class ChecksumMode : std::uint8_t {
  software,
  /// The NIC finishes UDP's checksum, or both that and IP's.
  udp_by_nic,
  all_by_nic,
  /// The frame never leaves memory.
  none,
};

/// Writes the headers of a frame whose payload is in place behind them, and may go on in `rest`.
inline void write_datagram_headers(Bytes frame, const UdpEndpoint& from, const UdpEndpoint& to,
                                   ChecksumMode mode = ChecksumMode::software,
                                   ConstBytes rest = {}) noexcept {
  const Bytes ip = frame.subspan(sizeof(EthernetHeader));
  const auto length = [&](std::size_t size) { return htons(static_cast<std::uint16_t>(size + rest.size())); };
  // Fragmenting is forbidden, since nothing here could put a datagram together again.
  IpUdpHeader header{
      0x45,      0,       length(ip.size()),           0, htons(0x4000), 64, IPPROTO_UDP, 0, from.ip, to.ip,
      from.port, to.port, length(ip.size() - ip_size), 0};
  if (mode <= ChecksumMode::udp_by_nic) header.ip_checksum = checksum(bytes_of(header).first(ip_size));
  if (mode == ChecksumMode::software) {
    const std::uint64_t start = add_to_sum(pseudo_header_sum(header), bytes_of(header).subspan(ip_size));
    const std::uint16_t sum = checksum(rest, add_to_sum(start, ip.subspan(sizeof header)));
    // Zero would mean that there is none.
    header.udp_checksum = sum != 0 ? sum : std::uint16_t{0xffff};
  } else if (mode != ChecksumMode::none) {
    header.udp_checksum = fold_sum(pseudo_header_sum(header));
  }
  store(frame.data(), EthernetHeader{to.mac, from.mac, htons(ipv4_type)});
  store(ip.data(), header);
}

/// Points into a received frame. Each field is read where it lies, since a copy of the whole header would go
/// through the stack, and wait there behind the stores of the last packet's payload.
struct Datagram {
  template <class T>
  [[nodiscard]] T field(std::size_t offset) const noexcept {
    return load<T>(headers + offset);
  }

  [[nodiscard]] std::uint32_t from_ip() const noexcept {
    return field<std::uint32_t>(offsetof(IpUdpHeader, from_ip));
  }
  [[nodiscard]] std::uint32_t to_ip() const noexcept {
    return field<std::uint32_t>(offsetof(IpUdpHeader, to_ip));
  }
  [[nodiscard]] std::uint16_t from_port() const noexcept {
    return field<std::uint16_t>(offsetof(IpUdpHeader, from_port));
  }
  [[nodiscard]] std::uint16_t to_port() const noexcept {
    return field<std::uint16_t>(offsetof(IpUdpHeader, to_port));
  }
  [[nodiscard]] bool has_udp_checksum() const noexcept {
    return field<std::uint16_t>(offsetof(IpUdpHeader, udp_checksum)) != 0;
  }

  [[nodiscard]] bool checksums_ok() const noexcept {
    const std::uint64_t pseudo_sum = pseudo_header_sum(load<IpUdpHeader>(headers));
    return checksum({headers, ip_size}) == 0 &&
           checksum(payload, add_to_sum(pseudo_sum, {headers + ip_size, udp_size})) == 0;
  }

  /// An `IpUdpHeader` lies here.
  const std::byte* headers = nullptr;
  ConstBytes payload;
};

/// Returns nothing unless the frame is a whole datagram. Its checksums are left to the caller.
[[gnu::always_inline]] inline std::optional<Datagram> read_datagram(ConstBytes frame) noexcept {
  if (frame.size() < datagram_overhead ||
      load<std::uint16_t>(&frame[offsetof(EthernetHeader, type)]) != htons(ipv4_type))
    return std::nullopt;
  const ConstBytes ip = frame.subspan(sizeof(EthernetHeader));
  const auto byte_at = [&](std::size_t offset) { return load<std::uint8_t>(&ip[offset]); };
  const auto number_at = [&](std::size_t offset) { return ntohs(load<std::uint16_t>(&ip[offset])); };
  // Ethernet pads a short frame.
  const std::size_t length = number_at(offsetof(IpUdpHeader, length));
  if (byte_at(offsetof(IpUdpHeader, version_and_length)) != 0x45 ||
      byte_at(offsetof(IpUdpHeader, protocol)) != IPPROTO_UDP ||
      (number_at(offsetof(IpUdpHeader, fragment)) & 0x3fff) != 0 || length < sizeof(IpUdpHeader) ||
      length > ip.size() || number_at(offsetof(IpUdpHeader, udp_length)) != length - ip_size) {
    return std::nullopt;
  }
  return Datagram{ip.data(), ip.subspan(sizeof(IpUdpHeader), length - sizeof(IpUdpHeader))};
}

/// Returns the payload if the frame is a whole and undamaged datagram for this endpoint.
inline std::optional<ConstBytes> verified_payload(ConstBytes frame, const UdpEndpoint& local) noexcept {
  const auto datagram = read_datagram(frame);
  if (!datagram || datagram->to_ip() != local.ip || datagram->to_port() != local.port ||
      !datagram->checksums_ok())
    return std::nullopt;
  return datagram->payload;
}

}  // namespace headrace::detail::packet
