// Random misfortunes for a channel. One cable, not always the same, is spared, so the channel must live.
#pragma once

#include "sim/harness/world.hpp"

namespace test::sim {

inline double random_rate(Random& random) { return mbit(random.pick({50.0, 100.0, 400.0, 2000.0})); }

class Weather {
 public:
  Weather(World& world, Pair& pair, Random& random)
      : world_{world},
        pair_{pair},
        random_{random},
        spared_{random.below(pair.cables.size())},
        sound_since_(pair.cables.size()) {}

  void change() {
    const std::size_t index = random_.below(pair_.cables.size());
    Cable& cable = *pair_.cables[index];
    switch (random_.below(8)) {
      case 0: return cable.set_rate(random_rate(random_));
      case 1: return pause(*pair_.hosts.at(random_.below(2)));
      case 2:
      case 3:
      case 4: return mend(index);
      default: return harm(index);
    }
  }

  // A lone rail must not stay silent. The others stay as they are.
  void calm() { pair_.cables[spared_]->heal(); }

  void break_everything() {
    for (Cable* const cable : pair_.cables) world_.network.break_cable(*cable, world_.now(), 100ms);
  }

 private:
  void pause(Host& host) {
    const Duration longest = random_.pick<Duration>({5ms, 50ms, 400ms});
    host.away_until = world_.now() + random_.up_to(longest);
  }

  void mend(std::size_t index) {
    pair_.cables[index]->heal();
    sound_since_[index] = std::min(sound_since_[index], world_.now());
    // By then, any verdict on its last silence is in.
    if (world_.now() - sound_since_[index] > 250ms && pair_.in_service(index)) spared_ = index;
  }

  void harm(std::size_t index) {
    Cable& cable = *pair_.cables[index];
    if (pair_.cables.size() == 1) return cable.cut();
    if (index == spared_) return;
    sound_since_[index] = never;
    switch (random_.below(3)) {
      case 0: return cable.cut();
      case 1: cable.silent.at(random_.below(2)) = true; return;
      default: return world_.network.break_cable(cable, world_.now(), 150ms);
    }
  }

  World& world_;
  Pair& pair_;
  Random& random_;
  std::size_t spared_;
  std::vector<Instant> sound_since_;
};

}  // namespace test::sim
