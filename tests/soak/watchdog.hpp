// Tells a hang: a route or an actor that makes no progress.
#pragma once

#include "soak/board.hpp"

namespace test::soak {

// Time here is the supervisor's, which stands still while the supervisor is not scheduled.
class Watchdog {
 public:
  explicit Watchdog(Millis patience) : patience_{patience} {}

  void look(Millis now) {
    now_ = now;
    std::string stuck;
    for (std::size_t actor = 0; actor < actors.size(); ++actor) {
      if (hangs(actors_[actor], board->actor[actor].progress))
        stuck += std::string{actors[actor].name} + "; ";
    }
    for (std::size_t route = 0; route < routes.size(); ++route) {
      if (hangs(routes_[route], board->route[route].progress) && !board->route[route].closed)
        stuck += route_name(route) + "; ";
    }
    if (stuck.empty()) return;
    throw Violation{"hang: " + stuck + "no progress for " + std::to_string(patience_ / 1s) + " s"};
  }

  [[nodiscard]] bool route_moved_after(std::size_t route, Millis time) const {
    return routes_[route].moved > time;
  }

  [[nodiscard]] bool actor_moved_after(std::size_t actor, Millis time) const {
    return actors_[actor].moved > time;
  }

 private:
  struct Pulse {
    std::uint64_t count = 0;
    Millis moved{};
  };

  bool hangs(Pulse& pulse, std::uint64_t count) const {
    if (count != pulse.count) pulse = {count, now_};
    return now_ - pulse.moved > patience_;
  }

  Millis patience_;
  Millis now_{};
  std::array<Pulse, actors.size()> actors_{};
  std::array<Pulse, routes.size()> routes_{};
};

}  // namespace test::soak
