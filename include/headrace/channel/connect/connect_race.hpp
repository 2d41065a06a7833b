#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <utility>

#include "headrace/channel/connect/target.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/core/socket.hpp"

namespace headrace::detail {

/// Connects to whichever of a name's addresses answers first, as in RFC 8305. An attempt starts when the one
/// before it fails or has had a short time alone, and earlier attempts stay open.
class ConnectRace {
 public:
  /// `on_connected` gets the socket and the index of its route. Either callback may start the race again.
  ConnectRace(Poller& poller, Callback<Fd, std::size_t> on_connected, Callback<Failure> on_failed) noexcept
      : poller_{poller}, on_connected_{on_connected}, on_failed_{on_failed} {}

  /// The routes must stay as they are until the race is over or stopped.
  void start(std::span<const Target::Route> routes) {
    stop();
    routes_ = routes;
    next_route_ = 0;
    failure_ = {};
    start_attempt();
  }

  void stop() noexcept {
    attempts_.clear();
    next_attempt_.stop();
  }

  /// Names the addresses that have yet to answer, and the failures of the others.
  [[nodiscard]] std::string describe() const {
    std::string text;
    for (const Attempt& attempt : attempts_) append_item(text, routes_[attempt.route].remote.text());
    return failure_ ? text + " (" + failure_.reason + ")" : text;
  }

 private:
  static constexpr Duration attempt_delay = std::chrono::milliseconds{250};

  struct Attempt {
    Attempt(ConnectRace& owner, std::size_t index, Fd dialled)
        : race{owner}, route{index}, socket{std::move(dialled)} {
      watch.set(socket.get(), EPOLLOUT);
    }

    void on_events(std::uint32_t /*events*/) { race.on_outcome(*this); }

    ConnectRace& race;
    std::size_t route;
    Fd socket;
    Watch watch{race.poller_, Callback<std::uint32_t>::to<&Attempt::on_events>(this)};
  };

  void start_attempt() {
    next_attempt_.stop();
    while (next_route_ < routes_.size()) {
      const std::size_t index = next_route_;
      ++next_route_;
      try {
        attempts_.emplace_back(*this, index, dial_tcp(routes_[index].remote, routes_[index].local));
        if (next_route_ < routes_.size()) next_attempt_.set_in(attempt_delay);
        return;
      } catch (const Error& error) {
        add_failure(error);
      }
    }
    if (attempts_.empty()) on_failed_(failure_);
  }

  void on_outcome(Attempt& attempt) {
    const int number = connect_error(attempt.socket);
    const std::size_t route = attempt.route;
    if (number == 0) {
      attempt.watch.stop();
      Fd socket = std::move(attempt.socket);
      stop();
      return on_connected_(std::move(socket), route);
    }
    add_failure(connect_failure(routes_[route].remote, number));
    attempts_.remove_if([&](const Attempt& other) { return other.route == route; });
    start_attempt();
  }

  /// A refusal shows that the host is there, so it says more than an address that cannot be reached.
  void add_failure(const Error& error) {
    if (failure_.code != std::errc::connection_refused) failure_.code = error.code();
    if (failure_.reason.size() < 512) append_item(failure_.reason, error.what(), "; ");
  }

  Poller& poller_;
  Callback<Fd, std::size_t> on_connected_;
  Callback<Failure> on_failed_;
  std::span<const Target::Route> routes_;
  std::size_t next_route_ = 0;
  Failure failure_;
  std::list<Attempt> attempts_;
  Timer next_attempt_{poller_.timers(), Callback<>::to<&ConnectRace::start_attempt>(this)};
};

}  // namespace headrace::detail
