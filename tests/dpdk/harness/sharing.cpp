#include "dpdk/harness/sharing.hpp"

#include <thread>

#include "support/hub.hpp"

namespace test {

hr::ChannelStats echo_from_shared_port(const Backend& shared, const Backend& other) {
  constexpr std::size_t count = 2;
  Link idle{shared, other};
  const Bytes unread = pattern(small, 1);
  std::vector<hr::Request> waiting(200);
  for (hr::Request& send : waiting) send = idle.rx.send(tag, std::span{unread});

  const std::string address = idle.listener.address();
  std::array<hr::ChannelStats, count> stats;
  std::array<std::exception_ptr, count> failures;
  {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (std::size_t index = 0; index < count; ++index) {
      threads.emplace_back([&, index] {
        try {
          hr::AnyNode node = shared.node();
          hr::Channel channel = node.connect(address);
          ask_echo(node, channel);
          stats.at(index) = channel.stats();
          EXPECT_OK(channel.close().wait(patience()));
        } catch (...) {
          failures.at(index) = std::current_exception();
        }
      });
    }
    std::array<hr::Channel, count> channels;
    for (hr::Channel& channel : channels) channel = accept_from(idle.listener);
    for (hr::Channel& channel : channels) give_echo(idle.rx_node, channel);
    for (hr::Channel& channel : channels) EXPECT_OK(channel.close().wait(patience()));
    for (int round = 0; round < 10; ++round) idle.rx_node.poll(a_moment() / 10);
  }
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }

  Bytes destination(small);
  for (std::size_t left = waiting.size(); left > 0; --left) {
    EXPECT_OK(idle.finish(idle.tx.recv(tag, std::span{destination})));
    EXPECT(destination == unread);
  }
  return stats.front();
}

}  // namespace test
