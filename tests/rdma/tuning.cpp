// What the device is asked for: the options, and the habits that make a real NIC fast.
#include "rdma/harness/exchange.hpp"
#include "rdma/harness/spy.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

TEST_CASE("the traffic class, the timeout and the retries reach the queue pair", "[guest]") {
  Backend chosen = backend();
  chosen.options.rdma = {.traffic_class = 104, .ack_timeout = 60ms, .retries = 3};
  const Spy spy;
  Link link{chosen};
  REQUIRE(link.carries(large));

  ibv_qp_attr set{};
  ibv_qp_init_attr made{};
  const int wanted = IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT;
  REQUIRE(::ibv_query_qp(spy.first_read.value().qp, &set, wanted, &made) == 0);
  CHECK(set.ah_attr.grh.traffic_class == 104);
  CHECK(set.timeout == 14);  // 67 ms
  CHECK(set.retry_cnt == 3);
}

TEST_CASE("a burst has one doorbell and few completions, and ordering is relaxed") {
  constexpr std::size_t count = 24;
  Spy spy;
  Link link{backend()};
  link.settle();
  const Bytes source = pattern(3 * kib, 1);  // one to a packet
  spy.doorbells = spy.requests = spy.signalled = 0;
  std::vector<hr::Request> sends(count);
  for (hr::Request& send : sends) send = link.tx.send(tag, std::span{source});
  link.tx_node.poll();
  CHECK(spy.doorbells == 1);
  CHECK(spy.requests == count);
  CHECK(spy.signalled <= 3);
  CHECK_FALSE(spy.registered.empty());
  CHECK(spy.strictly_ordered == 0);
}

}  // namespace
}  // namespace test
