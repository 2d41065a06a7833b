#pragma once

#include <arpa/inet.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail::packet {

inline std::string ip_text(std::uint32_t ip) {
  std::array<char, INET_ADDRSTRLEN> text{};
  return ::inet_ntop(AF_INET, &ip, text.data(), text.size());
}

/// Places a port in an IPv4 network. Addresses are in network order.
struct Subnet {
  std::uint32_t ip = 0;
  std::uint32_t mask = 0;
  /// This is zero if there is no gateway.
  std::uint32_t gateway = 0;

  bool operator==(const Subnet&) const = default;

  /// Reads an address such as "10.0.0.7/24", and a gateway that may be empty. Throws if either is invalid.
  static Subnet parse(std::string_view address, std::string_view gateway) {
    address = trim(address);
    const std::size_t slash = address.find('/');
    Subnet subnet{parse_host(address.substr(0, slash)), 0, parse_host(trim(gateway))};
    const unsigned bits = parse_number<unsigned>(address.substr(slash + 1)).value_or(0);
    if (subnet.ip == 0 || bits < 1 || bits > 31) {
      throw Error{Errc::bad_address,
                  "Options::dpdk.address must be the port's IPv4 address and a prefix of 1 to 31 bits, as in "
                  "10.0.0.7/24, not " +
                      in_quotes(address)};
    }
    subnet.mask = htonl(~0U << (32 - bits));
    if (!trim(gateway).empty() && (subnet.gateway == subnet.ip || !subnet.contains(subnet.gateway))) {
      throw Error{Errc::bad_address, "Options::dpdk.gateway must be another IPv4 address within " +
                                         std::string{address} + ", not " + in_quotes(gateway)};
    }
    return subnet;
  }

  [[nodiscard]] bool contains(std::uint32_t other) const noexcept {
    return other != 0 && ((other ^ ip) & mask) == 0;
  }

  /// Throws if there is no route.
  [[nodiscard]] std::uint32_t next_hop(std::uint32_t to) const {
    if (contains(to)) return to;
    if (gateway != 0) return gateway;
    throw Error{system_code(ENETUNREACH),
                ip_text(to) + " is outside the subnet of " + ip_text(ip) + "; set Options::dpdk.gateway"};
  }

 private:
  /// Returns zero unless the text is an address that one host can have.
  static std::uint32_t parse_host(std::string_view text) {
    std::uint32_t ip = 0;
    return ::inet_pton(AF_INET, std::string{text}.c_str(), &ip) == 1 && ntohl(ip) >> 28 < 14 ? ip : 0;
  }
};

}  // namespace headrace::detail::packet
