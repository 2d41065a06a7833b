// Plain TCP sockets, to play strangers, mute servers and relays.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "support/descriptor.hpp"

namespace test {

// Parts of "host:port[,host:port]".
std::string first_address(std::string_view addresses);
std::string host_of(std::string_view addresses);
std::string port_of(std::string_view addresses);

// Once set up, no call blocks.
class Socket {
 public:
  // Holds a free port on `host`, which refuses connections.
  static Socket bound(const std::string& host);
  static Socket listening(const std::string& host);
  static Socket connected(std::string_view address);

  [[nodiscard]] std::string address() const;
  [[nodiscard]] int fd() const { return descriptor_.get(); }
  [[nodiscard]] std::optional<Socket> try_accept() const;

  // Gives how many of the bytes the kernel took.
  std::size_t write(std::string_view bytes) const;

  // Up to `limit` bytes that have arrived; nothing once the connection has ended.
  [[nodiscard]] std::optional<std::string> read(std::size_t limit = 65536) const;

  // Makes closing send a reset.
  void reset_on_close() const;

 private:
  explicit Socket(Descriptor descriptor) : descriptor_{std::move(descriptor)} {}

  Descriptor descriptor_;
};

// Sets the send buffer of each of this process's sockets that is connected to `address`. Gives how many.
std::size_t set_send_buffers(std::string_view address, int bytes);

enum class Connections : std::uint8_t { set_up, rails, all };

// Counts this process's connections to `address`.
std::size_t count_connections(std::string_view address, Connections which);

// Aborts them, so that both ends see a reset. Gives how many.
std::size_t reset_connections(std::string_view address, Connections which);

}  // namespace test
