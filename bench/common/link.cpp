#include "link.hpp"

#include <string>

namespace bench {

hr::ChannelStats Link::stats() {
  return visit([](auto& channel) { return channel.stats(); });
}

hr::Result Link::ready() {
  return visit([](auto& channel) { return channel.ready().wait(); });
}

hr::Result Link::send(hr::Tag tag, std::span<const std::byte> bytes) {
  return visit([&](auto& channel) { return channel.send(tag, bytes).wait(); });
}

hr::Result Link::recv(hr::Tag tag, std::span<std::byte> bytes) {
  return visit([&](auto& channel) { return channel.recv(tag, bytes).wait(); });
}

hr::Result Link::close() {
  return visit([](auto& channel) { return channel.close().wait(); });
}

void Link::fail(std::error_code error) {
  const hr::ChannelStats ended = stats();
  const std::string cause = ended.reason.empty() ? ended.peer + ": " + error.message() : ended.reason;
  if (error == hr::Errc::closed)
    throw LinkError("the other end stopped early, and prints why (" + cause + ")");
  throw LinkError(cause);
}

}  // namespace bench
