// Small messages and small pieces: no poll waits for a GPU, and many copies share a driver call.
#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

TEST_CASE("no poll waits for the copy of a small message, write or read", "[stand-in]") {
  enum class Call : std::uint8_t { send, receive, late_receive, write_from, write_to, read_from, read_to };
  const Backend chosen = each_backend();
  const Call call = GENERATE(Call::send, Call::receive, Call::late_receive, Call::write_from, Call::write_to,
                             Call::read_from, Call::read_to);
  CAPTURE(call);
  check_with_driver([&] {
    // A read this short comes back in a frame.
    constexpr std::size_t size = 48;
    Link link{chosen};
    const bool from_device = call == Call::send || call == Call::write_from || call == Call::read_from;
    hr::Buffer source = filled(link.tx_node, size, 1, from_device ? gpu : hr::Memory::host);
    hr::Buffer destination = link.rx_node.allocate(size, from_device ? hr::Memory::host : gpu);
    const hr::Window readable = link.tx.expose(source);
    const hr::Window writable = link.rx.expose(destination);
    const std::size_t waits = counters().blocking_waits;
    control().copies_held = true;
    hr::Request send;
    hr::Request last;
    if (call <= Call::late_receive) {
      send = link.tx.send(tag, source);
      if (call == Call::late_receive) link.settle();
      last = link.rx.recv(tag, destination);
    } else if (call <= Call::write_to) {
      last = link.tx.write(writable.token(), 0, source);
    } else {
      last = link.rx.read(readable.token(), 0, destination);
    }
    link.poll_until([&] { return last.done() || counters().pending_copies > 0; });
    link.settle();
    EXPECT(!last.done() && counters().blocking_waits == waits);

    control().copies_held = false;
    EXPECT_OK(link.finish(last));
    EXPECT(counters().blocking_waits == waits && matches(destination, 1));
  });
}

TEST_CASE("a burst of small messages from device and host memory keeps its order, past the slots' room") {
  const Backend chosen = each_backend();
  const bool receives_first = GENERATE(true, false);
  CAPTURE(receives_first);
  check_with_driver([&] {
    constexpr std::size_t count = 400;
    constexpr std::size_t size = 4 * kib;
    Link link{chosen};
    const hr::Buffer device = filled(link.tx_node, count * size, 1, gpu);
    const hr::Buffer host = filled(link.tx_node, count * size, 1, hr::Memory::host);
    hr::Buffer destination = link.rx_node.allocate(count * size, gpu);
    const stand_in::Counters before = on_stand_in() ? counters() : stand_in::Counters{};
    std::vector<hr::Request> requests;
    const auto post_receives = [&] {
      for (std::size_t index = 0; index < count; ++index)
        requests.push_back(link.rx.recv(tag, destination.slice(index * size, size)));
    };
    if (receives_first) post_receives();
    for (std::size_t index = 0; index < count; ++index)
      requests.push_back(link.tx.send(tag, (index % 5 == 4 ? host : device).slice(index * size, size)));
    if (!receives_first) {
      link.poll_until([&] { return link.rx.stats().messages_received == count; });
      post_receives();
    }
    EXPECT_CODE(link.finish_all(requests), success);
    if (on_stand_in()) {
      EXPECT(counters().blocking_waits == before.blocking_waits);
      EXPECT(counters().copy_calls - before.copy_calls < count / 4);
    }
    EXPECT(matches(destination, 1));
  });
}

TEST_CASE("a small transfer that is given up leaves no copy running, and harms no other", "[stand-in]") {
  const bool cancelled = GENERATE(true, false);
  CAPTURE(cancelled);
  check_with_driver([&] {
    Link link{tcp_backend()};
    const hr::Buffer first = filled(link.tx_node, small, 1, gpu);
    const hr::Buffer second = filled(link.tx_node, small, 2, gpu);
    hr::Buffer destination = link.rx_node.allocate(small, gpu);
    control().copies_held = true;
    std::array sends{link.tx.send(tag, first), link.tx.send(tag, second)};
    link.poll_until([&] { return counters().pending_copies == 2; });
    EXPECT_CODE(sends[0].cancel().error, hr::Errc::cancelled);
    EXPECT(counters().pending_copies == 0);

    hr::Request receive = link.rx.recv(tag, destination);
    link.poll_until([&] { return counters().pending_copies == 1; });
    // The message has arrived, and so it counts.
    if (!cancelled) destroy(link.rx);
    EXPECT_OK(receive.cancel());
    EXPECT(counters().pending_copies == 0 && matches(destination, 2));
  });
}

TEST_CASE("a small message reaches a device after its channel has ended") {
  check_with_driver([] {
    Link link{tcp_backend()};
    EXPECT_OK(link.finish(link.tx.send(tag, filled(link.tx_node, small, 1, gpu))));
    EXPECT_OK(link.finish(link.tx.close()));
    link.poll_until([&] { return link.rx.stats().state == hr::ChannelState::closed; });
    hr::Buffer destination = link.rx_node.allocate(small, gpu);
    EXPECT_OK(link.rx.recv(tag, destination).wait(patience()));
    EXPECT(matches(destination, 1));
  });
}

// Writes 1,024 blocks of 4 KiB from device to device, and checks each. Their places are evenly spaced, or
// shuffled. It gives the stand-in's counts for the write alone.
stand_in::Counters write_blocks(Link& link, bool evenly) {
  constexpr std::size_t count = 1024;
  constexpr std::size_t size = 4 * kib;
  hr::Buffer source = filled(link.tx_node, 2 * count * size, 1, gpu);
  hr::Buffer destination = link.rx_node.allocate(3 * count * size, gpu);
  std::vector<std::size_t> local;
  std::vector<std::size_t> remote;
  for (std::size_t index = 0; index < count; ++index) {
    // This is a permutation, since the count is a power of two.
    const std::size_t place = evenly ? index : index * (index + 1) / 2 % count;
    local.push_back(2 * place);
    remote.push_back(3 * place);
  }
  const hr::Window window = link.rx.expose(destination);
  if (on_stand_in()) counters().copy_calls = counters().event_records = 0;
  EXPECT_OK(link.finish(link.tx.write(window.token(), hr::PieceList::blocks(source, local, remote, size))));
  const stand_in::Counters counted = on_stand_in() ? counters() : stand_in::Counters{};

  const Bytes sent = copy_of(source);
  Bytes expected(destination.size());
  for (std::size_t index = 0; index < count; ++index)
    std::copy_n(&sent[local[index] * size], size, &expected[remote[index] * size]);
  EXPECT(copy_of(destination) == expected);
  return counted;
}

TEST_CASE("a list of small pieces is staged in batches") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    // Both nodes are in one process, so Shm stages too.
    Link link{chosen};
    const stand_in::Counters counted = write_blocks(link, false);
    EXPECT(counted.copy_calls <= 32 && counted.event_records <= 32);
    EXPECT(!on_stand_in() || !fallback_about(link.tx.stats(), "cuda batch"));
  });
}

TEST_CASE("a driver without batches gets 2-D copies, few events, and a reason in stats", "[stand-in]") {
  const bool too_old = GENERATE(true, false);
  const bool evenly = GENERATE(true, false);
  CAPTURE(too_old, evenly);
  check_with_driver([&] {
    if (too_old) control().abilities.version = 12040;
    control().abilities.batch_copies = false;
    Link link{tcp_backend()};
    const stand_in::Counters counted = write_blocks(link, evenly);
    EXPECT(counted.event_records <= 32);
    if (too_old && evenly) EXPECT(counted.copy_calls <= 32);
    EXPECT_WORDS(fallback_about(link.tx.stats(), "cuda batch").value_or(""), too_old ? "12.8" : "refused");
  });
}

}  // namespace
}  // namespace test
