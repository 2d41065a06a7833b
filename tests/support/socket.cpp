#include "support/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <vector>

#include "support/expect.hpp"
#include "support/process.hpp"

namespace test {
namespace {

// Makes a socket, and binds or connects it with `call`.
Descriptor open_socket(std::string host, const std::string& port, decltype(::connect)* call) {
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  EXPECT(::getaddrinfo(host.c_str(), port.c_str(), &hints, &found) == 0);
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner{found, &::freeaddrinfo};
  Descriptor socket{checked(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")};
  const int on = 1;
  checked(::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
  checked(call(socket.get(), found->ai_addr, found->ai_addrlen), "bind or connect");
  return socket;
}

// The address that `call` gives for `fd`; empty if there is none.
std::string address_from(int fd, decltype(::getsockname)* call) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (call(fd, address, &size) != 0 || ::getnameinfo(address, size, host.data(), host.size(), port.data(),
                                                     port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  const std::string name{host.data()};
  return (storage.ss_family == AF_INET6 ? "[" + name + "]" : name) + ":" + port.data();
}

std::vector<int> connections_to(std::string_view address, Connections which) {
  std::vector<int> found;
  for (const int fd : open_descriptors()) {
    if (address_from(fd, &::getpeername) != address) continue;
    // Only a set-up socket has this option.
    int timeout = 0;
    socklen_t size = sizeof timeout;
    checked(::getsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout, &size), "getsockopt");
    if (which == Connections::all || (which == Connections::set_up) == (timeout != 0)) found.push_back(fd);
  }
  return found;
}

}  // namespace

std::string first_address(std::string_view addresses) {
  return std::string{addresses.substr(0, addresses.find(','))};
}

std::string host_of(std::string_view addresses) {
  const std::string address = first_address(addresses);
  return address.substr(0, address.rfind(':'));
}

std::string port_of(std::string_view addresses) {
  const std::string address = first_address(addresses);
  return address.substr(address.rfind(':') + 1);
}

Socket Socket::bound(const std::string& host) { return Socket{open_socket(host, "0", &::bind)}; }

Socket Socket::listening(const std::string& host) {
  Socket socket = bound(host);
  checked(::listen(socket.fd(), SOMAXCONN), "listen");
  return socket;
}

Socket Socket::connected(std::string_view address) {
  return Socket{open_socket(host_of(address), port_of(address), &::connect)};
}

std::string Socket::address() const { return address_from(fd(), &::getsockname); }

std::optional<Socket> Socket::try_accept() const {
  if (!readable(fd())) return std::nullopt;
  return Socket{Descriptor{checked(::accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC), "accept")}};
}

std::size_t Socket::write(std::string_view bytes) const {
  const ssize_t sent = ::send(fd(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  return sent < 0 ? 0 : static_cast<std::size_t>(sent);
}

std::optional<std::string> Socket::read(std::size_t limit) const {
  if (!readable(fd())) return "";
  std::string bytes(limit, '\0');
  const ssize_t size = ::recv(fd(), bytes.data(), limit, MSG_DONTWAIT);
  if (size <= 0) return std::nullopt;
  bytes.resize(static_cast<std::size_t>(size));
  return bytes;
}

void Socket::reset_on_close() const {
  const linger none{.l_onoff = 1, .l_linger = 0};
  checked(::setsockopt(fd(), SOL_SOCKET, SO_LINGER, &none, sizeof none), "setsockopt");
}

std::size_t set_send_buffers(std::string_view address, int bytes) {
  const std::vector<int> found = connections_to(address, Connections::all);
  for (const int fd : found)
    checked(::setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes), "setsockopt");
  return found.size();
}

std::size_t count_connections(std::string_view address, Connections which) {
  return connections_to(address, which).size();
}

std::size_t reset_connections(std::string_view address, Connections which) {
  const std::vector<int> found = connections_to(address, which);
  const sockaddr none{AF_UNSPEC, {}};
  for (const int fd : found) checked(::connect(fd, &none, sizeof none), "connect");
  return found.size();
}

}  // namespace test
