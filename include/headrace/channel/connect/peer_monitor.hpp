#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/channel/connect/control_socket.hpp"
#include "headrace/channel/rails/rail_set.hpp"

namespace headrace::detail {

/// Tells from the set-up sockets whether the peer has gone. A socket that it closed, or that timed out, says
/// so. A reset may be the network's doing, so the dialler gets the time of an outage to replace the socket.
class PeerMonitor {
 public:
  PeerMonitor(NodeImpl& node, ChannelTasks& tasks, const RailSet& rails,
              const ControlSockets& sockets) noexcept
      : node_{node}, tasks_{tasks}, rails_{rails}, sockets_{sockets} {}

  /// Gives the reason if the handshake has no socket left.
  [[nodiscard]] Failure review_handshake() const {
    const bool any_left =
        any_socket(sockets_, [](const ControlSocket& socket) { return socket.state() != State::ended; });
    return any_left ? Failure{} : most_telling_failure(false);
  }

  /// Gives the reason if a started channel's peer has gone. `may_rejoin` says that both ends can replace a
  /// socket that was the last.
  Failure review(bool may_rejoin) {
    timer_.stop();
    check_others_after_close();
    if (any_socket(sockets_, [](const ControlSocket& socket) { return socket.state() == State::open; }))
      return {};
    // The socket that the peer closed has been dialled again since, and no longer tells of it.
    if (any_socket(sockets_, [](const ControlSocket& socket) { return socket.failed_check(); }))
      return {Errc::peer_lost, "it closed the connection"};
    const Instant reset_at = latest_reset();
    if (!may_rejoin || reset_at == never || closed_at_ + exit_time >= reset_at)
      return most_telling_failure(true);
    return await_rejoin(reset_at);
  }

  /// A `bye` tells the peer that its messages arrived, and makes up for last frames that are lost with a
  /// rail. So a close waits a little for a socket to come back, and longer if frames are unacknowledged.
  bool holds_up_close() {
    if (any_socket(sockets_, [](const ControlSocket& socket) { return socket.ready(); })) return false;
    if (rails_.striped() && rails_.has_unacknowledged()) return true;
    if (close_by_ == never) {
      close_by_ = node_.timers().now() + close_delay;
      close_timer_.set(close_by_);
    }
    return node_.timers().now() < close_by_;
  }

 private:
  using State = ControlSocket::State;

  /// A process that exits ends all its sockets within this time.
  static constexpr Duration exit_time = std::chrono::seconds{2};
  static constexpr Duration close_delay = std::chrono::seconds{1};

  /// Extra connections do not count, since a channel cannot run on them alone.
  template <class Test>
  [[nodiscard]] bool any_lane(Test test) const {
    return std::ranges::any_of(rails_.lanes(),
                               [&](const auto& lane) { return !lane->extra() && test(*lane); });
  }

  void on_timer() noexcept { tasks_.request_control("no set-up socket came back in time"); }

  void on_close_timer() noexcept { tasks_.request_transmit("a close has waited long enough"); }

  /// It is never unless some socket was reset and has not been replaced.
  [[nodiscard]] Instant latest_reset() const noexcept {
    Instant latest = never;
    for (const auto& socket : sockets_) {
      if (socket && socket->rejoin.was_reset() && (latest == never || socket->rejoin.reset_at() > latest))
        latest = socket->rejoin.reset_at();
    }
    return latest;
  }

  Failure await_rejoin(Instant reset_at) {
    // Such a rail does the socket's job, so the dialler may be too busy to poll, or the listener gone.
    if (any_lane([](const Lane& lane) { return lane.healthy() && lane.capabilities.detects_peer_loss; })) {
      rail_lost_at_ = never;
      return {};
    }
    const Instant now = node_.timers().now();
    if (rail_lost_at_ == never) {
      // A rail that timed out has waited for the outage's end already.
      const bool timed_out =
          any_lane([](const Lane& lane) { return lane.failure().code == Errc::host_lost; });
      rail_lost_at_ = timed_out ? Instant{} : now;
    }
    if (!any_socket(sockets_, [](const ControlSocket& socket) {
          return socket.rejoin.was_reset() && !socket.rejoin.turned_away();
        }))
      return {Errc::peer_lost, "it closed the connection"};
    const Duration timeout = node_.options.host_timeout;
    const Instant deadline = after(std::max(reset_at, rail_lost_at_), outage_limit(timeout));
    if (now >= deadline) {
      return {Errc::peer_lost,
              "the connection was reset, and could not be made again within " + format_duration(timeout)};
    }
    timer_.set(deadline);
    return {};
  }

  /// A peer that closes one socket has probably exited, so the others are checked at once.
  void check_others_after_close() {
    for (const auto& socket : sockets_) {
      if (!socket || !socket->rejoin.take_news_of_close()) continue;
      if (!socket->rejoin.was_reset()) closed_at_ = node_.timers().now();
      for (const auto& other : sockets_) {
        if (other) other->check_alive();
      }
    }
  }

  /// Ranks what a socket's failure tells: the peer's own closing says more than a silence or a refusal.
  static int rank_of(const ControlSocket& socket, bool started) noexcept {
    if (!socket.failure()) return 0;
    if (socket.failure().code == Errc::wrong_key && !started) return 4;
    if (socket.failure().code == Errc::peer_lost) return 3;
    if (socket.has_terms()) return 2;
    return started ? 0 : 1;
  }

  [[nodiscard]] Failure most_telling_failure(bool started) const {
    Failure chosen{Errc::host_lost, "none of its addresses answers"};
    int highest = 0;
    for (const auto& socket : sockets_) {
      if (!socket || rank_of(*socket, started) <= highest) continue;
      highest = rank_of(*socket, started);
      chosen = socket->failure();
    }
    return chosen;
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  const RailSet& rails_;
  const ControlSockets& sockets_;
  /// The peer last closed a socket in order at this time.
  Instant closed_at_;
  /// It is never while a rail stands in for the sockets.
  Instant rail_lost_at_;
  Timer timer_{node_.timers(), Callback<>::to<&PeerMonitor::on_timer>(this)};
  Instant close_by_ = never;
  Timer close_timer_{node_.timers(), Callback<>::to<&PeerMonitor::on_close_timer>(this)};
};

}  // namespace headrace::detail
