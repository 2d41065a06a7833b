#pragma once

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail {

/// Holds an IPv4 or IPv6 address with a port, or is empty.
class SocketAddress {
 public:
  SocketAddress() = default;

  /// An IPv4-mapped IPv6 address, as a dual-stack listener reports it, becomes plain IPv4.
  explicit SocketAddress(const sockaddr* address) noexcept {
    if (address->sa_family == AF_INET) std::memcpy(&storage_.v4, address, sizeof storage_.v4);
    if (address->sa_family != AF_INET6) return;
    sockaddr_in6 ipv6{};
    std::memcpy(&ipv6, address, sizeof ipv6);
    if (IN6_IS_ADDR_V4MAPPED(&ipv6.sin6_addr)) {
      storage_.v4.sin_family = AF_INET;
      storage_.v4.sin_port = ipv6.sin6_port;
      std::memcpy(&storage_.v4.sin_addr, &ipv6.sin6_addr.s6_addr[12], sizeof storage_.v4.sin_addr);
    } else {
      storage_.v6 = ipv6;
    }
  }

  explicit operator bool() const noexcept { return family() != AF_UNSPEC; }
  [[nodiscard]] int family() const noexcept { return storage_.any.sa_family; }
  [[nodiscard]] const sockaddr* get() const noexcept { return &storage_.any; }
  [[nodiscard]] socklen_t size() const noexcept {
    return is_ipv6() ? sizeof storage_.v6 : sizeof storage_.v4;
  }
  [[nodiscard]] std::uint16_t port() const noexcept {
    return ntohs(is_ipv6() ? storage_.v6.sin6_port : storage_.v4.sin_port);
  }

  bool operator==(const SocketAddress& other) const noexcept {
    if (family() != other.family() || port() != other.port()) return false;
    return is_ipv6() ? IN6_ARE_ADDR_EQUAL(&storage_.v6.sin6_addr, &other.storage_.v6.sin6_addr)
                     : storage_.v4.sin_addr.s_addr == other.storage_.v4.sin_addr.s_addr;
  }

  [[nodiscard]] SocketAddress with_port(std::uint16_t port) const noexcept {
    SocketAddress copy = *this;
    in_port_t& field = is_ipv6() ? copy.storage_.v6.sin6_port : copy.storage_.v4.sin_port;
    field = htons(port);
    return copy;
  }

  [[nodiscard]] bool loopback() const noexcept {
    return is_ipv6() ? IN6_IS_ADDR_LOOPBACK(&storage_.v6.sin6_addr)
                     : ntohl(storage_.v4.sin_addr.s_addr) >> 24 == 127;
  }

  [[nodiscard]] std::string host() const {
    std::array<char, NI_MAXHOST> text{};
    ::getnameinfo(get(), size(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    return text.data();
  }

  [[nodiscard]] std::string text() const {
    return (is_ipv6() ? "[" + host() + "]" : host()) + ":" + std::to_string(port());
  }

 private:
  [[nodiscard]] bool is_ipv6() const noexcept { return family() == AF_INET6; }

  union {
    sockaddr_in6 v6;
    sockaddr_in v4;
    sockaddr any;
  } storage_{};
};

/// Says what lies between a dialled address and the peer.
enum class AddressKind : std::uint8_t {
  direct,
  /// The peer has another address, as behind a forwarded port or a load balancer.
  translated,
  /// Connections to the address have reached several processes.
  balanced,
};

/// Holds one address as the user named it.
struct Endpoint {
  std::string host;
  std::uint16_t port = 0;

  /// Tells whether the host is written as an address, so that no resolver is asked.
  [[nodiscard]] bool numeric() const noexcept {
    return host.find_first_not_of("0123456789.") == std::string::npos || host.find(':') != std::string::npos;
  }

  [[nodiscard]] std::string text() const {
    return (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" + std::to_string(port);
  }
};

inline constexpr std::size_t max_addresses = 16;

inline std::string_view without_brackets(std::string_view host) noexcept {
  const bool bracketed = host.size() >= 2 && host.front() == '[' && host.back() == ']';
  return bracketed ? trim(host.substr(1, host.size() - 2)) : host;
}

inline Endpoint parse_endpoint(std::string_view text) {
  const auto refuse = [&](const char* why) {
    return Error{Errc::bad_address, "the address " + in_quotes(text) + " " + why +
                                        "; write it like 127.0.0.1:7000, node7:7000 or [::1]:7000"};
  };
  if (text.find("://") != std::string_view::npos)
    throw refuse("has a scheme, and the node's type picks the transport");
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.back() == ']') throw refuse("has no port");

  const std::string_view typed_host = trim(text.substr(0, colon));
  const std::string_view host = without_brackets(typed_host);
  if (host.empty()) throw refuse("has no host");
  if (host.find_first_of("[]/ \t") != std::string_view::npos || printable(host) != host) {
    throw refuse("has a stray character in its host");
  }
  if (host == typed_host && host.find(':') != std::string_view::npos) {
    throw refuse("has more than one colon, and an IPv6 address needs brackets");
  }

  const std::string_view digits = trim(text.substr(colon + 1));
  const auto port = parse_number<std::uint16_t>(digits);
  if (!port) throw refuse("needs a port from 0 to 65535");
  return {std::string{host}, *port};
}

/// Reads "host:port[,host:port]".
inline std::vector<Endpoint> parse_endpoints(std::string_view list) {
  std::vector<Endpoint> endpoints;
  for (const std::string_view part : split_list(list)) {
    if (part.empty())
      throw Error{Errc::bad_address, "an address is missing in " + in_quotes(list) + "; write host:port"};
    endpoints.push_back(parse_endpoint(part));
  }
  if (endpoints.size() > max_addresses) {
    throw Error{Errc::bad_address, "a list holds at most " + std::to_string(max_addresses) + " addresses"};
  }
  return endpoints;
}

/// Returns every address of the host, in the resolver's order. It blocks while a name is looked up.
inline std::vector<SocketAddress> resolve(const Endpoint& endpoint) {
  const std::string& host = endpoint.host;
  // The resolver would take "10.1" for 10.0.0.1, and "010.0.0.1" for 8.0.0.1.
  in6_addr parsed{};
  const bool dotted = host.find(':') == std::string::npos;
  if (endpoint.numeric() &&
      ::inet_pton(dotted ? AF_INET : AF_INET6, host.substr(0, host.find('%')).c_str(), &parsed) != 1) {
    throw Error{Errc::bad_address,
                in_quotes(host) + " is not a valid " + (dotted ? "IPv4" : "IPv6") + " address"};
  }

  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int code = ::getaddrinfo(host.c_str(), nullptr, &hints, &found); code != 0) {
    const int number = errno;
    const std::string doing = "cannot find the host " + in_quotes(host);
    throw Error{Errc::unknown_host, code == EAI_SYSTEM ? system_failure(doing, number).what()
                                                       : doing + ": " + ::gai_strerror(code)};
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner{found, &::freeaddrinfo};
  std::vector<SocketAddress> addresses;
  for (const addrinfo* at = found; at != nullptr; at = at->ai_next) {
    const SocketAddress address = SocketAddress{at->ai_addr}.with_port(endpoint.port);
    const auto same = [&](const SocketAddress& other) { return other.text() == address.text(); };
    if (std::none_of(addresses.begin(), addresses.end(), same)) addresses.push_back(address);
  }
  return addresses;
}

}  // namespace headrace::detail
