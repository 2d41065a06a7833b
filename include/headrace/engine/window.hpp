#pragma once

#include <memory>
#include <utility>

#include "headrace/channel/window.hpp"

namespace headrace {

namespace detail {

class EngineWindowImpl;

}  // namespace detail

/// Memory that peers may read or write through an engine. It keeps its buffers alive. Any threads may make
/// its calls, also at once. Destroying or replacing it revokes it.
class [[nodiscard]] EngineWindow {
 public:
  EngineWindow() = default;
  EngineWindow(EngineWindow&&) noexcept = default;

  EngineWindow& operator=(EngineWindow&& other) noexcept {
    if (this != &other) {
      revoke();
      impl_ = std::move(other.impl_);
      token_ = other.token_;
    }
    return *this;
  }

  ~EngineWindow() { revoke(); }

  /// What a peer passes to `read` and `write`. It goes stale when the window is revoked.
  [[nodiscard]] WindowToken token() const noexcept { return token_; }

  /// After this, no thread touches the memory. Transfers in progress get `Options::cancel_grace` to finish,
  /// and then their channels abort.
  void revoke() noexcept;

 private:
  friend detail::Internals;

  EngineWindow(std::shared_ptr<detail::EngineWindowImpl> impl, WindowToken token) noexcept
      : impl_{std::move(impl)}, token_{token} {}

  std::shared_ptr<detail::EngineWindowImpl> impl_;
  WindowToken token_;
};

}  // namespace headrace
