// An actor that trades messages, reads and writes on all its routes, from one node or engine.
#pragma once

#include <list>

#include "soak/end.hpp"
#include "soak/throttle.hpp"

namespace test::soak {

template <class Host>
class Peer {
 public:
  Peer(std::size_t actor, Random& random) : actor_{actor}, host_{make_host<Host>(actor, random)} {
    for (std::size_t route = 0; route < routes.size(); ++route) {
      if (touches(route, actor)) ends_.emplace_back(host_, route, routes[route].dialler == actor ? 0 : 1);
    }
    std::vector<hr::Slice> areas;
    for (End<Host>& end : ends_) {
      end.stock().areas_offset = areas.size() * list_area;
      for (const hr::Slice& area : end.stock().areas()) areas.push_back(area);
    }
    window_ = host_.expose(areas, hr::Access::write);
    for (End<Host>& end : ends_) end.stock().areas_window = window_.token();
  }

  // False when the run is over.
  bool step() {
    const bool may_post = throttle_.allows();
    for (End<Host>& end : ends_) {
      if (!sabotaged(Sabotage::hang) || &end != &ends_.front()) end.advance(may_post);
    }
    // Looking at every request costs more than a poll, so it is not done after each.
    const auto until = Clock::now() + (may_post ? 1ms : 10ms);
    while (progress(host_, until - Clock::now()) && Clock::now() < until) {
    }
    ++board->actor[actor_].progress;
    return board->phase != Phase::over || !std::ranges::all_of(ends_, &End<Host>::idle);
  }

  void check_inert() {
    for (End<Host>& end : ends_) end.check_inert();
  }

 private:
  std::size_t actor_;
  Host host_;
  std::list<End<Host>> ends_;
  WindowOf<Host> window_;  // one for all its routes, and all their channels
  Throttle throttle_;
};

}  // namespace test::soak
