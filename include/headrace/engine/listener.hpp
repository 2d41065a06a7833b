#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "headrace/engine/channel.hpp"

namespace headrace {

namespace detail {

class EngineListenerImpl;

}  // namespace detail

/// Admits peers to an engine, whose threads run the handshakes. Any threads may make its calls, also at once.
/// Destroying it frees the port and drops the peers not yet accepted; accepted channels go on.
class EngineListener {
 public:
  EngineListener() = default;
  EngineListener(EngineListener&&) noexcept = default;

  EngineListener& operator=(EngineListener&& other) noexcept {
    if (this != &other) {
      destroy();
      impl_ = std::move(other.impl_);
    }
    return *this;
  }

  ~EngineListener() { destroy(); }

  /// Blocks until a peer is ready. Throws as `try_accept` does.
  [[nodiscard]] EngineChannel accept() { return std::move(*try_accept(forever)); }

  /// Gives nothing on timeout. Throws `Errc::invalid_handle` if the listener is empty, or its engine is gone
  /// or goes meanwhile.
  [[nodiscard]] std::optional<EngineChannel> try_accept(Timeout timeout = std::chrono::seconds{0});

  /// It is readable while `try_accept` would give a channel or throw. The listener keeps it. -1 if the
  /// listener is empty or inherited through fork.
  [[nodiscard]] int fd() const noexcept;

  /// The bound addresses with their real ports, as `connect` takes them. Empty for an empty listener.
  [[nodiscard]] std::string address() const;

  /// A snapshot. It waits for an answer from each of the engine's threads.
  [[nodiscard]] ListenerStats stats() const;

 private:
  friend detail::Internals;

  explicit EngineListener(std::shared_ptr<detail::EngineListenerImpl> impl) noexcept
      : impl_{std::move(impl)} {}

  void destroy() noexcept;

  std::shared_ptr<detail::EngineListenerImpl> impl_;
};

}  // namespace headrace
