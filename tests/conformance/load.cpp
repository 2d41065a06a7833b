// A node with many busy channels: its rounds stay short, and every channel gets its turn.
#include <thread>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

// Many channels between two nodes, each with one transfer.
struct Crowd {
  Crowd(const Backend& chosen, std::size_t count, std::size_t size)
      : link{chosen}, source{filled(link.tx_node, size, 1)} {
    while (dialled.size() < count) {
      dialled.push_back(link.tx_node.connect(link.listener.address()));
      accepted.push_back(link.accept());
      EXPECT_OK(link.finish(dialled.back().ready()));
    }
    destination = allocate(link.rx_node, size);
    for (hr::Channel& channel : dialled) sends.push_back(channel.send(tag, source));
    link.settle();
    for (hr::Channel& channel : accepted) receives.push_back(channel.recv(tag, destination));
  }

  // Copies are counted as they are made, where received bytes wait for the end of their chunk.
  [[nodiscard]] std::vector<std::uint64_t> received() const {
    std::vector<std::uint64_t> counts;
    counts.reserve(accepted.size());
    for (const hr::Channel& channel : accepted) counts.push_back(channel.stats().bytes_copied);
    return counts;
  }

  [[nodiscard]] std::uint64_t total_received() const {
    std::uint64_t total = 0;
    for (const std::uint64_t count : received()) total += count;
    return total;
  }

  Link link;
  hr::Buffer source;
  hr::Buffer destination;
  std::vector<hr::Request> sends;
  std::vector<hr::Request> receives;
  // These come last, so that they end their requests with no grace.
  std::vector<hr::Channel> dialled;
  std::vector<hr::Channel> accepted;
};

// These back ends have one rail, whose payload a CPU copies from a socket or from mapped memory.
bool copies_in_turns(const Backend& chosen) {
  return !chosen.on_device() &&
         (chosen.rails == std::vector<std::string>{"tcp"} || chosen.rails.front() == "shm");
}

TEST_CASE("a round copies little however many channels are busy, and none of them starves") {
  if (!copies_in_turns(backend())) return;
  constexpr std::size_t count = 12;
  Crowd crowd{backend(), count, 8 * large};
  std::uint64_t before = 0;
  repeat_until([&] {
    crowd.link.tx_node.poll();
    crowd.link.rx_node.poll(0s);
    const std::uint64_t total = crowd.total_received();
    EXPECT(total - before <= 2 * large);
    before = total;
    return total >= count * 6 * large;
  });
  for (const std::uint64_t bytes : crowd.received()) CHECK(bytes >= large);
  CHECK(crowd.link.finish_all(crowd.receives) == success);
  CHECK(matches(crowd.destination, 1));
}

TEST_CASE("a wait whose time is up runs no more busy rounds") {
  if (backend().rails.front() != "shm" || backend().on_device()) return;
  Crowd crowd{backend(), 4, 32 * large};
  // The sender describes every chunk, so the receiver needs no more from it.
  crowd.link.poll_until([&] { return crowd.total_received() != 0; });
  Bytes bytes(small);
  std::array idle{crowd.link.rx.recv(tag, std::span{bytes})};
  const std::uint64_t before = crowd.total_received();
  SECTION("wait") { CHECK(idle[0].wait(1ns).error == hr::Errc::timed_out); }
  SECTION("wait_any") { CHECK_FALSE(crowd.link.rx_node.wait_any(idle, 1ns)); }
  SECTION("try_accept") { CHECK_FALSE(crowd.link.listener.try_accept(1ns)); }
  CHECK(crowd.total_received() - before <= 2 * large);
}

TEST_CASE("what a peer sent before it left arrives, however long its rail waits for a turn") {
  if (!copies_in_turns(backend())) return;
  constexpr std::size_t count = 32;
  constexpr std::uint64_t messages = 24;
  Link link{backend()};
  std::vector<hr::Channel> dialled;
  std::vector<hr::Channel> accepted;
  while (dialled.size() < count) {
    dialled.push_back(link.tx_node.connect(link.listener.address()));
    accepted.push_back(link.accept());
    EXPECT_OK(link.finish(dialled.back().ready()));
  }
  const Bytes source = pattern(4 * kib, 1);
  for (hr::Channel& channel : dialled) {
    for (std::uint64_t sent = 0; sent < messages; ++sent)
      EXPECT_OK(channel.send(tag, std::span{source}).wait(patience()));
  }
  // The first channels to hear of the end are the last to be read.
  while (!dialled.empty()) dialled.pop_back();
  for (int round = 0; round < 3; ++round) {
    link.rx_node.poll(0s);
    std::this_thread::sleep_for(260ms);
  }
  for (const hr::Channel& channel : accepted) {
    link.poll_until([&] { return channel.stats().state != hr::ChannelState::open; });
    CHECK(channel.stats().messages_received == messages);
  }
}

TEST_CASE("stalled requests on many channels share one grace, and a later one has its own") {
  Backend chosen = backend();
  chosen.options.cancel_grace = scaled(200ms);
  constexpr std::size_t count = 12;
  Crowd crowd{chosen, count, large};
  // The receives have matched, and the sender is not polled.
  const Stopwatch watch;
  SECTION("cancelled") {
    for (hr::Request& receive : crowd.receives) CHECK(receive.cancel().error == hr::Errc::cancelled);
  }
  SECTION("dropped") { crowd.receives.clear(); }
  SECTION("tested, and then cancelled") {
    for (hr::Request& receive : crowd.receives) CHECK((!receive.test() && receive.cancel().error));
  }
  CHECK(watch.elapsed() >= chosen.options.cancel_grace);
  // With a grace each, they would take `count` of them.
  CHECK(watch.elapsed() < chosen.options.cancel_grace * (count - 1));

  const hr::Request send = crowd.link.tx.send(tag, crowd.source);
  crowd.link.settle();
  const Stopwatch later;
  CHECK(crowd.link.rx.recv(tag, crowd.destination).cancel().error == hr::Errc::cancelled);
  CHECK(later.elapsed() >= chosen.options.cancel_grace);
}

}  // namespace
}  // namespace test
