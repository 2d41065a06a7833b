// Steady loads for the tests of speed and delay. They go from the dialling end to the accepting one.
#pragma once

#include "sim/harness/world.hpp"

namespace test::sim {

// Keeps `depth` messages on their way.
class Stream {
 public:
  Stream(World& world, Pair& pair, std::size_t size = 16 * mib, std::size_t depth = 4)
      : world_{world},
        pair_{pair},
        depth_{depth},
        memory_{pair.hosts[dialler]->node.allocate(size)},
        last_arrival_{world.now()} {}

  [[nodiscard]] double received() const {
    return static_cast<double>(pair_.ends[acceptor].stats().bytes_received);
  }

  // Runs the world, and gives the bytes a second that arrived meanwhile.
  double rate_over(Duration length) {
    const double before = received();
    world_.run_for(length);
    return (received() - before) / hr::detail::in_seconds(length);
  }

  // The longest wait for the next message in order, in milliseconds.
  [[nodiscard]] double longest_stall() const {
    return 1e3 * hr::detail::in_seconds(std::max(longest_stall_, world_.now() - last_arrival_));
  }

 private:
  bool refill(std::size_t side) {
    std::deque<hr::Request>& requests = requests_.at(side);
    const std::uint64_t completions = pair_.hosts.at(side)->completions();
    // A send that is born complete is not among the completions.
    const bool fresh = std::exchange(posted_.at(side), false);
    if (std::exchange(completions_.at(side), completions) == completions && !fresh) return false;
    for (; !requests.empty() && requests.front().test(); requests.pop_front()) {
      EXPECT_OK(requests.front().wait(0s));
      if (side == dialler) continue;
      longest_stall_ = std::max(longest_stall_, world_.now() - std::exchange(last_arrival_, world_.now()));
    }
    hr::Channel& end = pair_.ends.at(side);
    posted_.at(side) = requests.size() < depth_;
    while (requests.size() < depth_)
      requests.push_back(side == dialler ? end.send(hr::Tag{1}, memory_) : end.recv(hr::Tag{1}, memory_));
    return true;
  }

  World& world_;
  Pair& pair_;
  std::size_t depth_;
  hr::Buffer memory_;  // no payload moves, so one buffer does for everything
  Instant last_arrival_;
  Duration longest_stall_{};
  std::array<std::uint64_t, 2> completions_{};
  std::array<bool, 2> posted_{true, true};
  std::array<std::deque<hr::Request>, 2> requests_;
  Program sender_{*pair_.hosts[dialler], [this] { return refill(dialler); }};
  Program receiver_{*pair_.hosts[acceptor], [this] { return refill(acceptor); }};
};

// Sends one message, and gives the milliseconds that it took to arrive.
inline double time_message(World& world, Pair& pair, std::size_t size,
                           hr::Priority priority = hr::Priority::bulk) {
  Bytes source(size);
  Bytes destination(size);
  const Instant start = world.now();
  hr::Request receive = pair.ends[acceptor].recv(hr::Tag{2}, std::span{destination});
  hr::Request send = pair.ends[dialler].send(hr::Tag{2}, std::span{source}, priority);
  EXPECT(world.run_until([&] { return receive.test(); }, 10s));
  const Duration taken = world.now() - start;
  EXPECT(world.run_until([&] { return send.test(); }, 10s));
  EXPECT_OK(receive.wait(0s));
  EXPECT_OK(send.wait(0s));
  return 1e3 * hr::detail::in_seconds(taken);
}

}  // namespace test::sim
