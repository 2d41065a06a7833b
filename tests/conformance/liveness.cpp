// Contract 8: a peer that has died is noticed, and one that is only still is not.
#include "support/catch.hpp"
#include "support/hub.hpp"

namespace test {
namespace {

TEST_CASE("a sender killed halfway fails its own receives within a second, and no others") {
  Hub hub{backend()};
  const auto send_bulk = [](Remote& remote) {
    const Bytes source = pattern(bulk, 1);
    EXPECT_OK(remote.channel.send(tag, std::span{source}).wait(patience()));
    EXPECT_OK(remote.channel.close().wait(patience()));
  };
  // The victim polls only when told, so it cannot finish however the processes are scheduled.
  Peer victim = hub.spawn([](Remote& remote) {
    const Bytes source = pattern(bulk, 1);
    const hr::Request send = remote.channel.send(tag, std::span{source});
    while (remote.parent.hear() == "poll") {
      remote.node.poll();
      remote.parent.say();
    }
  });
  Peer survivor = hub.spawn(send_bulk);

  hr::Pool pool{allocate(hub.node, bulk)};
  hr::Buffer lease = pool.acquire(bulk);
  Bytes idle(small);
  std::array doomed{victim.channel.recv(tag, lease), victim.channel.recv(other_tag, std::span{idle})};
  repeat_until([&] {
    victim.process.line().say("poll");
    victim.process.line().hear(hub.node);
    return touched(lease);
  });
  destroy(lease);
  hr::Buffer whole = allocate(hub.node, bulk);
  hr::Request unharmed = survivor.channel.recv(tag, whole);
  hub.poll_until_touched(whole);

  victim.process.kill();
  const Stopwatch watch;
  for (hr::Request& request : doomed) CHECK(request.wait(patience()).error == hr::Errc::peer_lost);
  CHECK(watch.elapsed() < scaled(1s));
  CHECK(pool.available() == pool.capacity());
  CHECK(victim.channel.recv(tag, pool).wait(patience()).error == hr::Errc::peer_lost);

  const hr::ChannelStats stats = victim.channel.stats();
  CHECK(stats.state == hr::ChannelState::failed);
  CHECK(stats.error == hr::Errc::peer_lost);
  CHECK(contains(stats.reason, stats.peer));
  CHECK(stats.messages_received == 0);

  CHECK(unharmed.wait(patience()).error == success);
  CHECK(matches(whole, 1));
  survivor.process.join(hub.node);
}

TEST_CASE("a peer's death ends every kind of request") {
  Hub hub{backend()};
  Peer peer = hub.spawn([](Remote& remote) {
    hr::Buffer memory = allocate(remote.node, large);
    hr::Window window = remote.channel.expose(memory);
    remote.share(window);
    remote.serve();
  });
  const hr::WindowToken token = peer.token();
  hr::Buffer buffer = allocate(hub.node, large);
  hr::Pool pool{allocate(hub.node, large)};
  hr::Channel& channel = peer.channel;
  peer.process.kill();

  const Stopwatch watch;
  std::array requests{channel.send(tag, buffer),      channel.recv(tag, buffer),
                      channel.recv(tag, pool),        channel.write(token, 0, buffer),
                      channel.read(token, 0, buffer), channel.flush()};
  for (hr::Request& request : requests) CHECK(request.wait(patience()).error == hr::Errc::peer_lost);
  CHECK(watch.elapsed() < scaled(1s));
  CHECK(channel.send(tag, buffer.slice(0, 8)).wait(patience()).error == hr::Errc::peer_lost);
  CHECK(channel.close().wait(patience()).error == hr::Errc::peer_lost);
}

TEST_CASE("close does not claim that a message reached a dead peer") {
  Hub hub{backend()};
  Peer peer = hub.spawn_idle();
  peer.process.kill();
  const Bytes source = pattern(small, 1);
  hr::Request send = peer.channel.send(tag, std::span{source});
  CHECK(peer.channel.close().wait(patience()).error == hr::Errc::peer_lost);
}

TEST_CASE("sends to a frozen peer cancel without its help, and the rest arrive when it thaws") {
  constexpr std::uint64_t count = 20;
  Hub hub{backend()};
  Peer peer = hub.spawn([](Remote& remote) {
    remote.serve();
    Bytes destination(large);
    for (std::uint64_t seed = 1; seed < count; seed += 2) {
      EXPECT_OK(remote.channel.recv(tag, std::span{destination}).wait(patience()));
      EXPECT(matches(destination, seed));
    }
    EXPECT_CODE(remote.channel.recv(tag, std::span{destination}).wait(patience()).error, hr::Errc::closed);
    remote.serve();
  });
  peer.process.freeze();
  std::vector<hr::Request> sends;
  while (sends.size() < count) sends.push_back(peer.channel.send(tag, filled(hub.node, large, sends.size())));
  CHECK_FALSE(hub.node.wait_any(sends, a_moment()).has_value());

  const Stopwatch watch;
  for (std::size_t index = 0; index < count; index += 2) {
    CHECK(sends[index].cancel().error == hr::Errc::cancelled);
  }
  CHECK(watch.elapsed() < scaled(1s));

  peer.process.thaw();
  peer.process.line().say();
  CHECK(peer.channel.close().wait(patience()).error == success);
  for (std::size_t index = 0; index < count; ++index) {
    CHECK(sends[index].wait(0s).error == (index % 2 == 0 ? make_error_code(hr::Errc::cancelled) : success));
  }
  peer.process.line().say();
  peer.process.join();
}

TEST_CASE("a peer that is frozen mid-transfer for longer than host_timeout is alive") {
  Backend chosen = backend();
  chosen.options.host_timeout = scaled(2s);
  Hub hub{chosen};
  Peer peer = hub.spawn([](Remote& remote) {
    Bytes destination(bulk);
    hr::Request receive = remote.channel.recv(tag, std::span{destination});
    repeat_until([&] { return receive.test() || touched(destination); });
    remote.parent.say("begun");
    remote.parent.hear();
    EXPECT_OK(receive.wait(patience()));
    EXPECT(matches(destination, 1));
    give_echo(remote.node, remote.channel);
    remote.serve();
  });
  const Bytes source = pattern(bulk, 1);
  hr::Request send = peer.channel.send(tag, std::span{source});
  peer.process.line().hear(hub.node);
  peer.process.freeze();

  Bytes idle(small);
  CHECK(peer.channel.recv(tag, std::span{idle}).wait(scaled(3200ms)).error == hr::Errc::timed_out);
  peer.process.thaw();
  peer.process.line().say();
  CHECK(send.wait(patience()).error == success);
  CHECK_NOTHROW(ask_echo(hub.node, peer.channel));
}

TEST_CASE("a restarted peer refuses old tokens, and takes a new channel on the same port") {
  const Backend chosen = backend();
  hr::AnyNode node = chosen.node();
  Bytes memory(small);  // each child has it at the same address
  const auto start = [&](const std::string& address) {
    return Child{[&](const Line& parent) {
      hr::AnyNode own = chosen.node();
      hr::Listener listener = own.listen(address);
      parent.say(listener.address());
      Remote remote{.node = std::move(own), .channel = accept_from(listener), .parent = parent};
      hr::Window window = remote.channel.expose(std::span{memory});
      remote.share(window);
      remote.serve();
      EXPECT(matches(std::span{memory}.first(8), 2) && all_zero(std::span{memory}.subspan(8)));
    }};
  };
  Child first_life = start(chosen.listen);
  const std::string address = first_life.line().hear();
  Peer before{.process = std::move(first_life), .channel = node.connect(address)};
  const hr::WindowToken old_token = before.token();
  before.process.kill();

  Child second_life = start(address);
  REQUIRE(second_life.line().hear() == address);
  Peer after{.process = std::move(second_life), .channel = node.connect(address)};
  const hr::WindowToken new_token = after.token();
  const Bytes stale = pattern(small, 1);
  const Bytes fresh = pattern(8, 2);
  CHECK(before.channel.write(old_token, 0, std::span{stale}).wait(patience()).error == hr::Errc::peer_lost);
  CHECK(after.channel.write(old_token, 0, std::span{stale}).wait(patience()).error == hr::Errc::stale_window);
  CHECK(after.channel.write(new_token, 0, std::span{fresh}).wait(patience()).error == success);
  after.process.line().say();
  after.process.join();
}

}  // namespace
}  // namespace test
