// The pipeline between the network and device memory.
#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

constexpr std::size_t staging_size = 4 * mib;  // for each rail and direction

// Roughly how much of a pattern has landed in zeroed host memory.
std::size_t landed(const Bytes& bytes) {
  constexpr std::size_t stride = 4 * kib;
  std::size_t total = 0;
  for (std::size_t offset = 0; offset < bytes.size(); offset += stride) {
    total += bytes[offset] != std::byte{0} ? stride : 0;
  }
  return total;
}

TEST_CASE("stats name the staged route, its reason and its bytes, at the device's end only") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    Link link{chosen};
    hr::Buffer device = link.tx_node.allocate(large, gpu);
    hr::Buffer host = link.rx_node.allocate(large);
    EXPECT(link.tx.stats().gpu_routes.empty());
    pass(link, device, host, 1);
    pass(link, device.slice(0, small), host.slice(0, small), 2);
    std::array back{link.rx.send(tag, host.slice(0, large / 2)), link.tx.recv(tag, device)};
    EXPECT_CODE(link.finish_all(back), success);

    const RouteUse staged = use_of(link.tx, hr::GpuRoute::staged);
    EXPECT(staged.sent == large + small && staged.received == large / 2 && !staged.reasons.empty());
    EXPECT(link.rx.stats().gpu_routes.empty());
  });
}

TEST_CASE("staging memory is made at first use, and is the same for any size", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    Link link{chosen};
    hr::Buffer source = filled(link.tx_node, 48 * mib, 1, gpu);
    hr::Buffer destination = link.rx_node.allocate(source.size(), gpu);
    EXPECT(link.carries(large));
    EXPECT(counters().registered_bytes == 0);

    const std::size_t pageable = counters().pageable_bytes;
    for (const std::size_t size : {large, source.size()}) {
      std::array requests{link.tx.send(tag, source.slice(0, size)), link.rx.recv(tag, destination)};
      EXPECT_CODE(link.finish_all(requests), success);
      EXPECT(counters().registered_bytes == 2 * staging_size && counters().registrations == 2);
    }
    EXPECT(counters().pageable_bytes == pageable && counters().allocations == 2);
    EXPECT(matches(destination, 1));
  });
}

TEST_CASE("the network fills further slots while the first is copied to the device", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    Link link{chosen};
    const Bytes source = pattern(4 * staging_size, 1);
    hr::Buffer destination = link.rx_node.allocate(source.size(), gpu);
    control().copies_held = true;
    std::array requests{link.tx.send(tag, std::span{source}), link.rx.recv(tag, destination)};
    link.poll_until([&] { return counters().pending_copies > 1; });
    link.settle();
    EXPECT(!touched(destination) && !requests[1].test());

    control().copies_held = false;
    EXPECT_CODE(link.finish_all(requests), success);
    EXPECT(matches(destination, 1));
  });
}

TEST_CASE("the network drains slots while the next is copied from the device", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    Link link{chosen};
    const hr::Buffer source = filled(link.tx_node, bulk / 2, 1, gpu);
    Bytes destination(source.size());
    std::array requests{link.tx.send(tag, source), link.rx.recv(tag, std::span{destination})};
    link.poll_until([&] { return counters().pending_copies > 0; });
    // The receiver stands still, so the slots fill up.
    repeat_until([&] { return !link.tx_node.poll(a_moment()) && counters().pending_copies == 0; });

    control().copies_held = true;
    const std::size_t before = landed(destination);
    // A slot is refilled only once it has drained, and the first refill never ends.
    link.poll_until([&] { return counters().pending_copies > 1 && landed(destination) > before; });
    EXPECT(!requests[0].test());

    control().copies_held = false;
    EXPECT_CODE(link.finish_all(requests), success);
    EXPECT(matches(destination, 1));
  });
}

TEST_CASE("a receive or a write ends only when its last copy has", "[stand-in]") {
  const Backend chosen = each_backend();
  const bool writing = GENERATE(false, true);
  CAPTURE(writing);
  check_with_driver([&] {
    Link link{chosen};
    const Bytes source = pattern(large, 1);
    hr::Buffer destination = link.rx_node.allocate(large, gpu);
    const hr::Window window = link.rx.expose(destination);
    control().copies_held = true;
    const hr::Request send = writing ? hr::Request{} : link.tx.send(tag, std::span{source});
    hr::Request request =
        writing ? link.tx.write(window.token(), 0, std::span{source}) : link.rx.recv(tag, destination);
    link.poll_until([&] { return counters().pending_copies > 0; });
    link.settle();
    EXPECT(!request.test());

    control().copies_held = false;
    EXPECT_OK(link.finish(request));
    EXPECT(matches(destination, 1));
  });
}

TEST_CASE("a frozen peer does not hold up another channel's staging") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    constexpr std::size_t size = 8 * staging_size;
    const auto receive_when_told = [](Remote& remote) {
      Bytes destination(size);
      hr::Request receive = remote.channel.recv(tag, std::span{destination});
      repeat_until([&] { return receive.test() || touched(destination); });
      remote.parent.say("begun");
      remote.parent.hear();
      EXPECT_OK(receive.wait(patience()));
      EXPECT(matches(destination, 1));
      remote.serve();
    };
    Hub hub{chosen};
    std::array peers{hub.spawn(receive_when_told), hub.spawn(receive_when_told)};
    const hr::Buffer source = filled(hub.node, size, 1, gpu);
    hr::Request stuck = peers[0].channel.send(tag, source);
    peers[0].process.line().hear(hub.node);
    peers[0].process.freeze();
    EXPECT_CODE(stuck.wait(a_moment()).error, hr::Errc::timed_out);

    hr::Request free = peers[1].channel.send(tag, source);
    peers[1].process.line().hear(hub.node);
    peers[1].process.line().say();
    EXPECT_OK(free.wait(patience()));

    peers[0].process.thaw();
    peers[0].process.line().say();
    EXPECT_OK(stuck.wait(patience()));
    for (Peer& peer : peers) {
      peer.process.line().say();
      peer.process.join(hub.node);
    }
  });
}

TEST_CASE("however a transfer is given up, no copy is left running", "[stand-in]") {
  enum class Ending : std::uint8_t { cancel, channel, node, peer };
  Backend chosen = each_backend();
  const Ending ending = GENERATE(Ending::cancel, Ending::channel, Ending::node, Ending::peer);
  const bool sending = GENERATE(false, true);
  CAPTURE(ending, sending);
  chosen.options.cancel_grace = 1ms;
  check_with_driver([&] {
    Link link{chosen};
    hr::Buffer device = link.tx_node.allocate(4 * staging_size, gpu);
    hr::Buffer host = link.rx_node.allocate(device.size());
    control().copies_held = true;
    hr::Request own = sending ? link.tx.send(tag, device) : link.tx.recv(tag, device);
    const hr::Request peers = sending ? link.rx.recv(tag, host) : link.rx.send(tag, host);
    link.poll_until([&] { return counters().pending_copies > 0; });

    switch (ending) {
      case Ending::cancel: own.cancel(); break;
      case Ending::channel: destroy(link.tx); break;
      case Ending::node: destroy(link.tx_node); break;
      case Ending::peer:
        destroy(link.rx);
        control().copies_held = false;
        break;
    }
    EXPECT(own.wait(patience()).error);
    EXPECT(own.test() && counters().pending_copies == 0);
  });
}

TEST_CASE("a message arrives although its sender exits while the copies are under way", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    constexpr std::size_t size = 256 * kib;
    Hub hub{chosen};
    Peer peer = hub.spawn([](Remote& remote) {
      const Bytes source = pattern(size, 1);
      EXPECT_OK(remote.channel.send(tag, std::span{source}).wait(patience()));
      remote.node.poll();
    });
    hr::Buffer destination = hub.node.allocate(size, gpu);
    control().copies_held = true;
    hr::Request receive = peer.channel.recv(tag, destination);
    peer.process.join(hub.node);
    receive.wait(a_moment());

    control().copies_held = false;
    EXPECT_OK(receive.wait(patience()));
    EXPECT(matches(destination, 1));
  });
}

}  // namespace
}  // namespace test
