#pragma once

#include <arpa/inet.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "headrace/core/bytes.hpp"

// Ordinary Ethernet, IPv4 and UDP around a packet. Every field of more than a byte is kept in network order.
namespace headrace::detail::packet {

using Mac = std::array<std::uint8_t, 6>;

/// One end of a datagram, on its own link.
struct Station {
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
  std::uint8_t service;
  std::uint16_t length;
  std::uint16_t id;
  std::uint16_t fragment;
  std::uint8_t hops;
  std::uint8_t protocol;
  std::uint16_t ip_checksum;
  std::uint32_t from_ip;
  std::uint32_t to_ip;
  std::uint16_t from_port;
  std::uint16_t to_port;
  std::uint16_t udp_length;
  std::uint16_t udp_checksum;
};

inline constexpr std::size_t ip_size = 20;
inline constexpr std::size_t udp_size = 8;
inline constexpr std::size_t datagram_overhead = sizeof(EthernetHeader) + ip_size + udp_size;

/// The Internet's ones' complement sum. It is zero over anything that ends in its own checksum.
inline std::uint16_t checksum(ConstBytes bytes, std::uint64_t sum = 0) noexcept {
  std::size_t at = 0;
  for (; at + 4 <= bytes.size(); at += 4) sum += load<std::uint32_t>(&bytes[at]);
  std::uint32_t tail = 0;
  if (at < bytes.size()) std::memcpy(&tail, &bytes[at], bytes.size() - at);
  for (sum += tail; sum >> 16 != 0;) sum = (sum & 0xffff) + (sum >> 16);
  return static_cast<std::uint16_t>(~sum);
}

/// What UDP's checksum covers besides the datagram.
inline std::uint64_t pseudo_header_sum(const IpUdpHeader& header) noexcept {
  return std::uint64_t{header.from_ip} + header.to_ip + htons(IPPROTO_UDP) + header.udp_length;
}

/// Writes the headers of a frame whose payload is in place behind them.
inline void seal_datagram(Bytes frame, const Station& from, const Station& to) noexcept {
  const Bytes ip = frame.subspan(sizeof(EthernetHeader));
  const auto length = [](std::size_t size) { return htons(static_cast<std::uint16_t>(size)); };
  // Not to be fragmented: nothing here could put it together again.
  IpUdpHeader header{
      0x45,      0,       length(ip.size()),           0, htons(0x4000), 64, IPPROTO_UDP, 0, from.ip, to.ip,
      from.port, to.port, length(ip.size() - ip_size), 0};
  header.ip_checksum = checksum(bytes_of(header).first(ip_size));
  store(frame.data(), EthernetHeader{to.mac, from.mac, htons(0x0800)});
  store(ip.data(), header);
  const std::uint16_t sum = checksum(ip.subspan(ip_size), pseudo_header_sum(header));
  // Zero would mean that there is none.
  store(&ip[offsetof(IpUdpHeader, udp_checksum)], sum != 0 ? sum : std::uint16_t{0xffff});
}

/// The payload, if the frame is a whole and undamaged datagram for this station.
inline std::optional<ConstBytes> open_datagram(ConstBytes frame, const Station& own) noexcept {
  if (frame.size() < datagram_overhead || load<EthernetHeader>(frame.data()).type != htons(0x0800))
    return std::nullopt;
  const ConstBytes ip = frame.subspan(sizeof(EthernetHeader));
  const auto header = load<IpUdpHeader>(ip.data());
  // Ethernet pads a short frame.
  const std::size_t length = ntohs(header.length);
  if (header.version_and_length != 0x45 || header.protocol != IPPROTO_UDP ||
      (ntohs(header.fragment) & 0x3fff) != 0 || header.to_ip != own.ip || header.to_port != own.port ||
      length < sizeof header || length > ip.size() || ntohs(header.udp_length) != length - ip_size ||
      checksum(ip.first(ip_size)) != 0 ||
      checksum(ip.subspan(ip_size, length - ip_size), pseudo_header_sum(header)) != 0) {
    return std::nullopt;
  }
  return ip.subspan(sizeof header, length - sizeof header);
}

}  // namespace headrace::detail::packet
