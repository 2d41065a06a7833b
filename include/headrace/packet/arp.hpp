#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/packet/datagram.hpp"

namespace headrace::detail::packet {

/// Holds a request or a reply of the Address Resolution Protocol, for IPv4 on Ethernet.
struct Arp {
  bool is_request = false;
  UdpEndpoint from;
  UdpEndpoint to;
};

/// This is the size of Ethernet's shortest frame, less its check sequence.
inline constexpr std::size_t min_frame_size = 60;

namespace arp {
inline constexpr std::uint16_t ether_type = 0x0806;
/// These bytes name Ethernet and IPv4, give the lengths of their addresses, and start the operation.
inline constexpr std::array<std::uint8_t, 7> preamble{0, 1, 8, 0, 6, 4, 0};
inline constexpr std::size_t operation = sizeof(EthernetHeader) + preamble.size();
inline constexpr std::size_t sender = operation + 1;
inline constexpr std::size_t target = sender + 10;
}  // namespace arp

/// Fills `min_frame_size` bytes.
inline void write_arp(std::byte* frame, const Arp& message) noexcept {
  constexpr Mac broadcast{0xff, 0xff, 0xff, 0xff, 0xff, 0xff};
  std::memset(frame, 0, min_frame_size);
  store(frame, EthernetHeader{message.is_request ? broadcast : message.to.mac, message.from.mac,
                              htons(arp::ether_type)});
  store(frame + sizeof(EthernetHeader), arp::preamble);
  frame[arp::operation] = message.is_request ? std::byte{1} : std::byte{2};
  store(frame + arp::sender, message.from.mac);
  store(frame + arp::sender + sizeof(Mac), message.from.ip);
  store(frame + arp::target, message.to.mac);
  store(frame + arp::target + sizeof(Mac), message.to.ip);
}

inline std::optional<Arp> read_arp(ConstBytes frame) noexcept {
  if (frame.size() < arp::target + 10 || load<EthernetHeader>(frame.data()).type != htons(arp::ether_type) ||
      std::memcmp(&frame[sizeof(EthernetHeader)], arp::preamble.data(), arp::preamble.size()) != 0)
    return std::nullopt;
  const auto endpoint_at = [&](std::size_t at) {
    return UdpEndpoint{load<Mac>(&frame[at]), 0, load<std::uint32_t>(&frame[at + sizeof(Mac)])};
  };
  const Arp message{frame[arp::operation] == std::byte{1}, endpoint_at(arp::sender),
                    endpoint_at(arp::target)};
  const bool multicast = (message.from.mac[0] & 1) != 0;
  if (multicast || (!message.is_request && frame[arp::operation] != std::byte{2})) return std::nullopt;
  return message;
}

}  // namespace headrace::detail::packet
