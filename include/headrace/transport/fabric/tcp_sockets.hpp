#pragma once

#include <dirent.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include "headrace/core/address.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail::fabric {

/// Finds the sockets of an endpoint of "tcp;ofi_rxm" that is about to close. Before libfabric 1.18, that
/// provider has two faults there, and no call that gives its sockets.
///
/// - It frees a read twice, and crashes, if it is closed in the middle of the reply. It copes with a
/// connection
///   that ends there. So the caller shuts the sockets down, and polls until the reads have failed.
/// - It leaks a connection that it has accepted and not yet set up. The destructor closes those.
class TcpSockets {
 public:
  /// These are the addresses on which the two endpoints listen. Either may have dialled.
  TcpSockets(const SocketAddress& own, const SocketAddress& peers) noexcept {
    const std::unique_ptr<DIR, int (*)(DIR*)> folder{::opendir("/proc/self/fd"), &::closedir};
    if (!folder) {
      const std::size_t limit = descriptor_limit();
      for (std::size_t fd = 0; fd < limit; ++fd) consider(static_cast<int>(fd), own, peers);
      return;
    }
    while (const dirent* const entry = ::readdir(folder.get())) {
      if (const auto fd = parse_number<int>(entry->d_name)) consider(*fd, own, peers);
    }
  }
  TcpSockets(const TcpSockets&) = delete;
  TcpSockets& operator=(const TcpSockets&) = delete;

  /// The endpoint must have closed. The number of a socket that it did close may be another file's by now.
  ~TcpSockets() {
    for (const Socket& socket : std::span{sockets_}.first(count_)) {
      if (socket.accepted && inode_of(socket.fd) == socket.inode) ::close(socket.fd);
    }
  }

  void shut_down() const noexcept {
    for (const Socket& socket : std::span{sockets_}.first(count_)) ::shutdown(socket.fd, SHUT_RDWR);
  }

 private:
  struct Socket {
    int fd = -1;
    ino_t inode = 0;
    bool accepted = false;
  };

  static ino_t inode_of(int fd) noexcept {
    struct stat status{};
    return ::fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
  }

  static SocketAddress address_of(int fd, decltype(&::getsockname) get) noexcept {
    sockaddr_storage storage{};
    socklen_t size = sizeof storage;
    auto* const name = reinterpret_cast<sockaddr*>(&storage);
    return get(fd, name, &size) == 0 ? SocketAddress{name} : SocketAddress{};
  }

  static int option_of(int fd, int name) noexcept {
    int value = 0;
    socklen_t size = sizeof value;
    return ::getsockopt(fd, SOL_SOCKET, name, &value, &size) == 0 ? value : -1;
  }

  void consider(int fd, const SocketAddress& own, const SocketAddress& peers) noexcept {
    if (count_ == sockets_.size() || option_of(fd, SO_TYPE) != SOCK_STREAM ||
        option_of(fd, SO_ACCEPTCONN) != 0)
      return;
    const bool accepted = address_of(fd, &::getsockname) == own;
    if (!accepted && !(peers && address_of(fd, &::getpeername) == peers)) return;
    sockets_[count_] = {fd, inode_of(fd), accepted};
    ++count_;
  }

  std::array<Socket, 64> sockets_;
  std::size_t count_ = 0;
};

}  // namespace headrace::detail::fabric
