// Direct exposures: what they do with no help from the owner. The conformance suite holds
// them to the contracts of every window, with HEADRACE_TEST_EXPOSURE=direct.
#include <headrace/engine.hpp>
#include <headrace/transport/rdma.hpp>

#include "rdma/harness/direct.hpp"
#include "rdma/harness/site.hpp"
#include "rdma/harness/spy.hpp"
#include "support/catch.hpp"
#include "verbs/control.hpp"

namespace test {
namespace {

TEST_CASE("direct reads and writes finish while the owner is stopped") {
  constexpr std::size_t size = 2 * large;
  const bool of_node = GENERATE(false, true);
  CAPTURE(of_node);
  Hub hub{backend()};
  Peer owner = hub.spawn([&](Remote& remote) {
    hr::Buffer memory = filled(remote.node, size, 1);
    hr::Window window = of_node ? remote.node.expose(memory, both_ways, by_nic)
                                : remote.channel.expose(memory, both_ways, by_nic);
    remote.share(window);
    remote.parent.hear();
    EXPECT(matches(memory, 3));
    EXPECT_OK(remote.channel.recv(other_tag, hr::Slice{}).wait(patience()));
    EXPECT(remote.channel.stats().bytes_received == 2 * size);
    EXPECT(remote.channel.stats().bytes_sent == 2 * size + hr::WindowToken::Bytes{}.size());
  });
  const hr::WindowToken token = owner.token();
  owner.process.freeze();

  hr::Buffer local = hub.node.allocate(size);
  const hr::PieceList list = shuffled_list(local, 16 * kib);
  CHECK(finish_alone(owner.channel.read(token, list)) == success);
  CHECK(matches(local, 1));
  fill(local, 2);
  CHECK(finish_alone(owner.channel.write(token, 0, local)) == success);
  CHECK(finish_alone(owner.channel.flush()) == success);
  zero(local);
  CHECK(finish_alone(owner.channel.read(token, 0, local)) == success);
  CHECK(matches(local, 2));
  CHECK(finish_alone(owner.channel.write(token, 1, local)) == hr::Errc::out_of_range);
  fill(local, 3);
  CHECK(finish_alone(owner.channel.write(token, list, {other_tag})) == success);
  CHECK(owner.channel.stats().bytes_copied == hr::WindowToken::Bytes{}.size());
  CHECK(why_not_direct(owner.channel).empty());

  owner.process.thaw();
  owner.process.line().say();
  owner.process.join(hub.node);
}

TEST_CASE("a direct write has landed when it ends") {
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(small);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  hr::Buffer source = link.tx_node.allocate(small);
  for (std::uint64_t seed = 1; seed < 20; ++seed) {
    fill(source, seed);
    REQUIRE(finish_alone(link.tx.write(window.token(), 0, source)) == success);
    REQUIRE(matches(memory, seed));
  }
}

TEST_CASE("raw spans are staged at the initiator, and still need no owner") {
  Link link{backend()};
  Bytes memory(large + 3);
  const hr::Window window = link.expose(std::span{memory}, both_ways, by_nic);
  Bytes local = pattern(memory.size(), 1);
  CHECK(finish_alone(link.tx.write(window.token(), 0, std::span{local})) == success);
  CHECK(matches(memory, 1));
  fill(memory, 2);
  CHECK(finish_alone(link.tx.read(window.token(), 0, std::span{local})) == success);
  CHECK(matches(local, 2));
  CHECK(link.tx.stats().bytes_staged == 2 * memory.size());
  CHECK(contains(fallback_about(link.tx.stats(), "zero copy").value_or(""), "raw span"));
}

TEST_CASE("a direct window of many slices opens exactly those, on a NIC with short queues") {
  constexpr std::size_t slices = 400;  // more than one frame of keys
  constexpr std::size_t slice_size = 100;
  const Spy spy{{.work_requests = 32, .message_size = 8 * kib}};
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(2 * slices * slice_size + 20 * kib);
  std::vector<hr::Slice> exposed;
  exposed.reserve(slices + 1);
  for (std::size_t index = 0; index < slices; ++index)
    exposed.push_back(memory.slice(2 * index * slice_size, slice_size));
  exposed.push_back(memory.slice(2 * slices * slice_size));
  const hr::Window window = link.expose(exposed, both_ways, by_nic);
  REQUIRE(spy.opened_to_peers.size() == exposed.size());
  CHECK(std::ranges::equal(spy.opened_to_peers, exposed, [](auto opened, const hr::Slice& slice) {
    return opened.data() == slice.bytes().data() && opened.size() == slice.size();
  }));

  const hr::Buffer source = filled(link.tx_node, window.token().size(), 1);
  hr::Buffer copy = link.tx_node.allocate(source.size());
  CHECK(finish_alone(link.tx.write(window.token(), 0, source)) == success);
  CHECK(finish_alone(link.tx.read(window.token(), 0, copy)) == success);
  CHECK(matches(copy, 1));
  CHECK(all_zero(memory.slice(slice_size, slice_size)));
  CHECK(spy.excesses == 0);
}

TEST_CASE("a direct list goes in chains, over every initiator queue pair", "[soft]") {
  constexpr std::size_t pieces = 1024;
  soft_verbs::Control& nic = *soft_verbs::control();
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(pieces * 4 * kib);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  hr::Buffer source = filled(link.tx_node, memory.size(), 1);
  const hr::PieceList list = shuffled_list(source, 4 * kib);
  REQUIRE(finish_alone(link.tx.write(window.token(), list)) == success);
  const soft_verbs::Counters before = nic.counters();
  REQUIRE(finish_alone(link.tx.write(window.token(), list)) == success);
  CHECK(nic.counters().registrations == before.registrations);
  CHECK(nic.counters().doorbells - before.doorbells < pieces / 32);
  const auto has_share = [&](const auto& pair) { return pair.writes > pieces / 2; };
  CHECK(std::ranges::count_if(nic.queue_pairs(), has_share) == 2);
  CHECK(matches(memory, 1));
}

TEST_CASE("a direct window is served while either end shapes the channel's traffic") {
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(small);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  hr::Channel& shaper = GENERATE(false, true) ? link.tx : link.rx;
  shaper.set_flow(
      GENERATE(hr::Flow{.max_send_rate = mib}, hr::Flow{.max_receive_rate = mib}, hr::Flow{.weight = 2}));
  link.settle();
  hr::Buffer local = filled(link.tx_node, small, 1);
  hr::Request write = link.tx.write(window.token(), 0, local);
  CHECK(write.wait(a_moment()).error == hr::Errc::timed_out);
  CHECK(link.finish(write).error == success);
  CHECK(contains(why_not_direct(link.tx) + why_not_direct(link.rx), "rate limit"));

  shaper.set_flow({});
  link.settle();
  CHECK(finish_alone(link.tx.read(window.token(), 0, local)) == success);
  CHECK(matches(local, 1));
}

TEST_CASE("a write-only direct window is served, and stats say why") {
  const Spy spy;
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(small);
  const hr::Window window = link.expose(memory, hr::Access::write, by_nic);
  CHECK(spy.opened_to_peers.empty());
  CHECK(link.finish(link.tx.write(window.token(), 0, filled(link.tx_node, small, 1))).error == success);
  CHECK(matches(memory, 1));
  CHECK(contains(why_not_direct(link.rx), "write-only"));
  destroy(link.tx);
  link.poll_until([&] { return link.rx.stats().state == hr::ChannelState::closed; });
  CHECK(contains(why_not_direct(link.rx), "write-only"));
}

TEST_CASE("notices that wait for the owner hold up no direct transfer") {
  constexpr std::size_t count = 200;  // more than a rail has credit for
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(small);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  const hr::Buffer source = filled(link.tx_node, small, 1);
  hr::Buffer copy = link.tx_node.allocate(small);
  const Bytes notice(3 * kib);
  std::vector<hr::Request> writes(count);
  for (hr::Request& write : writes) {
    write = link.tx.write(window.token(), 0, source, {tag, notice});
    REQUIRE(finish_alone(link.tx.read(window.token(), 0, copy)) == success);
  }
  CHECK(matches(copy, 1));
  CHECK_FALSE(writes.back().test());
  CHECK(link.finish_all(writes) == success);
}

TEST_CASE("a flush behind a message waits for the owner, though a direct write does not") {
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(small);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  CHECK(finish_alone(link.tx.write(window.token(), 0, link.tx_node.allocate(small), {tag})) == success);
  hr::Request flush = link.tx.flush();
  CHECK(flush.wait(a_moment()).error == hr::Errc::timed_out);
  CHECK(link.finish(flush).error == success);
  CHECK(finish_alone(link.tx.flush()) == success);
}

TEST_CASE("a flush waits for this end's keys to arrive, though this end uses the peer's direct windows") {
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(small);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  hr::Buffer local = link.tx_node.allocate(small);
  REQUIRE(finish_alone(link.tx.read(window.token(), 0, local)) == success);

  fill(local, 1);
  const hr::Window own = link.tx.expose(local, both_ways, by_nic);
  hr::Request flush = link.tx.flush();
  CHECK(flush.wait(a_moment()).error == hr::Errc::timed_out);
  CHECK(link.finish(flush).error == success);
  CHECK(finish_alone(link.rx.read(own.token(), 0, memory)) == success);
  CHECK(matches(memory, 1));
}

TEST_CASE("the owner's close waits for a direct write that has begun") {
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(4 * large);
  const hr::Window window = link.expose(memory, both_ways, by_nic);
  const Bytes source = pattern(memory.size(), 1);
  hr::Request write = link.tx.write(window.token(), 0, source);
  link.tx_node.poll();
  CHECK(link.finish(link.rx.close()).error == success);
  CHECK(matches(memory, 1));
  CHECK(link.finish(write).error == success);
}

TEST_CASE("an engine's direct window takes lists from another engine, and is revoked") {
  const Backend chosen = backend();
  hr::Engine<hr::Rdma> owner{chosen.options, {.threads = 2}};
  hr::Engine<hr::Rdma> initiator{chosen.options, {.threads = 2}};
  hr::EngineListener listener = owner.listen(chosen.listen);
  hr::EngineChannel channel = initiator.connect(listener.address());
  hr::EngineChannel accepted = listener.accept();
  REQUIRE(channel.ready().wait(patience()).error == success);
  hr::Buffer memory = owner.allocate(4 * large);
  hr::EngineWindow window = owner.expose(memory, both_ways, by_nic);
  const hr::WindowToken token = window.token();
  REQUIRE(accepted.flush().wait(patience()).error == success);

  hr::Buffer local = initiator.allocate(memory.size());
  fill(local, 1);
  const hr::PieceList list = shuffled_list(local, 16 * kib);
  CHECK(channel.write(token, list, {tag}).wait(patience()).error == success);
  CHECK(accepted.recv(tag, hr::Slice{}).wait(patience()).error == success);
  CHECK(matches(memory, 1));
  CHECK_FALSE(fallback_about(accepted.stats(), "direct"));
  CHECK_FALSE(fallback_about(channel.stats(), "direct"));
  window.revoke();
  CHECK(channel.read(token, list).wait(patience()).error == hr::Errc::stale_window);
  CHECK(channel.close().wait(patience()).error == success);
}

}  // namespace
}  // namespace test
