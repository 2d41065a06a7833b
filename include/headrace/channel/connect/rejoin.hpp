#pragma once

#include <utility>

#include "headrace/core/time.hpp"

namespace headrace::detail {

/// A load balancer gives each connection to any of its processes, so finding the peer again takes many tries.
inline constexpr int max_dials_through_balancer = 256;

/// Follows the search for the peer at one address after a reset, and decides when it is hopeless. It does no
/// I/O and reads no clock.
class Rejoin {
 public:
  /// Tells whether a connection that worked was reset, and has yet to be replaced.
  [[nodiscard]] bool was_reset() const noexcept { return reset_at_ != never; }
  [[nodiscard]] Instant reset_at() const noexcept { return reset_at_; }
  /// Tells whether dialling since the reset has found no listener that knows the channel.
  [[nodiscard]] bool turned_away() const noexcept { return rejections_ >= max_rejections(); }
  /// Tells whether connections to this address have reached other processes than the peer.
  [[nodiscard]] bool balanced() const noexcept { return balanced_; }

  void on_reset(Instant now) noexcept { reset_at_ = now; }

  /// The peer closed a connection in order.
  void on_closed() noexcept {
    reset_at_ = never;
    news_of_close_ = true;
  }

  /// A dial has reached the peer, though that connection may have ended since.
  void on_peer_found() noexcept { rejections_ = 0; }
  void on_replaced() noexcept { reset_at_ = never; }

  /// A listener hung up without a welcome. The next dial may reach another.
  void on_rejected() noexcept { count_rejections(1); }
  /// Nothing listens at the address, or a stranger does.
  void on_refused() noexcept { count_rejections(max_rejections()); }
  void on_other_process_reached() noexcept { balanced_ = true; }

  /// Gives true once for each sign that the peer's process has let go of this address.
  bool take_news_of_close() noexcept { return std::exchange(news_of_close_, false); }

 private:
  /// A load balancer may not have shown itself yet, so even an address that seems plain gets a few tries.
  [[nodiscard]] int max_rejections() const noexcept { return balanced_ ? max_dials_through_balancer : 8; }

  void count_rejections(int count) noexcept {
    if (!was_reset() || turned_away()) return;
    rejections_ += count;
    news_of_close_ |= turned_away();
  }

  Instant reset_at_ = never;
  /// This counts the dials since the reset that were turned away.
  int rejections_ = 0;
  bool balanced_ = false;
  bool news_of_close_ = false;
};

}  // namespace headrace::detail
