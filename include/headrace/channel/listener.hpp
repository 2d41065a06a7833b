#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include "headrace/channel/channel.hpp"
#include "headrace/channel/setup/gate.hpp"

namespace headrace {

/// Admits peers. Their handshakes run in every poll and wait of the node, and a stranger never shows up
/// here but in `stats`. Destroying it frees the port and drops the peers not yet accepted.
class Listener {
 public:
  Listener() = default;

  /// Blocks until a peer is ready. Throws `Errc::interrupted` after `wake`.
  [[nodiscard]] Channel accept() {
    if (std::optional<Channel> channel = try_accept(forever)) return std::move(*channel);
    throw Error{Errc::interrupted};
  }

  /// Gives nothing on timeout or after `wake`.
  [[nodiscard]] std::optional<Channel> try_accept(Timeout timeout = std::chrono::seconds{0}) {
    detail::Engine& engine = gate_.engine().require();
    detail::Gate& gate = *gate_.get();
    if (!gate.has_channel()) engine.wait([&](bool) { return gate.has_channel(); }, timeout);
    if (!gate.has_channel()) return std::nullopt;
    return detail::Inside::make<Channel>(detail::Owned<detail::Link>{engine, gate.take_channel()});
  }

  /// The bound addresses with their real ports, as `connect` takes them.
  [[nodiscard]] std::string address() const { return gate_.get() != nullptr ? gate_.get()->address() : ""; }

  [[nodiscard]] ListenerStats stats() const {
    return gate_.get() != nullptr ? gate_.get()->stats() : ListenerStats{};
  }

 private:
  friend detail::Inside;

  explicit Listener(detail::Owned<detail::Gate> gate) noexcept : gate_{std::move(gate)} {}

  detail::Owned<detail::Gate> gate_;
};

}  // namespace headrace
