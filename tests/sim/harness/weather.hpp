// Random misfortunes for a channel. None lasts as long as host_timeout, so the channel must live.
#pragma once

#include "sim/harness/world.hpp"

namespace test::sim {

inline double random_rate(Random& random) { return mbit(random.pick({50.0, 100.0, 400.0, 2000.0})); }

class Weather {
 public:
  // A lone rail is broken only if the channel `reconnects`.
  Weather(World& world, Pair& pair, Random& random, bool reconnects)
      : world_{world},
        pair_{pair},
        random_{random},
        may_break_{reconnects || pair.cables.size() > 1},
        spares_one_{random.one_in(2) && pair.cables.size() > 1},
        spared_{random.below(pair.cables.size())} {}

  void change() {
    const std::size_t index = random_.below(pair_.cables.size());
    Cable& cable = *pair_.cables[index];
    switch (random_.below(9)) {
      case 0: return cable.set_rate(random_rate(random_));
      case 1: return pause(*pair_.hosts.at(random_.below(2)));
      case 2:
      case 3:
      case 4: return cable.heal();
      case 5: return reset_sockets();
      default: return harm(index);
    }
  }

  // Breaks one extra connection, with an error at each end or in silence.
  void harm_extra_connection() {
    std::deque<Connection>& connections = world_.network.connections;
    Connection& connection = connections[random_.below(connections.size())];
    if (!connection.extra || connection.severed()) return;
    const bool silently = random_.one_in(3);
    for (Instant& time : connection.fails_at) time = world_.now() + (silently ? 1h : random_.up_to(20ms));
  }

  // One cable must work in the end. The others stay as they are.
  void calm() { pair_.cables[spared_]->heal(); }

  void break_everything() {
    for (Cable* const cable : pair_.cables) world_.network.break_cable(*cable, world_.now(), 100ms);
  }

 private:
  void pause(Host& host) {
    const Duration longest = random_.pick<Duration>({5ms, 50ms, 400ms});
    host.away_until = world_.now() + random_.up_to(longest);
  }

  // A reset that destroys an unread `bye` leaves the other end's close in doubt, whatever the protocol.
  void reset_sockets() {
    const auto closed = [](const hr::Channel& end) { return end.stats().state == hr::ChannelState::closed; };
    if (random_.one_in(4) && std::ranges::none_of(pair_.ends, closed)) pair_.reset_sockets();
  }

  void harm(std::size_t index) {
    if (spares_one_ && index == spared_) return;
    Cable& cable = *pair_.cables[index];
    switch (random_.below(may_break_ ? 5 : 3)) {
      case 0: return cable.cut();
      case 1: cable.silent.at(random_.below(2)) = true; return;
      case 2: cable.mtu = 1500; return;
      default: return world_.network.break_cable(cable, world_.now(), 150ms);
    }
  }

  World& world_;
  Pair& pair_;
  Random& random_;
  bool may_break_;
  bool spares_one_;
  std::size_t spared_;
};

}  // namespace test::sim
