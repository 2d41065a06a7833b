// Rdma and Tcp in one channel: sharing a message, and losing Rdma alone.
#include "rdma/harness/site.hpp"
#include "rdma/harness/veth.hpp"
#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

// While it lives, RoCE's UDP vanishes both ways and TCP passes. It is dropped on arrival, since a sender
// is told of a drop on the way out.
class RdmaCut {
 public:
  RdmaCut() {
    guest_shell(
        "for end in a0 a1; do echo qdisc add dev $end ingress; echo filter add dev $end ingress protocol ip "
        "u32 match ip protocol 17 0xff action drop; done | tc -batch -");
  }
  RdmaCut(const RdmaCut&) = delete;
  RdmaCut& operator=(const RdmaCut&) = delete;
  ~RdmaCut() {
    CHECK_NOTHROW(guest_shell("for end in a0 a1; do echo qdisc delete dev $end ingress; done | tc -batch -"));
  }

  // Counts the packets from the dialling end.
  [[nodiscard]] static std::uint64_t dropped() {
    const std::string figures = guest_shell("tc -statistics qdisc show dev a1 ingress");
    const std::string label = "dropped ";
    EXPECT(contains(figures, label));
    return std::stoull(figures.substr(figures.find(label) + label.size()));
  }
};

// A stream of large messages, each with a pattern of its own.
struct BothRails {
  static constexpr std::size_t size = 4 * large;

  explicit BothRails(hr::ScheduleMode mode) : link{in_mode(mode)} {}

  static Backend in_mode(hr::ScheduleMode mode) {
    Backend chosen = rdma_tcp_backend();
    chosen.options.schedule.mode = mode;
    if (mode == hr::ScheduleMode::offload_first) chosen.options.schedule.cpu_budget = 0;
    return chosen;
  }

  // Leaves the next message partly across.
  void begin() {
    fill(source.bytes(), ++sent);
    const std::uint64_t before = link.rx.stats().bytes_received;
    requests = {link.rx.recv(tag, destination), link.tx.send(tag, source)};
    link.poll_until([&] { return link.rx.stats().bytes_received > before; });
    EXPECT(link.rx.stats().messages_received < sent);
  }

  void finish() {
    EXPECT_CODE(link.finish_all(requests), success);
    EXPECT(matches(destination.bytes(), sent));
    EXPECT(link.rx.stats().messages_received == sent);
  }

  void carry() {
    begin();
    finish();
  }

  // This is the receiver's count, so its bytes have really arrived.
  [[nodiscard]] hr::RailStats rail(std::string_view transport) const {
    const std::vector<hr::RailStats> rails = link.rx.stats().rails;
    const auto found = std::ranges::find(rails, transport, &hr::RailStats::transport);
    EXPECT(found != rails.end());
    return *found;
  }

  Link link;
  hr::Buffer source = link.tx_node.allocate(size);
  hr::Buffer destination = link.rx_node.allocate(size);
  std::array<hr::Request, 2> requests;
  std::uint64_t sent = 0;
};

TEST_CASE("one large message goes over both Rdma and Tcp", "[guest]") {
  BothRails both{hr::ScheduleOptions{}.mode};
  both.carry();
  const hr::RailStats rdma = both.rail("rdma");
  const hr::RailStats tcp = both.rail("tcp");
  CHECK(rdma.bytes_received > 0);
  CHECK(tcp.bytes_received > 0);
  CHECK(rdma.bytes_received + tcp.bytes_received == BothRails::size);
  CHECK(rdma.failovers + tcp.failovers == 0);
}

TEST_CASE("cutting Rdma in mid-transfer loses nothing, and it carries again once healed", "[guest]") {
  // Only fixed shares make sure that the message which is cut has chunks on that rail.
  const hr::ScheduleMode mode = GENERATE(hr::ScheduleMode::fastest, hr::ScheduleMode::weighted);
  CAPTURE(mode);
  BothRails both{mode};
  both.begin();
  REQUIRE(both.rail("rdma").failovers == 0);
  {
    const RdmaCut cut;
    both.finish();
    repeat_until([&] {
      both.carry();
      return both.rail("rdma").failovers != 0;
    });
    CHECK(both.rail("rdma").state == hr::RailState::down);
    CHECK(RdmaCut::dropped() > 0);
  }
  const std::uint64_t before = both.rail("rdma").bytes_received;
  repeat_until([&] {
    both.carry();
    return both.rail("rdma").bytes_received > before;
  });
  CHECK(both.rail("tcp").failovers == 0);
  CHECK(both.link.finish(both.link.tx.close()).error == success);
}

TEST_CASE("with a CPU budget of 0, Tcp carries nothing until Rdma is cut, and then everything", "[guest]") {
  BothRails both{hr::ScheduleMode::offload_first};
  both.carry();
  both.begin();
  CHECK(both.rail("rdma").bytes_received > BothRails::size);
  CHECK(both.rail("tcp").bytes_received == 0);

  const RdmaCut cut;
  both.finish();
  const std::uint64_t taken_over = both.rail("tcp").bytes_received;
  CHECK(taken_over > 0);
  both.carry();
  CHECK(both.rail("tcp").bytes_received == taken_over + BothRails::size);
  CHECK(both.rail("rdma").failovers == 1);
  CHECK(RdmaCut::dropped() > 0);
  CHECK(both.link.finish(both.link.tx.close()).error == success);
}

}  // namespace
}  // namespace test
