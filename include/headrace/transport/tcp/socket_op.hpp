#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>

#include "headrace/core/assert.hpp"

namespace headrace::detail::tcp {

/// Lists the memory that one system call reads or writes.
struct IoVectors {
  std::array<iovec, 64> items;
  std::size_t count = 0;
  std::size_t bytes = 0;

  [[nodiscard]] std::size_t room() const noexcept { return items.size() - count; }

  void clear() noexcept {
    count = 0;
    bytes = 0;
  }

  void add(const std::byte* data, std::size_t size) noexcept {
    if (size == 0) return;
    HEADRACE_ASSERT(room() != 0, "the caller leaves room for each vector that it adds");
    items[count] = {const_cast<std::byte*>(data), size};
    ++count;
    bytes += size;
  }
};

/// Describes one read or write of a socket. It never blocks, so the kernel holds no receive buffer between
/// polls, and cancelling has nothing to wait for.
struct SocketOp {
  enum class Kind : std::uint8_t { recv, send, send_zero_copy };

  Kind kind = Kind::recv;
  int fd = -1;
  int flags = 0;
  IoVectors vectors;
  msghdr message{};

  /// A zero-copy send reads from this registered buffer, unless it is -1.
  int fixed_buffer = -1;
  /// These two come back in the notification of a zero-copy send.
  std::uint32_t rail_id = 0;
  std::uint16_t sequence = 0;

  /// The result is a count of bytes, or a negated error number.
  long result = 0;
  bool notification_follows = false;

  [[nodiscard]] std::size_t bytes_moved() const noexcept {
    return result > 0 ? static_cast<std::size_t>(result) : 0;
  }

  void prepare(Kind op_kind, int socket, int extra_flags = 0) noexcept {
    kind = op_kind;
    fd = socket;
    flags = MSG_DONTWAIT | extra_flags | (op_kind == Kind::recv ? 0 : MSG_NOSIGNAL);
    message.msg_iov = vectors.items.data();
    message.msg_iovlen = vectors.count;
    notification_follows = false;
  }

  /// Runs the operation without io_uring.
  void run_syscall() noexcept {
    const iovec& first = vectors.items[0];
    if (kind == Kind::recv && vectors.count == 1) {
      result = ::recv(fd, first.iov_base, first.iov_len, flags);
    } else if (kind == Kind::recv) {
      result = ::recvmsg(fd, &message, flags);
    } else if (vectors.count == 1) {
      result = ::send(fd, first.iov_base, first.iov_len, flags);
    } else {
      result = ::sendmsg(fd, &message, flags);
    }
    if (result < 0) result = -errno;
  }
};

}  // namespace headrace::detail::tcp
