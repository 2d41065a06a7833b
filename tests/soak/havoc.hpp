// The faults that come from outside the actors, and their undoing.
#pragma once

#include <functional>
#include <list>

#include "soak/crew.hpp"
#include "soak/network.hpp"
#include "soak/watchdog.hpp"

namespace test::soak {

class Havoc {
 public:
  Havoc(Crew& crew, const Network& network, const Watchdog& watchdog)
      : crew_{crew}, network_{network}, watchdog_{watchdog} {
    for (std::size_t actor = 0; actor < actors.size(); ++actor) {
      doom_routes_of(actor);
      revive(actor);
    }
  }

  // Undoes the faults whose time is up.
  void mend(Millis now) {
    now_ = now;
    for (std::size_t actor = 0; actor < actors.size(); ++actor) {
      if (board->actor[actor].crashing && !busy_[actor]) kill_and_revive(actor, Fault::batch_crashes);
    }
    for (auto chore = chores_.begin(); chore != chores_.end();)
      chore = now >= chore->due && chore->attempt() ? chores_.erase(chore) : std::next(chore);
  }

  [[nodiscard]] bool mended() const { return chores_.empty(); }

  // `left`: the time until the run's end, which a fault should not delay by much.
  void strike(Millis left) {
    if (now_ < next_) return;
    const std::size_t actor = random_.below(actors.size());
    const std::size_t route = random_.below(routes.size());
    const std::uint64_t kind = random_.below(10);
    const bool struck = kind < 3   ? kill(actor)
                        : kind < 4 ? freeze(actor)
                        : kind < 5 ? fork(actor)
                                   : cut(route, left);
    if (struck) next_ = now_ + up_to(800ms);
  }

 private:
  struct Chore {
    Millis due;
    std::function<bool()> attempt;  // false to be tried again
  };

  // Longer than host_timeout.
  static constexpr Millis long_hole = 15s;

  Millis up_to(Millis limit) { return std::chrono::duration_cast<Millis>(random_.up_to(limit)); }

  void after(Millis delay, std::function<bool()> attempt) {
    chores_.push_back({now_ + delay, std::move(attempt)});
  }

  static void lift_doom(std::size_t route) {
    board->route[route].excuse(board->route[route].generation);
    --board->route[route].doomed;
  }

  static void doom_routes_of(std::size_t actor) {
    for (std::size_t route = 0; route < routes.size(); ++route) {
      if (touches(route, actor)) ++board->route[route].doomed;
    }
  }

  // Ending a channel that hangs would hide the hang, so only one that has just moved is ended.
  [[nodiscard]] bool lively(std::size_t route) const {
    return watchdog_.route_moved_after(route, now_ - 500ms);
  }

  void revive(std::size_t actor) {
    busy_[actor] = true;
    crew_.start(actor);
    after(0ms, [this, actor] {
      if (!board->actor[actor].listening) return false;
      for (std::size_t route = 0; route < routes.size(); ++route) {
        if (touches(route, actor)) lift_doom(route);
      }
      busy_[actor] = false;
      return true;
    });
  }

  bool kill(std::size_t actor) {
    if (actors[actor].lasting || busy_[actor] || !watchdog_.actor_moved_after(actor, now_ - 500ms))
      return false;
    for (std::size_t route = 0; route < routes.size(); ++route) {
      if (touches(route, actor) && !lively(route)) return false;
    }
    kill_and_revive(actor, Fault::kill);
    return true;
  }

  void kill_and_revive(std::size_t actor, Fault fault) {
    busy_[actor] = true;
    doom_routes_of(actor);
    crew_.kill(actor);
    board->actor[actor].crashing = false;
    board->count(fault);
    after(up_to(1s), [this, actor] {
      revive(actor);
      return true;
    });
  }

  // The longer ones pass the feed's worker_timeout.
  bool freeze(std::size_t actor) {
    if (std::exchange(busy_[actor], true)) return false;
    crew_.signal(actor, SIGSTOP);
    board->count(Fault::freeze);
    after(up_to(random_.one_in(3) ? 4s : 1s), [this, actor] {
      crew_.signal(actor, SIGCONT);
      busy_[actor] = false;
      return true;
    });
    return true;
  }

  bool fork(std::size_t actor) { return !busy_[actor] && board->actor[actor].forks_due++ == 0; }

  Fault pick_cut(std::size_t route, Millis left) {
    const bool lone = routes[route].addresses == 1;
    if (left > long_hole && random_.one_in(12)) {
      if (!routes[route].steady && (lone || random_.one_in(2))) return Fault::sever;
      if (!lone) return Fault::long_hole;
    }
    if (lone) return random_.pick({Fault::short_hole, Fault::small_mtu, Fault::reset_all});
    return random_.pick(
        {Fault::short_hole, Fault::overlap, Fault::small_mtu, Fault::reset, Fault::reset_all});
  }

  // Gives the time until the network is whole again.
  Millis inflict(Fault fault, std::size_t route) {
    const std::size_t victim = random_.below(routes[route].addresses);
    const bool is_long = fault == Fault::sever || fault == Fault::long_hole;
    const Millis time = is_long ? long_hole : 50ms + up_to(random_.one_in(8) ? 5s : 1400ms);
    const bool only_victim = fault == Fault::short_hole || fault == Fault::long_hole || fault == Fault::reset;
    const bool resets = fault == Fault::reset || fault == Fault::reset_all;
    const bool only_large = fault == Fault::small_mtu || (fault == Fault::sever && random_.one_in(2));
    for (std::size_t address = 0; address < routes[route].addresses; ++address) {
      if (only_victim && address != victim) continue;
      const std::string host = host_of(route, address);
      if (resets) {
        network_.reset(host, random_.one_in(2));
      } else if (only_large) {
        network_.drop_large_packets(host, time);
      } else if (fault == Fault::overlap && address != victim) {
        swallow_later(host, time / 2, time);
      } else {
        network_.swallow(host, time);
      }
    }
    return resets ? 0ms : fault == Fault::overlap ? time * 3 / 2 : time;
  }

  void swallow_later(const std::string& host, Millis delay, Millis time) {
    after(delay, [this, host, time] {
      network_.swallow(host, time);
      return true;
    });
  }

  bool cut(std::size_t route, Millis left) {
    if (!watchdog_.route_moved_after(route, whole_at_[route]) || !lively(route)) return false;
    const Fault fault = pick_cut(route, left);
    const bool fatal = fault == Fault::sever || (fault == Fault::reset_all && route == fragile_route);
    RouteBoard& shared = board->route[route];
    if (fatal) ++shared.doomed;
    ++shared.cuts;
    const Millis time = inflict(fault, route);
    // TCP's back-off outlasts a hole. Were the next to follow at once, the two would add up to a lost host.
    whole_at_[route] = now_ + (time == 0ms ? 500ms : time + 4s);
    board->count(fault);
    after(time, [route, fatal, healed = Clock::now() + time] {
      if (Clock::now() < healed) return false;
      ++board->route[route].cuts;
      if (fatal) lift_doom(route);
      return true;
    });
    return true;
  }

  Crew& crew_;
  const Network& network_;
  const Watchdog& watchdog_;
  Random random_ = random_for({0});
  Millis now_{};
  Millis next_{};
  std::list<Chore> chores_;
  std::array<bool, actors.size()> busy_{};  // dead, starting or frozen
  std::array<Millis, routes.size()> whole_at_{};
};

}  // namespace test::soak
