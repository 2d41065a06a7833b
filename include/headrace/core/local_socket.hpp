#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "headrace/core/random.hpp"
#include "headrace/core/socket.hpp"

// These Unix sockets carry messages of one size, each with at most one descriptor. Their names are abstract,
// so nothing stays in any file system.
namespace headrace::detail {

inline std::string local_name(const Secret& name) {
  return "headrace-" + std::to_string(name[0]) + "-" + std::to_string(name[1]);
}

inline Fd open_local_socket(const Secret& name, int (*bind_or_connect)(int, const sockaddr*, socklen_t),
                            const char* doing) {
  const std::string text = local_name(name);
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  text.copy(&address.sun_path[1], text.size());
  Fd socket = open_socket(AF_UNIX, SOCK_SEQPACKET);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  if (bind_or_connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0) return socket;
  const int error = errno;
  if (error == ECONNREFUSED)
    throw Error{system_code(error), "the peer is on another host or in another network namespace"};
  throw system_failure(doing, error);
}

inline Fd listen_locally(const Secret& name) {
  Fd socket = open_local_socket(name, &::bind, "cannot bind a Unix socket");
  if (::listen(socket.get(), 4) != 0) throw system_failure("cannot listen on a Unix socket");
  return socket;
}

inline Fd dial_locally(const Secret& name) {
  return open_local_socket(name, &::connect, "cannot reach the peer's Unix socket");
}

/// This `msghdr` has room for exactly one descriptor, so that the kernel discards any more.
struct FdMessage {
  FdMessage(void* body, std::size_t size) noexcept : data{body, size} {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

/// Returns false if the socket is full or closed.
template <class Message>
[[gnu::noinline]] bool send_with_fd(const Fd& socket, Message message, int file = -1) noexcept {
  FdMessage wrapped{&message, sizeof message};
  if (file >= 0) {
    cmsghdr* const rights = CMSG_FIRSTHDR(&wrapped.header);
    rights->cmsg_len = CMSG_LEN(sizeof file);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  } else {
    wrapped.header.msg_controllen = 0;
  }
  return ::sendmsg(socket.get(), &wrapped.header, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

enum class RecvStatus : std::uint8_t { received, empty, closed };

template <class Message>
struct RecvResult {
  RecvStatus status = RecvStatus::empty;
  Message message{};
  /// This is empty if no descriptor was sent, or if this process has none to spare.
  Fd file;
};

template <class Message>
RecvResult<Message> recv_with_fd(const Fd& socket) {
  RecvResult<Message> result;
  result.file = Fd::receive([&] {
    FdMessage wrapped{&result.message, sizeof(Message)};
    ssize_t size = ::recvmsg(socket.get(), &wrapped.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    // If the peer closed with messages unread, that is reported once, ahead of the messages that it sent.
    if (size < 0 && errno == ECONNRESET)
      size = ::recvmsg(socket.get(), &wrapped.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0 && would_block(errno)) return -1;
    result.status = size == sizeof(Message) ? RecvStatus::received : RecvStatus::closed;
    int file = -1;
    const cmsghdr* const rights = size >= 0 ? CMSG_FIRSTHDR(&wrapped.header) : nullptr;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof file)) {
      std::memcpy(&file, CMSG_DATA(rights), sizeof file);
    }
    return file;
  });
  return result;
}

}  // namespace headrace::detail
