// An actor that trades messages, reads and writes on all its routes, from one node.
#pragma once

#include <list>

#include "soak/end.hpp"
#include "soak/throttle.hpp"

namespace test::soak {

class Peer {
 public:
  Peer(std::size_t actor, Random& random) : actor_{actor}, node_{make_node(actor, random)} {
    for (std::size_t route = 0; route < routes.size(); ++route) {
      if (touches(route, actor)) ends_.emplace_back(node_, route, routes[route].dialler == actor ? 0 : 1);
    }
  }

  // False when the run is over.
  bool step() {
    const bool may_post = throttle_.allows();
    for (End& end : ends_) {
      if (!sabotaged(Sabotage::hang) || &end != &ends_.front()) end.advance(may_post);
    }
    // Looking at every request costs more than a poll, so it is not done after each.
    const auto until = Clock::now() + (may_post ? 1ms : 10ms);
    while (node_.poll(until - Clock::now()) && Clock::now() < until) {
    }
    ++board->actor[actor_].progress;
    return board->phase != Phase::over || !std::ranges::all_of(ends_, &End::idle);
  }

  void check_inert() {
    for (End& end : ends_) end.check_inert();
  }

 private:
  std::size_t actor_;
  hr::AnyNode node_;
  std::list<End> ends_;
  Throttle throttle_;
};

}  // namespace test::soak
