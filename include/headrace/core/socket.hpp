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

/// Tells whether the connection was cut, which says nothing against the other host. The last two follow an
/// abort on this host, as by `ss -K`.
inline bool is_reset(int number) noexcept {
  return number == ECONNRESET || number == ECONNABORTED || number == ENOTCONN;
}

/// Tells whether this host ended the connection because the other did not answer.
inline bool gave_up_on_host(int number) noexcept {
  return number == ETIMEDOUT || number == EHOSTUNREACH || number == EHOSTDOWN || number == ENETUNREACH ||
         number == ENETDOWN;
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

/// Makes the `Error` for a `connect` that failed, with the likely cause where the system's words hide it.
inline Error connect_failure(const SocketAddress& remote, int number) {
  std::string text = system_failure("cannot connect to " + remote.text(), number).what();
  if (number == ECONNREFUSED) text += "; nothing listens there";
  if (number == EADDRNOTAVAIL || number == EAGAIN)
    text += "; this host has no free port or no address to leave from";
  if (number == EPERM || number == EACCES) text += "; a firewall or a route of this host forbids it";
  return {system_code(number), text};
}

/// After this, closing resets the connection, and leaves nothing of it in the kernel.
inline void reset_on_close(const Fd& socket) noexcept {
  set_option(socket, SOL_SOCKET, SO_LINGER, linger{1, 0});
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
  // An attempt that a signal interrupts goes on.
  if (::connect(socket.get(), remote.get(), remote.size()) != 0 && errno != EINPROGRESS && errno != EINTR)
    throw connect_failure(remote, errno);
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

/// Gives the time after which an outage is known to have lasted `timeout`. The path is tried only about once
/// a second, so the last answer may precede the outage by that much, and the next may follow it by as much.
inline Duration outage_limit(Duration timeout) noexcept {
  const Duration bounded = std::min<Duration>(timeout, std::chrono::hours{24});
  return bounded + 2 * std::chrono::floor<std::chrono::seconds>(std::chrono::seconds{1} + bounded / 100);
}

/// Makes the kernel fail an idle socket once an outage has lasted `timeout`. The other kernel answers the
/// probes, so a peer that is only stopped or busy stays alive.
inline void keep_alive(const Fd& socket, Duration timeout) noexcept {
  const auto seconds =
      static_cast<int>(std::chrono::ceil<std::chrono::seconds>(outage_limit(timeout)).count());
  // The kernel counts to 127 at most.
  const int interval = 1 + seconds / 110;
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, (seconds - 1) / interval);
}

/// Keeps retransmissions close together, so that the end of an outage is seen soon. Kernels before 6.15 lack
/// the option, TCP_RTO_MAX_MS.
inline void limit_back_off(const Fd& socket, Duration timeout) noexcept {
  constexpr int rto_max_option = 44;
  // The kernel gives up after 15 attempts, which must take longer than the timeout.
  const auto limit = std::chrono::duration_cast<std::chrono::milliseconds>(timeout / 10).count();
  if (limit <= 30'000)
    set_option(socket, IPPROTO_TCP, rto_max_option, std::max(static_cast<int>(limit), 1000));
}

/// Does as `keep_alive`, also while data is unacknowledged. Use it only on a socket that the peer need not
/// read to keep open, since a full window counts as silence.
inline void set_dead_peer_timeout(const Fd& socket, Duration timeout) noexcept {
  keep_alive(socket, timeout);
  limit_back_off(socket, timeout);
  // The kernel looks at this only when a probe is due.
  const auto limit = std::chrono::duration_cast<std::chrono::milliseconds>(outage_limit(timeout)).count();
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit) - 100);
}

inline int pending_error(const Fd& socket) noexcept {
  int number = 0;
  socklen_t size = sizeof number;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &number, &size) == 0 ? number : errno;
}

/// Gives the outcome of `dial_tcp`, once its socket has turned writable.
inline int connect_error(const Fd& socket) noexcept {
  if (const int number = pending_error(socket); number != 0) return number;
  const SocketAddress remote = remote_address(socket);
  if (!remote) return ECONNRESET;
  // If nothing listens on a port of this host, the kernel may give the dialler that very port, and join the
  // socket to itself. It must go at once, or the listener that comes later could not have the port.
  if (remote != local_address(socket)) return 0;
  reset_on_close(socket);
  return ECONNREFUSED;
}

}  // namespace headrace::detail
