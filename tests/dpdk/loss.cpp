// A bridge that loses some frames of every kind, or all of them.
#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "rdma/harness/exchange.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"

namespace test {
namespace {

const std::string every_frame = "meta length ge 0";

// This is the receiver's count, so its bytes have really arrived.
hr::RailStats received_on(const Link& link, std::string_view transport) {
  const std::vector<hr::RailStats> rails = link.rx.stats().rails;
  const auto found = std::ranges::find(rails, transport, &hr::RailStats::transport);
  EXPECT(found != rails.end());
  return *found;
}

TEST_CASE("everything arrives although 1% of all frames do not") {
  const bool cubic = GENERATE(false, true);
  CAPTURE(cubic);
  check_in_child([&] {
    const Bridge bridge;
    bridge.drop(one_percent);
    const Backend chosen = cubic ? dpdk_cubic_backend() : dpdk_backend();
    Link link{on_port(bridge.plug(), chosen), on_port(bridge.plug(), chosen)};
    exchange_everything(link, 4 * large + 5);
    // A lone packet has nothing behind it to show its loss.
    for (int round = 0; round < 500; ++round) EXPECT(link.carries(8));
    const std::string detail = link.tx.stats().rails.at(0).detail;
    EXPECT(contains(detail, cubic ? "CUBIC" : "Swift"));
    EXPECT(contains(detail, "resent") && !contains(detail, " 0 packets resent"));
    EXPECT_OK(link.finish(link.tx.close()));
    EXPECT(bridge.dropped() > 50);
  });
}

TEST_CASE("a short cut only delays a transfer") {
  check_in_child([] {
    const Bridge bridge;
    Link link{on_port(bridge.plug()), on_port(bridge.plug())};
    const Bytes source = pattern(8 * large, 1);
    Bytes destination(source.size());
    std::array requests{link.tx.send(tag, std::span{source}), link.rx.recv(tag, std::span{destination})};
    link.poll_until([&] { return touched(destination); });
    bridge.drop(every_frame);
    for (int round = 0; round < 5; ++round) link.settle();
    EXPECT(!requests[1].test() && bridge.dropped() > 0);
    bridge.heal();
    EXPECT_CODE(link.finish_all(requests), success);
    EXPECT(destination == source);
  });
}

TEST_CASE("cutting the only rail loses the host, although the set-up's connection lives") {
  check_in_child([] {
    const Bridge bridge;
    Backend chosen = dpdk_backend();
    chosen.options.host_timeout = 2s;
    Link link{on_port(bridge.plug(), chosen), on_port(bridge.plug(), chosen)};
    EXPECT(link.carries(large));
    bridge.drop(every_frame);
    const Stopwatch watch;
    const Bytes source = pattern(large, 1);
    Bytes destination(large);
    std::array requests{link.tx.send(tag, std::span{source}), link.rx.recv(tag, std::span{destination})};
    EXPECT_CODE(link.finish(requests[0]).error, hr::Errc::host_lost);
    EXPECT(watch.elapsed() > 1s && watch.elapsed() < 8s);
    EXPECT(link.finish(requests[1]).error);
  });
}

TEST_CASE("cutting Dpdk beside Tcp loses nothing, and it carries again once healed") {
  check_in_child([] {
    const Bridge bridge;
    Backend chosen = dpdk_tcp_backend();
    // Only fixed shares make sure that the message which is cut has chunks on that rail.
    chosen.options.schedule.mode = hr::ScheduleMode::weighted;
    Link link{on_port(bridge.plug(), chosen), on_port(bridge.plug(), chosen)};
    const Bytes source = pattern(16 * large, 1);
    Bytes destination(source.size());
    std::array requests{link.tx.send(tag, std::span{source}), link.rx.recv(tag, std::span{destination})};
    link.poll_until([&] { return received_on(link, "dpdk").bytes_received > 0; });
    EXPECT(link.rx.stats().messages_received == 0);

    bridge.drop(every_frame);
    EXPECT_CODE(link.finish_all(requests), success);
    EXPECT(destination == source);
    EXPECT(link.carries(small) && link.carries(4 * large));
    link.poll_until([&] { return received_on(link, "dpdk").failovers > 0; });
    EXPECT(bridge.dropped() > 0);

    bridge.heal();
    const std::uint64_t before = received_on(link, "dpdk").bytes_received;
    repeat_until([&] {
      EXPECT(link.carries(4 * large));
      return received_on(link, "dpdk").bytes_received > before;
    });
    EXPECT_OK(link.finish(link.tx.close()));
  });
}

}  // namespace
}  // namespace test
