#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <cstdint>

#include "headrace/transport/tcp/record.hpp"

namespace headrace::detail::tcp {

/// One read or write of a socket. It never blocks, so the kernel holds no receive buffer between polls,
/// and cancelling has nothing to wait for.
struct Call {
  enum class Kind : std::uint8_t { receive, send, send_in_place };

  Kind kind = Kind::receive;
  int fd = -1;
  int flags = 0;
  Vectors vectors;
  msghdr message{};

  /// `send_in_place`: the registered buffer or -1, and what the kernel's release will carry.
  int fixed_buffer = -1;
  std::uint32_t rail = 0;
  std::uint16_t serial = 0;

  /// Bytes, or a negated error number.
  long result = 0;
  bool release_follows = false;

  void prepare(Kind what, int socket, int more_flags = 0) noexcept {
    kind = what;
    fd = socket;
    flags = MSG_DONTWAIT | more_flags | (what == Kind::receive ? 0 : MSG_NOSIGNAL);
    message.msg_iov = vectors.items.data();
    message.msg_iovlen = vectors.count;
    release_follows = false;
  }

  /// Makes the call without io_uring.
  void run_plain() noexcept {
    const iovec& only = vectors.items[0];
    if (kind == Kind::receive) {
      result = vectors.count == 1 ? ::recv(fd, only.iov_base, only.iov_len, flags)
                                  : ::recvmsg(fd, &message, flags);
    } else {
      result = vectors.count == 1 ? ::send(fd, only.iov_base, only.iov_len, flags)
                                  : ::sendmsg(fd, &message, flags);
    }
    if (result < 0) result = -errno;
  }
};

}  // namespace headrace::detail::tcp
