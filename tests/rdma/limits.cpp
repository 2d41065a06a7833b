// Devices with less to give than Soft-RoCE.
#include "rdma/harness/exchange.hpp"
#include "rdma/harness/spy.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

TEST_CASE("a device's limits are kept") {
  Limits limits{.scatter_entries = 1};
  SECTION("one scatter entry") {}
  SECTION("no SEND with invalidate") { limits.remote_invalidation = false; }
  SECTION("a small largest message") { limits.message_size = 8 * kib + 1; }
  SECTION("short queues, and one read at a time") {
    limits.work_requests = 32;
    limits.reads_in_flight = 1;
  }
  SECTION("short queues, small messages and no memory windows") {
    limits.work_requests = 32;
    limits.message_size = 8 * kib;
    limits.memory_windows = false;
  }
  const Spy spy{limits};
  Link link{backend()};
  CHECK_NOTHROW(exchange_everything(link, large + 5));
  CHECK(spy.excesses == 0);
  CHECK(spy.first_read.has_value());  // so the spy was in the way
}

TEST_CASE("without memory windows nothing is copied, and stats say what is done instead") {
  const Spy spy{{.memory_windows = false}};
  Link link{backend()};
  hr::Buffer source = link.tx_node.allocate(2 * large);
  hr::Buffer destination = link.rx_node.allocate(2 * large);
  pass_buffer(link, source, destination, 1);
  for (const hr::ChannelStats& stats : {link.tx.stats(), link.rx.stats()}) {
    CHECK(stats.bytes_copied == 0);
    CHECK(contains(stats.rails.at(0).detail, "own protection domain"));
    CHECK(fallback_about(stats, "memory windows").has_value());
  }
}

}  // namespace
}  // namespace test
