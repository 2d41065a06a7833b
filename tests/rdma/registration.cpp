// What is registered, how often, and what happens when it cannot be.
#include <sys/resource.h>

#include "rdma/harness/exchange.hpp"
#include "rdma/harness/read_only.hpp"
#include "rdma/harness/site.hpp"
#include "rdma/harness/spy.hpp"
#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/process.hpp"
#include "verbs/control.hpp"

namespace test {
namespace {

void expect_memlock_advice(const std::string& text, const std::string& limit, const std::string& need) {
  const bool complete =
      contains(text, "memlock limit is " + limit) && contains(text, need) && contains(text, "ulimit -l");
  expect(complete, text.c_str(), __FILE__, __LINE__);
}

TEST_CASE("buffers and adopted memory are registered once, and never copied") {
  constexpr std::size_t size = 256 * kib;
  const bool adopted = GENERATE(false, true);
  CAPTURE(adopted);
  const Spy spy;
  Link link{backend()};
  Bytes here(size);
  Bytes there(size);
  hr::Buffer source = adopted ? link.tx_node.adopt(here) : link.tx_node.allocate(size);
  hr::Buffer destination = adopted ? link.rx_node.adopt(there) : link.rx_node.allocate(size);
  const std::size_t before = spy.registered.size();

  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    pass_buffer(link, source, destination, seed);
    hr::Window window = link.rx.expose(destination);
    EXPECT_OK(link.finish(link.tx.write(window.token(), seed, source.slice(seed))));
    EXPECT_OK(link.finish(link.tx.read(window.token(), seed, source.slice(seed))));
  }
  // A device with no memory windows also registers each chunk while it is exposed.
  const bool windows = !fallback_about(link.tx.stats(), "memory windows");
  CHECK(spy.registered.size() - before == 2 + (windows ? 0 : spy.opened_to_peers.size()));
  CHECK(link.tx.stats().bytes_copied == 0);
  CHECK(link.rx.stats().bytes_copied == 0);
}

TEST_CASE("for trusted peers nothing is registered or bound in steady state, on any channel") {
  const bool windows = GENERATE(true, false);
  CAPTURE(windows);
  Backend chosen = backend();
  chosen.options.rdma.trusted_peers = true;
  const Spy spy{{.memory_windows = windows}};
  Link link{chosen};
  hr::Buffer source = link.tx_node.allocate(large / 4);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  pass_buffer(link, source, destination, 1);

  const hr::Channel first_tx = std::exchange(link.tx, link.tx_node.connect(link.listener.address()));
  const hr::Channel first_rx = std::exchange(link.rx, link.accept());
  REQUIRE(link.carries(large / 4));
  const std::size_t before = spy.registered.size();
  for (std::uint64_t seed = 2; seed < 5; ++seed) {
    pass_buffer(link, source, destination, seed);
    pass_pieces(link, pieces_of(source, 4 * kib, 8 * kib), pieces_of(destination, 8 * kib, 16 * kib));
    CHECK(link.carries(large / 4));
  }
  CHECK(spy.registered.size() == before);
  CHECK(spy.binds == 0);
  CHECK(contains(link.tx.stats().rails.at(0).detail, "trusted peers"));
  CHECK_FALSE(fallback_about(link.tx.stats(), "memory windows"));
}

TEST_CASE("read-only memory is sent without staging, alone or in a list with other memory") {
  const bool windows = GENERATE(true, false);
  const bool trusted = GENERATE(false, true);
  CAPTURE(windows, trusted);
  const ReadOnlyMemory memory{large + 4 * kib, 1};
  Backend chosen = backend();
  chosen.options.rdma.trusted_peers = trusted;
  const Spy spy{{.memory_windows = windows}};
  Link link{chosen};
  hr::Buffer source = link.tx_node.adopt(memory.bytes());
  hr::Buffer writable = filled(link.tx_node, 8 * kib, 2);
  hr::Buffer destination = link.rx_node.allocate(source.size());
  pass_pieces(link, {source}, {destination});
  pass_pieces(link, {source.slice(1, 8 * kib), writable, source.slice(16 * kib, 8 * kib)},
              {destination.slice(0, 24 * kib)});
  CHECK(link.tx.stats().bytes_staged == 0);
}

TEST_CASE("a pool is registered once for all its leases") {
  const Spy spy;
  Link link{backend()};
  hr::Buffer memory = link.rx_node.allocate(large);
  const std::span<const std::byte> whole = memory.bytes();
  hr::Pool pool{std::move(memory)};
  std::vector<hr::Buffer> leases;
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    hr::Request send = link.tx.send(tag, filled(link.tx_node, large / 8, seed));
    leases.push_back(link.finish(link.rx.recv(tag, pool)).buffer);
    EXPECT_OK(link.finish(send));
    CHECK(matches(leases.back().bytes(), seed));
  }
  CHECK(spy.registrations_touching(whole) == 1);
  CHECK(link.rx.stats().bytes_copied == 0);
}

TEST_CASE("a raw span is never registered, and each of its bytes counts as staged") {
  const Spy spy;
  Link link{backend()};
  const Bytes source = pattern(large + 1, 1);
  Bytes destination(source.size());
  std::array requests{link.tx.send(tag, std::span{source}), link.rx.recv(tag, std::span{destination})};
  REQUIRE(link.finish_all(requests) == success);
  CHECK(matches(destination, 1));
  CHECK(spy.registrations_touching(source) == 0);
  CHECK(spy.registrations_touching(destination) == 0);
  for (const hr::ChannelStats& stats : {link.tx.stats(), link.rx.stats()}) {
    CHECK(stats.bytes_staged == source.size());
    CHECK(stats.bytes_copied == source.size());
    CHECK(fallback_about(stats, "raw span").has_value());
  }
}

TEST_CASE("a memlock limit too low for a rail names the limit, the need and the remedy") {
  check_in_child([] {
    limit_locked_memory(256 * kib);
    Hub hub{backend()};
    hr::Channel channel = hub.node.connect(hub.listener.address());
    EXPECT_CODE(channel.ready().wait(patience()).error, hr::Errc::no_transport);
    expect_memlock_advice(channel.stats().reason, "256 KiB", " KiB: ");

    Link fallen_back{rdma_tcp_backend()};
    EXPECT(fallen_back.carries(large));
    EXPECT(fallen_back.tx.stats().rails.at(0).transport == "tcp");
    expect_memlock_advice(fallback_about(fallen_back.tx.stats(), "rdma").value_or(""), "256 KiB", " KiB: ");
  });
}

TEST_CASE("a buffer past the memlock limit is staged, and stats name the limit, the need and the remedy") {
  const bool windows = GENERATE(true, false);
  CAPTURE(windows);
  check_in_child([&] {
    limit_locked_memory(4 * mib);
    const Spy spy{{.memory_windows = windows}};
    Link link{backend()};
    hr::Buffer source = link.tx_node.allocate(5 * mib);
    hr::Buffer destination = link.rx_node.allocate(5 * mib);
    pass_buffer(link, source, destination, 1);
    const auto expect_staged = [&](const hr::ChannelStats& stats) {
      EXPECT(stats.bytes_staged == source.size());
      expect_memlock_advice(fallback_about(stats, "zero copy").value_or(""), "4 MiB", "5 MiB");
    };
    expect_staged(link.rx.stats());
    if (!fallback_about(link.tx.stats(), "memory windows")) return expect_staged(link.tx.stats());
    // Without them a sender registers only the chunks in flight, and those fit.
    EXPECT(link.tx.stats().bytes_copied == 0);
    EXPECT(!fallback_about(link.tx.stats(), "zero copy"));
  });
}

TEST_CASE("with the memlock limit full to the last page, payload is staged until there is room") {
  check_in_child([] {
    limit_locked_memory(2 * mib);
    Link link{backend()};
    const auto pass = [&](hr::Buffer& source, hr::Buffer& destination) {
      const std::uint64_t before = link.rx.stats().bytes_staged;
      pass_buffer(link, source, destination, link.rx.stats().messages_received);
      return link.rx.stats().bytes_staged - before;
    };
    std::vector<hr::Buffer> held;
    do {
      EXPECT(held.size() < 256);
      held.push_back(link.tx_node.allocate(8 * kib));
      held.push_back(link.rx_node.allocate(8 * kib));
    } while (pass(held[held.size() - 2], held.back()) == 0);

    held.erase(held.begin(), held.end() - 2);
    repeat_until([&] { return pass(held[0], held[1]) == 0; });
  });
}

TEST_CASE("without memory windows, a raw span is exposed in pieces that fit the memlock limit") {
  check_in_child([] {
    limit_locked_memory(8 * mib);
    const Spy spy{{.memory_windows = false}};
    Link link{backend()};
    soft_verbs::Control* const soft = soft_verbs::control();
    const std::size_t pinned = soft != nullptr ? soft->counters().pinned_bytes : status_bytes("VmPin");
    const rlimit tight{.rlim_cur = pinned + 24 * kib, .rlim_max = 8 * mib};
    checked(::setrlimit(RLIMIT_MEMLOCK, &tight), "setrlimit");
    EXPECT(link.carries(256 * kib));
  });
}

}  // namespace
}  // namespace test
