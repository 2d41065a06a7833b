#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <string>

#include "headrace/core/address.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/time.hpp"

namespace headrace::detail {

inline bool would_block(int number) noexcept { return number == EAGAIN || number == EINTR; }

/// Tells whether this host ended the connection because the other did not answer.
inline bool gave_up_on_host(int number) noexcept {
  return number == ETIMEDOUT || number == ECONNABORTED || number == EHOSTUNREACH || number == EHOSTDOWN ||
         number == ENETUNREACH || number == ENETDOWN;
}

template <class T>
bool set_option(const Fd& socket, int level, int name, const T& value) noexcept {
  return ::setsockopt(socket.get(), level, name, &value, sizeof value) == 0;
}

inline Fd open_socket(int family, int type) {
  Fd socket = Fd::open([&] { return ::socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!socket) throw system_failure("cannot open a socket");
  return socket;
}

/// The result is empty, with `errno` set, when no connection is waiting.
inline Fd accept_socket(const Fd& listener) {
  return Fd::open([&] { return ::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

inline SocketAddress address_from(int (*query)(int, sockaddr*, socklen_t*), const Fd& socket) noexcept {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  query(socket.get(), reinterpret_cast<sockaddr*>(&storage), &size);
  return SocketAddress{reinterpret_cast<sockaddr*>(&storage)};
}

inline SocketAddress local_address(const Fd& socket) noexcept { return address_from(&::getsockname, socket); }
inline SocketAddress remote_address(const Fd& socket) noexcept {
  return address_from(&::getpeername, socket);
}

/// Starts to connect, from `local` unless that is empty. The socket turns writable with the outcome.
inline Fd dial_tcp(const SocketAddress& remote, const SocketAddress& local) {
  Fd socket = open_socket(remote.family(), SOCK_STREAM);
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  if (local) {
    set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    const SocketAddress from = local.with_port(0);
    if (::bind(socket.get(), from.get(), from.size()) != 0) {
      const int number = errno;
      throw system_failure("cannot leave from the local address " + local.host(), number);
    }
  }
  if (::connect(socket.get(), remote.get(), remote.size()) != 0 && errno != EINPROGRESS) {
    const int number = errno;
    throw system_failure("cannot connect to " + remote.text(), number);
  }
  return socket;
}

inline Fd listen_tcp(const SocketAddress& address) {
  Fd socket = open_socket(address.family(), SOCK_STREAM);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  // Accepted sockets inherit this option.
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  if (::bind(socket.get(), address.get(), address.size()) == 0 && ::listen(socket.get(), SOMAXCONN) == 0) {
    return socket;
  }
  const int number = errno;
  std::string text = "cannot listen on " + address.text() + ": " + system_code(number).message();
  if (number == EADDRINUSE) text += "; stop the program that has the port, or use port 0 for a free one";
  if (number == EADDRNOTAVAIL) text += "; name an address that this host has";
  if (number == EACCES) text += "; use a port above 1023";
  throw Error{system_code(number), text};
}

inline int whole_seconds(Duration length) noexcept {
  return static_cast<int>(
      std::chrono::duration_cast<std::chrono::seconds>(std::min<Duration>(length, std::chrono::hours{24}))
          .count());
}

/// Makes the kernel fail an idle socket once the other host has been silent for about `timeout`. The other
/// kernel answers the probes, so a peer that is only stopped or busy stays alive.
inline void keep_alive(const Fd& socket, Duration timeout) noexcept {
  const int seconds = whole_seconds(timeout);
  const int idle = std::clamp(seconds / 3, 1, 30000);
  const int interval = 1 + seconds / 100;
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, idle);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 1 + (seconds - idle) / interval);
}

/// Does the same, also while data is unacknowledged. Use it only on a socket that the peer need not read to
/// keep open, since a full window counts as silence.
inline void set_dead_peer_timeout(const Fd& socket, Duration timeout) noexcept {
  keep_alive(socket, timeout);
  // The kernel looks at this only when a probe is due, and its timers run late.
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, std::max(whole_seconds(timeout) - 1, 1) * 1000);
}

inline int pending_error(const Fd& socket) noexcept {
  int number = 0;
  socklen_t size = sizeof number;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &number, &size) == 0 ? number : errno;
}

}  // namespace headrace::detail
