// What is particular to memif: a port for each rail, and rings that are shared with a peer who may die.
#include <csignal>
#include <future>

#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/refusal.hpp"
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/process.hpp"

namespace test {
namespace {

// Sends and receives at once, until the channel fails.
std::error_code stream_both_ways(hr::AnyNode& node, hr::Channel& channel,
                                 const std::function<void()>& between) {
  const hr::Buffer source = filled(node, large, 1);
  hr::Buffer destination = allocate(node, large);
  std::error_code error;
  repeat_until([&] {
    std::array requests{channel.send(tag, source), channel.recv(tag, destination)};
    repeat_until([&] {
      between();
      return requests[0].test() && requests[1].test();
    });
    error = requests[1].wait(0s).error;
    EXPECT(error || matches(destination, 1));
    return static_cast<bool>(error);
  });
  return error;
}

// Each thread lives until the last has had its turn, so DPDK gives each a cache of its own.
void carry_on_threads(Link& link, int threads) {
  EXPECT(link.carries(large));
  if (threads > 1) std::async(std::launch::async, [&] { carry_on_threads(link, threads - 1); }).get();
}

TEST_CASE("a node that many threads take turns with never runs out of mbufs") {
  check_in_child([] {
    Link link{dpdk_backend()};
    carry_on_threads(link, 16);
  });
}

TEST_CASE("peers that are killed in mid-stream never take the survivor with them") {
  check_in_child([] {
    Hub hub{dpdk_backend()};
    std::size_t descriptors = 0;
    for (int round = 0; round < 12; ++round) {
      // The dialler owns the rings, so the survivor takes each part in turn.
      const bool survivor_dials = round % 2 == 1;
      const std::string address = hub.listener.address();
      Child victim{[&](const Line& parent) {
        Hub own{dpdk_backend()};
        parent.say(own.listener.address());
        hr::Channel channel = survivor_dials ? accept_from(own.listener) : own.node.connect(address);
        std::ignore = stream_both_ways(own.node, channel, [] {});
      }};
      const std::string victims = victim.line().hear();
      hr::Channel channel = survivor_dials ? hub.node.connect(victims) : accept_from(hub.listener);
      EXPECT_OK(channel.ready().wait(patience()));

      // It is not waited for, so that it dies while the survivor is in its rings.
      const Stopwatch watch;
      const std::error_code error = stream_both_ways(hub.node, channel, [&] {
        if (watch.elapsed() > Millis{5 + 2 * round}) ::kill(victim.pid(), SIGKILL);
      });
      EXPECT_CODE(error, hr::Errc::peer_lost);
      destroy(channel);
      hub.node.poll();
      if (round == 0) descriptors = open_descriptors().size();
    }
    repeat_until([&] {
      hub.node.poll(1ms);
      return open_descriptors().size() <= descriptors;
    });
  });
}

TEST_CASE("with 64 descriptors, a channel is refused before DPDK runs out of them") {
  check_in_child([] {
    limit_descriptors(64);
    hr::AnyNode node = dpdk_backend().node();
    const hr::Listener listener = node.listen("127.0.0.1:0");
    std::vector<hr::Channel> channels;
    while (!channels.emplace_back(node.connect(listener.address())).ready().wait(patience()).error) {
    }
    EXPECT(channels.size() > 1);
    expect_mentions(channels.back().stats().reason, {"24 free descriptors", "ulimit -n"});
  });
}

TEST_CASE("when a process has no port left, a channel says so and the others go on") {
  check_in_child([] {
    Link link{dpdk_backend()};
    std::vector<hr::Channel> channels;
    std::string reason;
    while (reason.empty()) {
      EXPECT(channels.size() < 1000);
      hr::Channel dialled = link.tx_node.connect(link.listener.address());
      if (link.finish(dialled.ready()).error) {
        reason = dialled.stats().reason;
      } else {
        channels.push_back(link.accept());
        channels.push_back(std::move(dialled));
      }
    }
    expect_mentions(reason, {"memif", "dpdk.device"});
    EXPECT(channels.size() >= 28);
    EXPECT(link.carries(large));
    channels.clear();
    link.settle();
    EXPECT(Link{dpdk_backend()}.carries(large));
  });
}

}  // namespace
}  // namespace test
