// Direct transfers whose window is revoked, whose request is cancelled, or whose rail fails.
#include <thread>

#include "rdma/harness/direct.hpp"
#include "rdma/harness/site.hpp"
#include "rdma/harness/soft_nics.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

TEST_CASE("a peer that was idle while a direct window was revoked finds it stale, and keeps its others") {
  Link link{with_grace(20ms)};
  hr::Buffer memory = link.rx_node.allocate(large);
  hr::Buffer other_memory = link.rx_node.allocate(large);
  hr::Window window = link.expose(memory, both_ways, by_nic);
  const hr::Window other = link.expose(other_memory, both_ways, by_nic);
  const hr::WindowToken token = window.token();
  // These use up the rail's credit, so that the withdrawal's frame cannot leave.
  const std::size_t messages = GENERATE(as<std::size_t>{}, 0U, 100U);
  const Bytes note(3 * kib);
  std::vector<hr::Request> sends(messages);
  for (hr::Request& send : sends) send = link.rx.send(other_tag, note);
  window.revoke();

  const hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Request write = link.tx.write(token, 0, source);
  CHECK(write.wait(a_moment()).error == hr::Errc::timed_out);
  CHECK(link.finish(write).error == hr::Errc::stale_window);
  CHECK(all_zero(memory));
  CHECK(finish_alone(link.tx.write(other.token(), 0, source)) == success);
  CHECK(link.finish_all(sends) == success);
  CHECK(link.carries());
}

TEST_CASE("direct windows that are revoked against a stopped peer share one grace") {
  const Millis grace = scaled(300ms);
  Hub hub{with_grace(grace)};
  Peer peer = hub.spawn_idle();
  hr::Buffer memory = hub.node.allocate(small);
  std::vector<hr::Window> windows(40);  // more than can be signalled
  for (hr::Window& window : windows) window = peer.channel.expose(memory, both_ways, by_nic);
  REQUIRE(finish_alone(peer.channel.flush()) == success);
  peer.process.freeze();
  const Stopwatch watch;
  windows.clear();
  CHECK(watch.elapsed() >= grace);
  CHECK(watch.elapsed() < 20 * grace);
  peer.process.thaw();
  CHECK(finish_alone(peer.channel.flush()) == success);
}

TEST_CASE("a peer that was idle while many direct windows were revoked finds the last one stale") {
  const std::size_t count = GENERATE(as<std::size_t>{}, 15U, 40U, 100U);  // the last passes the rail's credit
  CAPTURE(count);
  Link link{with_grace(20ms)};
  hr::Buffer memory = link.rx_node.allocate(small);
  const hr::Window kept = link.expose(memory, both_ways, by_nic);
  std::vector<hr::Window> windows(count);
  for (hr::Window& window : windows) window = link.rx.expose(memory, both_ways, by_nic);
  REQUIRE(link.finish(link.rx.flush()).error == success);
  const hr::WindowToken token = windows.back().token();
  for (hr::Window& window : windows) window.revoke();

  const hr::Buffer source = filled(link.tx_node, small, 1);
  hr::Request write = link.tx.write(token, 0, source);
  CHECK(write.wait(a_moment()).error == hr::Errc::timed_out);
  CHECK(link.finish(write).error == hr::Errc::stale_window);
  CHECK(all_zero(memory));
  REQUIRE(link.finish(link.tx.flush()).error == success);
  CHECK(finish_alone(link.tx.write(kept.token(), 0, source)) == success);
}

TEST_CASE("keys that were withdrawn for a change of flow use up none of a later revoke's grace") {
  const Millis grace = scaled(100ms);
  Link link{with_grace(grace)};
  hr::Buffer memory = link.rx_node.allocate(small);
  hr::Window window = link.expose(memory, both_ways, by_nic);
  link.rx.set_flow({.weight = 2});
  std::this_thread::sleep_for(grace);
  const Stopwatch watch;
  window.revoke();
  CHECK(watch.elapsed() >= grace);
}

TEST_CASE("revoking a direct window waits for a transfer that has begun, and no longer") {
  Hub hub{with_grace(2 * patience())};
  Peer peer = hub.spawn([](Remote& remote) {
    hr::WindowToken::Bytes token;
    EXPECT_OK(remote.channel.recv(tag, token).wait(patience()));
    const Bytes source = pattern(4 * large, 1);
    EXPECT_OK(remote.channel.write(hr::WindowToken::from_bytes(token), 0, source).wait(patience()));
    remote.serve();
  });
  hr::Buffer memory = hub.node.allocate(4 * large);
  hr::Window window = peer.channel.expose(memory, both_ways, by_nic);
  REQUIRE(finish_alone(peer.channel.send(tag, window.token().to_bytes())) == success);
  hub.poll_until_touched(memory);
  const Stopwatch watch;
  window.revoke();
  CHECK(watch.elapsed() < patience());
  CHECK(matches(memory, 1));
  CHECK(peer.channel.stats().bytes_received == memory.size());
  peer.process.line().say();
  peer.process.join(hub.node);
}

TEST_CASE("an answer that lay unread while the owner computed does not cost a later transfer its grace") {
  Hub hub{with_grace(scaled(400ms))};
  Peer peer = hub.spawn([](Remote& remote) {
    hr::WindowToken::Bytes token;
    EXPECT_OK(remote.channel.recv(tag, token).wait(patience()));
    remote.parent.say();
    remote.parent.hear();
    // The owner receives the first of these, and a round then stops short of the second and of the answer.
    const std::array messages{remote.channel.send(other_tag, hr::Slice{}),
                              remote.channel.send(other_tag, hr::Slice{})};
    const Bytes source = pattern(4 * large, 1);
    hr::Request write = remote.channel.write(hr::WindowToken::from_bytes(token), 0, source);
    // A raw source moves only while the initiator polls, and the owner revokes during this pause.
    while (remote.channel.stats().bytes_staged < large) remote.node.poll();
    remote.parent.say();
    std::this_thread::sleep_for(scaled(50ms));
    EXPECT_OK(write.wait(patience()));
    remote.serve();
  });
  hr::Buffer memory = hub.node.allocate(4 * large);
  hr::Window earlier = peer.channel.expose(memory, both_ways, by_nic);
  hr::Window window = peer.channel.expose(memory, both_ways, by_nic);
  REQUIRE(finish_alone(peer.channel.send(tag, window.token().to_bytes())) == success);
  peer.process.line().hear();
  earlier.revoke();
  const hr::Request receive = peer.channel.recv(other_tag, hr::Slice{});
  peer.process.line().say();
  peer.process.line().hear();
  window.revoke();
  CHECK(matches(memory, 1));
  peer.process.line().say();
  peer.process.join(hub.node);
}

TEST_CASE("a direct transfer that outlasts a revoked window's grace aborts the channel") {
  Backend chosen = GENERATE(false, true) ? rdma_tcp_backend() : backend();
  chosen.options.cancel_grace = 20ms;
  Link link{chosen};
  hr::Buffer memory = link.rx_node.allocate(4 * large);
  hr::Window window = link.expose(memory, both_ways, by_nic);
  // A raw source moves only while the initiator polls.
  const Bytes source = pattern(memory.size(), 1);
  hr::Request write = link.tx.write(window.token(), 0, source);
  link.poll_until([&] { return touched(memory); });
  window.revoke();
  fill(memory, 2);
  CHECK(link.finish(write).error == hr::Errc::aborted);
  CHECK(contains(link.tx.stats().reason, "revoked"));
  link.poll_until([&] { return link.rx.stats().state == hr::ChannelState::failed; });
  CHECK(matches(memory, 2));
}

TEST_CASE("a direct transfer is cancelled without the owner", "[soft]") {
  const SoftNics soft{"mlx5,name=held_nic"};
  soft_verbs::Control& nics = *soft_verbs::control();
  Link link{with_grace(20ms)};
  hr::Buffer memory = filled(link.rx_node, 16 * large, 1);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  hr::Buffer destination = link.tx_node.allocate(memory.size());
  const hr::Buffer source = link.tx_node.allocate(small);
  nics.set_link("held_nic", soft_verbs::Link::held);
  hr::Request read = link.tx.read(window.token(), 0, destination);
  hr::Request write = link.tx.write(window.token(), 0, source);
  link.tx_node.poll();

  CHECK(write.cancel().error == hr::Errc::cancelled);
  CHECK(link.tx.stats().state == hr::ChannelState::open);
  CHECK(read.cancel().error == hr::Errc::cancelled);
  CHECK(link.tx.stats().error == hr::Errc::aborted);
  nics.set_link("held_nic", soft_verbs::Link::up);
  link.settle();
  CHECK(all_zero(destination));
  CHECK(matches(memory, 1));
}

TEST_CASE("a direct write whose rail fails is served once the owner has closed that rail", "[soft]") {
  const SoftNics soft{"mlx5,name=failing_nic"};
  soft_verbs::Control& nics = *soft_verbs::control();
  Backend chosen = rdma_tcp_backend();
  chosen.options.rdma.ack_timeout = 5ms;
  Link link{chosen};
  hr::Buffer memory = link.rx_node.allocate(2 * large);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  hr::Buffer source = filled(link.tx_node, memory.size(), 1);
  nics.set_link("failing_nic", soft_verbs::Link::silent);
  hr::Request write = link.tx.write(window.token(), shuffled_list(source, 16 * kib), {tag});
  repeat_until([&] { return write.test() || link.tx.stats().rails.at(0).failovers != 0; });
  CHECK(write.wait(a_moment()).error == hr::Errc::timed_out);

  CHECK(link.finish(link.rx.recv(tag, hr::Slice{})).error == success);
  CHECK(matches(memory, 1));
  CHECK(link.finish(write).error == success);
  CHECK(contains(why_not_direct(link.tx), "a rail failed"));

  // The token outlives the rail, and the new one gets keys.
  nics.set_link("failing_nic", soft_verbs::Link::up);
  link.poll_until([&] { return link.rx.stats().rails.at(0).state == hr::RailState::active; });
  CHECK(link.finish(link.rx.flush()).error == success);
  fill(source, 2);
  CHECK(finish_alone(link.tx.write(window.token(), 0, source)) == success);
  CHECK(matches(memory, 2));
}

TEST_CASE("direct lists share several NICs, and lose no byte while those fail and return", "[soft]") {
  const SoftNics soft{"mlx5 mlx5 mlx5"};
  soft_verbs::Control& nics = *soft_verbs::control();
  Backend chosen = backend();
  chosen.options.rdma.devices = "mlx5_0,mlx5_1,mlx5_2";
  chosen.options.rdma.ack_timeout = 5ms;
  Link link{chosen};
  const auto await_all_rails = [&] {
    const auto is_active = [](const hr::RailStats& rail) { return rail.state == hr::RailState::active; };
    link.poll_until([&] { return std::ranges::count_if(link.rx.stats().rails, is_active) == 3; });
    EXPECT_OK(link.finish(link.rx.flush()));
  };
  hr::Buffer memory = link.rx_node.allocate(4 * large);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  hr::Buffer local = filled(link.tx_node, memory.size(), 1);
  const hr::PieceList list = shuffled_list(local, 8 * kib);
  await_all_rails();
  REQUIRE(finish_alone(link.tx.write(window.token(), list)) == success);
  for (const hr::RailStats& rail : link.tx.stats().rails) CHECK(rail.bytes_sent >= large);

  for (std::uint64_t round = 2; round < 8; ++round) {
    const bool writes = round % 2 == 0;
    const std::string failing = "mlx5_" + std::to_string(round % 3);
    CAPTURE(writes, failing);
    fill(writes ? local : memory, round);
    hr::Request request = writes ? link.tx.write(window.token(), list) : link.tx.read(window.token(), list);
    link.tx_node.poll();
    nics.set_link(failing, round < 5 ? soft_verbs::Link::silent : soft_verbs::Link::down);
    REQUIRE(link.finish(request).error == success);
    REQUIRE(matches(writes ? memory : local, round));
    fill(writes ? memory : local, 100);
    nics.set_link(failing, soft_verbs::Link::up);
    await_all_rails();
    REQUIRE(matches(writes ? memory : local, 100));
  }
}

}  // namespace
}  // namespace test
