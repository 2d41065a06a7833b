#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include "headrace/channel/channel.hpp"

namespace headrace {

/// Admits peers. Their handshakes run in every poll and wait of the node, and a stranger never shows up
/// here but in `stats`. It belongs to its node's thread. Destroying it frees the port and drops the peers
/// not yet accepted; accepted channels go on.
class Listener {
 public:
  Listener() = default;

  /// Blocks until a peer is ready. Throws `Errc::interrupted` after `wake`, and as `try_accept` does.
  [[nodiscard]] Channel accept() {
    if (std::optional<Channel> channel = try_accept(forever)) return std::move(*channel);
    throw Error{Errc::interrupted};
  }

  /// Gives nothing on timeout or after `wake`. Throws `Errc::invalid_handle` if the listener is empty or
  /// its node is gone.
  [[nodiscard]] std::optional<Channel> try_accept(Timeout timeout = std::chrono::seconds{0});

  /// The bound addresses with their real ports, as `connect` takes them. Empty for an empty listener.
  [[nodiscard]] std::string address() const;

  /// A snapshot. It does not poll.
  [[nodiscard]] ListenerStats stats() const;

 private:
  friend detail::Internals;

  explicit Listener(detail::ImplPtr<detail::ListenerImpl> impl) noexcept : impl_{std::move(impl)} {}

  detail::ImplPtr<detail::ListenerImpl> impl_;
};

}  // namespace headrace
