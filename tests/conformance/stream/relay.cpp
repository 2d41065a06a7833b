// Transfers through a relay that forwards, holds, slows or resets the byte stream.
#include "support/relay.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

Backend hasty() {
  Backend chosen = backend();
  chosen.options.cancel_grace = scaled(10ms);
  return chosen;
}

TEST_CASE("through a forwarded port, rails go to the address that was dialled") {
  Relay relay;
  Link link{backend(), &relay};
  CHECK(link.carries(large));
  CHECK(relay.forwarded() >= large);
  for (const auto& rail : link.tx.stats().rails) CHECK(rail.address == relay.address());
}

TEST_CASE("a handshake and frames that arrive a byte at a time are put together") {
  Relay relay;
  relay.trickle(1);
  Link link{backend(), &relay};
  CHECK(link.carries(100));
  relay.trickle(13);
  CHECK(link.carries(40 * kib));
  CHECK(link.finish(link.tx.close()).error == success);
}

TEST_CASE("with a tiny send buffer and a slow reader, 1,000 messages arrive whole and in order") {
  constexpr std::size_t count = 1000;
  const auto size_of = [](std::size_t index) { return index % 100 == 7 ? 70 * kib : index * 37 % 3000; };
  Relay relay;
  Link link{backend(), &relay};
  REQUIRE(set_send_buffers(relay.address(), 4096) > 0);
  relay.trickle(3001);

  std::vector<Bytes> sources;
  std::vector<hr::Request> sends;
  for (std::size_t index = 0; index < count; ++index) {
    sources.push_back(pattern(size_of(index), index));
    sends.push_back(link.tx.send(hr::Tag{index}, std::span{sources.back()}));
  }
  Bytes destination(70 * kib);
  for (std::size_t index = 0; index < count; ++index) {
    const hr::Result got = link.finish(link.rx.recv(hr::any_tag, std::span{destination}));
    EXPECT_OK(got);
    EXPECT(got.tag == hr::Tag{index} && got.size == size_of(index));
    EXPECT(matches(std::span{destination}.first(got.size), index));
  }
  CHECK(link.finish_all(sends) == success);
}

TEST_CASE("a clean close is no failure at the peer when the set-up socket lags behind the rail") {
  Relay relay;
  Link link{backend(), &relay};
  REQUIRE(link.carries());
  relay.hold_first(true);
  REQUIRE(link.finish(link.tx.close()).error == success);
  const Stopwatch watch;
  link.poll_until([&] { return watch.elapsed() > 700ms; });
  relay.hold_first(false);
  CHECK(link.finish(link.rx.close()).error == success);
  CHECK(link.rx.stats().state == hr::ChannelState::closed);
}

TEST_CASE("flush and close wait while the bytes are held on the way") {
  const bool closing = GENERATE(false, true);
  Relay relay;
  Link link{backend(), &relay};
  relay.hold_after(0);
  const Bytes source = pattern(small, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  hr::Request done = closing ? link.tx.close() : link.tx.flush();
  link.settle();
  CHECK_FALSE(done.test());
  relay.release();
  CHECK(link.finish(done).error == success);
}

TEST_CASE("a lease whose receive timed out is not written when the held bytes come") {
  Relay relay;
  Link link{hasty(), &relay};
  hr::Pool pool{allocate(link.rx_node, large)};
  const hr::Buffer source = filled(link.tx_node, large, 1);
  relay.hold_after(large / 2);
  hr::Request send = link.tx.send(tag, source);
  hr::Request receive = link.rx.recv(tag, pool);
  link.poll_until([&] { return relay.holding(); });
  link.settle();
  CHECK(pool.available() == 0);

  const hr::Result abandoned = std::move(receive).wait(1ms);
  CHECK(abandoned.error != success);
  hr::Buffer again = pool.acquire(large);
  fill(again, 2);
  relay.release();
  link.settle();
  CHECK(matches(again, 2));
}

TEST_CASE("a source overwritten the moment its send ends, however it ends, is never delivered so") {
  enum class Ending : std::uint8_t { sent, cancelled, reset };
  const Ending ending = GENERATE(Ending::sent, Ending::cancelled, Ending::reset);
  const std::size_t held_at = GENERATE(100 * kib, 5 * large / 2);
  CAPTURE(ending, held_at);
  constexpr std::size_t count = 24;
  Relay relay;
  Link link{hasty(), &relay};
  hr::Pool pool{allocate(link.tx_node, count * large)};
  std::vector<hr::Buffer> sources;
  std::vector<Bytes> destinations(count, Bytes(large));
  std::vector<hr::Request> sends;
  std::vector<hr::Request> receives;
  for (std::size_t index = 0; index < count; ++index) {
    sources.push_back(pool.acquire(large));
    fill(sources.back(), index);
    sends.push_back(link.tx.send(tag, sources.back()));
    receives.push_back(link.rx.recv(tag, std::span{destinations[index]}));
  }
  const auto overwrite_ended = [&] {
    for (std::size_t index = 0; index < count; ++index) {
      if (sources[index].size() == 0 || !sends[index].test()) continue;
      zero(sources[index]);
      sources[index] = hr::Buffer{};
    }
    return pool.available() == pool.capacity();
  };
  relay.hold_after(held_at);
  link.poll_until([&] { return overwrite_ended() || relay.holding(); });
  link.settle();
  overwrite_ended();

  if (ending == Ending::reset) relay.reset();
  if (ending == Ending::cancelled) {
    for (hr::Request& send : sends) send.cancel();
    overwrite_ended();
    destroy(link.tx);
  }
  relay.release();
  link.poll_until(overwrite_ended);

  std::size_t delivered = 0;
  for (std::size_t index = 0; index < count; ++index) {
    if (link.finish(receives[index]).error) continue;
    CHECK(matches(destinations[index], index));
    ++delivered;
  }
  CHECK((delivered == count) == (ending == Ending::sent));
}

TEST_CASE("a damaged stream gives protocol_violation, and delivers nothing") {
  Relay relay;
  Link link{backend(), &relay};
  link.settle();
  Bytes destination(small);
  hr::Request receive = link.rx.recv(hr::any_tag, std::span{destination});
  relay.garble();
  const Bytes source = pattern(small, 1);
  hr::Request send = link.tx.send(tag, std::span{source});
  CHECK(link.finish(receive).error == hr::Errc::protocol_violation);
  CHECK(all_zero(destination));
}

TEST_CASE("a reset connection gives peer_lost at both ends") {
  Relay relay;
  Link link{backend(), &relay};
  Bytes bytes(small);
  std::array receives{link.tx.recv(tag, std::span{bytes}), link.rx.recv(tag, std::span{bytes})};
  relay.reset();
  for (hr::Request& receive : receives) CHECK(link.finish(receive).error == hr::Errc::peer_lost);
}

}  // namespace
}  // namespace test
