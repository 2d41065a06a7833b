// Virtio PCI NICs behind an IOMMU, in the guest. Only there does a missing DMA mapping show.
#include <fstream>
#include <thread>

#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "dpdk/harness/refusal.hpp"
#include "dpdk/harness/sharing.hpp"
#include "rdma/harness/exchange.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/process.hpp"

namespace test {
namespace {

Backend on_nic(int number, std::uint16_t mtu = 0) {
  return on_port({.device = "0000:00:1" + std::to_string(number) + ".0",
                  .address = "192.0.2." + std::to_string(number + 1) + "/24",
                  .mtu = mtu,
                  .nodes = 2});
}

// These cases change the machine, so they run nowhere else.
void check_in_guest(const std::function<void()>& body) {
  std::string line;
  std::getline(std::ifstream{"/proc/cmdline"}, line);
  REQUIRE(contains(line, "headrace_guest"));
  slowdown() = 2;
  check_in_child(body);
}

void send_in_place(Link& link, hr::Buffer& source, std::uint64_t seed) {
  hr::Buffer destination = link.rx_node.allocate(source.size());
  const std::uint64_t before = link.tx.stats().bytes_copied;
  pass_buffer(link, source, destination, seed);
  EXPECT(link.tx.stats().bytes_copied == before);
}

TEST_CASE("a NIC sends from a node's buffers with no copy", "[.guest]") {
  check_in_guest([] {
    Link link{on_nic(0), on_nic(1)};
    expect_mentions(link.tx.stats().rails.at(0).detail, {"virtio", "MTU 1500"});

    // Nothing follows this send, to push it out of the driver's ring.
    hr::Buffer lone = link.tx_node.allocate(128 * kib);
    send_in_place(link, lone, 1);
    hr::Buffer source = link.tx_node.allocate(4 * large);
    for (std::uint64_t seed = 2; seed < 4; ++seed) send_in_place(link, source, seed);
    EXPECT(link.tx.stats().bytes_copied == 0);
    EXPECT(link.rx.stats().bytes_copied == link.rx.stats().bytes_received);
    EXPECT(!fallback_about(link.tx.stats(), "dpdk zero copy"));

    // A new buffer may get an old one's address, whose mapping leads to the old pages.
    for (std::uint64_t seed = 4; seed < 10; ++seed) {
      destroy(source);
      source = link.tx_node.allocate(256 * kib);
      send_in_place(link, source, seed);
    }

    EXPECT(link.carries(large));
    EXPECT(link.tx.stats().bytes_copied == large);
    expect_mentions(fallback_about(link.tx.stats(), "dpdk zero copy").value_or(""), {"raw span"});

    // DPDK would leave the second half unmapped, since it starts in the first one's last page.
    Bytes memory(512 * kib + 2);
    for (std::vector<hr::Buffer> halves; halves.size() < 2;) {
      halves.push_back(
          link.tx_node.adopt(std::span{memory}.subspan(halves.size() * (256 * kib + 1), 256 * kib + 1)));
      hr::Buffer destination = link.rx_node.allocate(halves.back().size());
      pass_buffer(link, halves.back(), destination, halves.size());
    }
    EXPECT(fallback_about(link.tx.stats(), "shares a page").has_value());
    exchange_everything(link, 256 * kib + 5);
    EXPECT_OK(link.finish(link.tx.close()));
  });
}

TEST_CASE("a NIC carries jumbo frames, and opens again", "[.guest]") {
  check_in_guest([] {
    for (std::uint64_t seed = 0; seed < 2; ++seed) {
      Link link{on_nic(0, 9000), on_nic(1, 9000)};
      expect_mentions(link.tx.stats().rails.at(0).detail, {"MTU 9000"});
      hr::Buffer source = link.tx_node.allocate(large);
      send_in_place(link, source, seed);
    }
  });
}

TEST_CASE("a NIC that cannot be had gives the remedy", "[.guest]") {
  check_in_guest([] {
    node_refused(on_port({.device = "00:00.0", .address = "192.0.2.1/24"}), {"0000:00:00.0", "vfio-pci"});

    const std::string pages =
        network_shell("cat /proc/sys/vm/nr_hugepages; echo 8 >/proc/sys/vm/nr_hugepages");
    const Thrown shortage = thrown_by([] { return on_nic(0).node(); });
    std::ofstream{"/proc/sys/vm/nr_hugepages"} << pages;
    expect_mentions(shortage.text, {"128 MiB", "16 MiB", "nr_hugepages"});

    limit_locked_memory(mib);
    node_refused(on_nic(0), {"permission", "/dev/vfio/"});
  });
}

// The guest's kernel has the classifier that the tap driver steers with.
TEST_CASE("nodes get queues of their own where the driver can steer", "[.guest]") {
  check_in_guest([] {
    const Backend shared = on_port({.device = "net_tap0,iface=t0", .address = "192.0.2.1/24", .nodes = 3});
    const Backend other = on_port({.device = "net_tap1,iface=t1", .address = "192.0.2.2/24", .nodes = 1});
    for (const Backend& backend : {shared, other}) static_cast<void>(backend.node());  // makes the tap
    network_shell(
        "ip link add switch up type bridge && ip link set t0 master switch && ip link set t1 master switch");
    // Each start of a port gives the tap its address, and a bridge would keep frames for that to itself.
    const std::jthread readdresser{[](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(300ms))
        network_shell("ip link set t0 address 02:00:00:00:00:10 && ip link set t1 address 02:00:00:00:00:11");
    }};
    const hr::ChannelStats stats = echo_from_shared_port(shared, other);
    expect_mentions(stats.rails.at(0).detail, {"own queue"});
    EXPECT(!fallback_about(stats, "dpdk flow steering"));
  });
}

}  // namespace
}  // namespace test
