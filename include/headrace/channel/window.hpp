#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "headrace/channel/data_argument.hpp"
#include "headrace/channel/progress/node_base.hpp"

namespace headrace {

class Window;

/// What the peer may do to a window.
enum class Access : std::uint8_t { read = 1, write = 2, read_write = 3 };

/// Says who carries out the peer's reads and writes of a window.
enum class Exposure : std::uint8_t {
  /// The owner's node does, while it polls. It checks each request, and gives the peer no key that can write.
  served,
  /// An RDMA NIC does, even while the owner computes. Where none can, the window is served, and `stats` says
  /// why.
  direct,
};

namespace detail {

/// Memory that is read-only here can only be read by a peer.
template <class Data>
constexpr Access allowed_access(Access wanted) noexcept {
  return std::convertible_to<Data, Destination> ? wanted : Access::read;
}

}  // namespace detail

/// Names a window to the peer, on the channel or the node that exposed it and no other. It holds no address.
/// A plain value, for any thread.
class WindowToken {
 public:
  using Bytes = std::array<std::byte, 16>;

  WindowToken() = default;

  /// The window's length.
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }

  /// For sending to the peer.
  [[nodiscard]] Bytes to_bytes() const noexcept { return std::bit_cast<Bytes>(*this); }

  /// Throws `Errc::bad_size` unless `bytes` has the length that `to_bytes` gives.
  [[nodiscard]] static WindowToken from_bytes(std::span<const std::byte> bytes) {
    if (bytes.size() == sizeof(Bytes)) return detail::load<WindowToken>(bytes.data());
    throw Error{Errc::bad_size, "a window token is 16 bytes long, not " + std::to_string(bytes.size())};
  }

  friend bool operator==(const WindowToken&, const WindowToken&) noexcept = default;

 private:
  friend detail::Internals;

  WindowToken(std::uint64_t key, std::uint64_t size) noexcept : impl_{key}, size_{size} {}

  /// This is the window's key.
  std::uint64_t impl_ = 0;
  std::uint64_t size_ = 0;
};

/// Memory that the peer may read or write. It keeps its buffer alive, and belongs to its
/// node's thread. Destroying or replacing it revokes it.
class [[nodiscard]] Window {
 public:
  Window() = default;
  Window(Window&&) noexcept = default;

  Window& operator=(Window&& other) noexcept {
    if (this != &other) {
      revoke();
      impl_ = std::move(other.impl_);
      token_ = other.token_;
    }
    return *this;
  }

  ~Window() { revoke(); }

  /// What the peer passes to `read` and `write`. It goes stale when the window is revoked.
  [[nodiscard]] WindowToken token() const noexcept { return token_; }

  /// After this, nothing touches the memory. Transfers in progress get `Options::cancel_grace` to
  /// finish, and then their channels abort. A direct window may wait that long for a peer that does not poll.
  void revoke() noexcept;

 private:
  friend detail::Internals;

  Window(detail::ImplPtr<detail::WindowImpl> impl, WindowToken token) noexcept
      : impl_{std::move(impl)}, token_{token} {}

  detail::ImplPtr<detail::WindowImpl> impl_;
  WindowToken token_;
};

}  // namespace headrace
