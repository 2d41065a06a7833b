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

// Unix sockets that carry letters of one size, each with at most one descriptor. Their names are abstract, so
// nothing stays in any file system.
namespace headrace::detail {

inline std::string local_name(const Secret& name) {
  return "headrace-" + std::to_string(name[0]) + "-" + std::to_string(name[1]);
}

inline Fd local_socket(const Secret& name, int (*attach)(int, const sockaddr*, socklen_t),
                       const char* doing) {
  const std::string text = local_name(name);
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  text.copy(&address.sun_path[1], text.size());
  Fd socket = open_socket(AF_UNIX, SOCK_SEQPACKET);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  if (attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0) return socket;
  const int number = errno;
  if (number == ECONNREFUSED)
    throw Error{system_code(number), "the peer is on another host or in another network namespace"};
  throw system_failure(doing, number);
}

inline Fd listen_locally(const Secret& name) {
  Fd socket = local_socket(name, &::bind, "cannot bind a Unix socket");
  if (::listen(socket.get(), 4) != 0) throw system_failure("cannot listen on a Unix socket");
  return socket;
}

inline Fd dial_locally(const Secret& name) {
  return local_socket(name, &::connect, "cannot reach the peer's Unix socket");
}

/// A letter with room for exactly one descriptor, so that the kernel discards any more.
struct Envelope {
  Envelope(void* letter, std::size_t size) noexcept : data{letter, size} {
    message.msg_iov = &data;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
};

template <class Letter>
[[gnu::noinline]] bool send_letter(const Fd& socket, Letter letter, int file = -1) noexcept {
  Envelope envelope{&letter, sizeof letter};
  if (file >= 0) {
    cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.message);
    rights->cmsg_len = CMSG_LEN(sizeof file);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  } else {
    envelope.message.msg_controllen = 0;
  }
  return ::sendmsg(socket.get(), &envelope.message, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

enum class Post : std::uint8_t { letter, nothing, ended };

template <class Letter>
struct Delivery {
  Post status = Post::nothing;
  Letter letter{};
  /// Empty if none was sent, or if this process has no descriptor to spare.
  Fd file;
};

template <class Letter>
Delivery<Letter> receive_letter(const Fd& socket) {
  Delivery<Letter> delivery;
  delivery.file = Fd::open([&] {
    Envelope envelope{&delivery.letter, sizeof(Letter)};
    ssize_t size = ::recvmsg(socket.get(), &envelope.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    // A peer that left with letters unread is reported once, ahead of the letters that it sent.
    if (size < 0 && errno == ECONNRESET)
      size = ::recvmsg(socket.get(), &envelope.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (size < 0 && would_block(errno)) return -1;
    delivery.status = size == sizeof(Letter) ? Post::letter : Post::ended;
    int file = -1;
    const cmsghdr* const rights = size >= 0 ? CMSG_FIRSTHDR(&envelope.message) : nullptr;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof file)) {
      std::memcpy(&file, CMSG_DATA(rights), sizeof file);
    }
    return file;
  });
  return delivery;
}

}  // namespace headrace::detail
