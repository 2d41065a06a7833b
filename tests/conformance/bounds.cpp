// Contracts 6 and 9: memory, descriptors and allocations stay bounded, whatever the peers send.
#include "conformance/harness/allocations.hpp"
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/process.hpp"

namespace test {
namespace {

Backend little_credit() {
  Backend chosen = backend();
  chosen.options.max_unread_bytes = 64 * kib;
  return chosen;
}

std::size_t count_ended(std::span<hr::Request> requests) {
  return static_cast<std::size_t>(std::ranges::count_if(requests, [](hr::Request& r) { return r.test(); }));
}

TEST_CASE("an unread tag makes its senders wait, and blocks nothing else") {
  constexpr std::size_t count = 500;
  Link link{little_credit()};
  std::vector<Bytes> sources;
  std::vector<hr::Request> sends;
  for (std::size_t seed = 0; seed < count; ++seed) {
    sources.push_back(pattern(small, seed));
    sends.push_back(link.tx.send(tag, std::span{sources.back()}));
  }
  link.settle();
  CHECK(count_ended(sends) <= 64);
  CHECK(link.carries(small));
  CHECK(link.carries(large));
  hr::Buffer memory = allocate(link.rx_node, small);
  hr::Window window = link.expose(memory);
  CHECK(link.finish(link.tx.write(window.token(), 0, std::span{sources[0]})).error == success);

  Bytes destination(small);
  for (std::size_t seed = 0; seed < count; ++seed) {
    EXPECT_OK(link.finish(link.rx.recv(tag, std::span{destination})));
    EXPECT(matches(destination, seed));
  }
  CHECK(link.finish_all(sends) == success);

  // The credit has come back: a small send again needs no receive.
  link.settle();
  CHECK(link.finish(link.tx.send(tag, std::span{destination})).error == success);
}

TEST_CASE("empty messages cannot pile up without limit") {
  Link link{little_credit()};
  std::vector<hr::Request> sends(20'000);
  for (hr::Request& send : sends) send = link.tx.send(tag, std::span<const std::byte>{});
  link.settle();
  CHECK(count_ended(sends) < sends.size() / 2);
}

TEST_CASE("past max_announcements a send says so, and the rest are unharmed") {
  constexpr std::size_t cap = 8;
  Backend chosen = backend();
  chosen.options.max_announcements = cap;
  Link link{chosen};
  const hr::Buffer source = filled(link.tx_node, large, 1);
  hr::Buffer destination = allocate(link.rx_node, large);
  for (int round = 0; round < 3; ++round) {
    std::vector<hr::Request> sends(cap);
    for (hr::Request& send : sends) send = link.tx.send(tag, source);
    CHECK(link.finish(link.tx.send(tag, source)).error == hr::Errc::too_many_announcements);

    // A place comes back by a cancel as well as by a receive.
    CHECK(sends.back().cancel().error == hr::Errc::cancelled);
    sends.pop_back();
    for (std::size_t count = 0; count < sends.size(); ++count) {
      EXPECT_OK(link.finish(link.rx.recv(tag, destination)));
    }
    CHECK(link.finish_all(sends) == success);
    link.settle();
  }
}

TEST_CASE("four senders that flood an idle receiver keep it in budget, and lose nothing") {
  constexpr std::size_t size = 8 * kib;
  const std::size_t count = 3000 / backend().shrink;  // 94 MiB from the four, against a budget of 16
  Backend chosen = backend();
  chosen.options.max_unread_bytes = 4 * mib;
  Hub hub{chosen};
  std::vector<Peer> peers;
  while (peers.size() < 4) {
    peers.push_back(hub.spawn([&](Remote& remote) {
      remote.serve();
      hr::Buffer source = allocate(remote.node, count * size);
      std::vector<hr::Request> sends;
      for (std::size_t seed = 0; seed < count; ++seed) {
        fill(source.slice(seed * size, size), seed);
        sends.push_back(remote.channel.send(tag, source.slice(seed * size, size)));
      }
      // This follows the whole flood, so the receiver has seen it all when this ends.
      EXPECT_OK(remote.channel.send(other_tag, source.slice(0, 0)).wait(patience()));
      EXPECT_OK(remote.channel.close().wait(patience()));
      for (hr::Request& send : sends) EXPECT_OK(send.wait(0s));
    }));
  }
  const std::size_t before = status_bytes("VmRSS");
  Bytes destination(size);
  for (const Peer& peer : peers) peer.process.line().say();
  for (Peer& peer : peers) EXPECT_OK(peer.channel.recv(other_tag, std::span{destination}).wait(patience()));
  // Beyond the budget there are the transports' own buffers, the announcements, and a sanitizer's share.
  CHECK(status_bytes("VmRSS") < before + 48 * mib);

  for (Peer& peer : peers) {
    Bytes all(count * size);
    std::vector<hr::Request> receives;
    receives.reserve(count);
    for (std::size_t seed = 0; seed < count; ++seed) {
      receives.push_back(peer.channel.recv(tag, std::span{all}.subspan(seed * size, size)));
    }
    for (std::size_t seed = 0; seed < count; ++seed) {
      EXPECT_OK(receives[seed].wait(patience()));
      EXPECT(matches(std::span{all}.subspan(seed * size, size), seed));
    }
    CHECK_NOTHROW(peer.process.join(hub.node));
  }
}

TEST_CASE("10,000 held batches take no descriptors, and a full pool is an error") {
  check_in_child([] {
    const std::size_t count = 10'000 / backend().shrink;
    constexpr std::size_t size = 256;
    limit_descriptors(64);
    Link link{backend()};
    hr::Pool tx_pool{allocate(link.tx_node, large)};
    hr::Pool rx_pool{allocate(link.rx_node, count * size)};
    const auto pass = [&](std::size_t seed) {
      hr::Buffer batch = tx_pool.acquire(size);
      fill(batch, seed);
      hr::Request send = link.tx.send(tag, batch);
      return link.finish(link.rx.recv(tag, rx_pool));
    };
    const std::size_t before = open_descriptors().size();
    std::vector<hr::Buffer> held;
    while (held.size() < count) held.push_back(pass(held.size()).buffer);
    EXPECT(open_descriptors().size() == before);
    EXPECT_CODE(pass(0).error, hr::Errc::pool_exhausted);
    for (std::size_t seed = 0; seed < count; ++seed) {
      EXPECT(held[seed].size() == size && matches(held[seed], seed));
    }
  });
}

TEST_CASE("nodes and channels that come and go leave no descriptors") {
  const std::size_t at_start = open_descriptors().size();
  {
    Link link{backend()};
    const auto replace_channel = [&] {
      link.tx = link.tx_node.connect(link.listener.address());
      link.rx = link.accept();
      EXPECT(link.carries(64 * kib));
    };
    replace_channel();
    link.settle();
    const std::size_t with_one = open_descriptors().size();
    for (std::size_t round = 0; round < 30 / backend().shrink; ++round) replace_channel();
    link.settle();
    CHECK(open_descriptors().size() == with_one);
  }
  CHECK(open_descriptors().size() == at_start);
}

TEST_CASE("an ended request keeps the storage of a few pieces, and gives back that of many") {
  Link link{backend()};
  link.settle();
  Bytes bytes(2000);
  const auto allocates_again = [&](std::size_t count) {
    std::vector<hr::Slice> pieces;
    pieces.reserve(count);
    for (std::size_t index = 0; index < count; ++index)
      pieces.emplace_back(std::span{bytes}.subspan(2 * index, 1));
    EXPECT_CODE(link.rx.recv(tag, pieces).cancel().error, hr::Errc::cancelled);
    const std::size_t before = allocations();
    const hr::Request receive = link.rx.recv(tag, pieces);
    return allocations() != before;
  };
  CHECK_FALSE(allocates_again(32));
  CHECK(allocates_again(1000));
}

TEST_CASE("the steady state allocates nothing") {
  const std::size_t size = GENERATE(as<std::size_t>{}, 8U, small, 256 * kib);
  CAPTURE(size);
  Link link{backend()};
  const hr::Buffer source = filled(link.tx_node, size, 1);
  hr::Buffer echo = allocate(link.tx_node, size);
  hr::Buffer destination = allocate(link.rx_node, size);
  hr::Pool pool{allocate(link.rx_node, large)};
  hr::Window window = link.expose(destination);
  const hr::WindowToken token = window.token();
  std::uint64_t next_tag = 0;

  // Two polls may be too few for a GPU's copy, and the first unexpected message must not come after the
  // warm-up.
  hr::Request first_unexpected = link.tx.send(tag, source);
  link.settle();
  EXPECT_OK(link.finish(link.rx.recv(hr::any_tag, pool)));
  EXPECT_OK(link.finish(first_unexpected));

  const auto run = [&, rounds = 300 / backend().shrink] {
    const std::size_t before = allocations();
    for (std::size_t round = 0; round < rounds; ++round) {
      const hr::Tag fresh{next_tag++};
      std::array expected{link.rx.recv(fresh, destination), link.tx.send(fresh, source)};
      EXPECT_CODE(link.finish_all(expected), success);

      hr::Request unexpected = link.tx.send(fresh, {source.slice(0, 3), source.slice(3)});
      link.poll();
      link.poll();
      EXPECT_OK(link.finish(link.rx.recv(hr::any_tag, pool)));
      EXPECT_OK(link.finish(unexpected));

      EXPECT_OK(link.finish(link.tx.write(token, 0, source)));
      EXPECT_OK(link.finish(link.tx.read(token, 0, echo)));
      EXPECT_OK(link.finish(link.tx.flush()));
    }
    return allocations() - before;
  };
#ifdef HEADRACE_SANITIZED
  if (backend().has_providers || backend().registers_chunks) return;  // here the counter sees malloc too
#endif
  CHECK(run() > 0);  // warming up allocates, which shows that the counter works
  // A rail's queues and staging grow when it is first used, which with several rails may come late, and at
  // its worst loss so far. An allocation for each message would never stop.
  const bool late_warm_up = backend().rails.size() > 1 || backend().loses_full_frames;
  std::size_t allocated = run();
  for (int again = 0; late_warm_up && allocated != 0 && again < 10; ++again) allocated = run();
  CHECK(allocated == 0);
}

}  // namespace
}  // namespace test
