// How the drivers of real NICs, and newer releases of DPDK, differ from what the other tests run on.
#include <headrace/transport/dpdk/network_path.hpp>

#include "dpdk/drivers/stand_in.hpp"
#include "dpdk/harness/refusal.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"

namespace test::quirks {
namespace {

namespace dpdk = hr::detail::dpdk;
namespace packet = hr::detail::packet;
using Calls = std::vector<std::string>;

dpdk::PortShare open_port(hr::DpdkOptions options, std::uint16_t mtu = 0) {
  options.mtu = mtu;
  return {options, packet::Subnet::parse(options.address, "")};
}

std::string why_not_opened(const hr::DpdkOptions& options, std::uint16_t mtu = 0) {
  return thrown_by([&] { return open_port(options, mtu); }).text;
}

TEST_CASE("a port is found by its device, whatever its own name") {
  check_in_child([] {
    hr::DpdkOptions options = StandInNic::start();
    EXPECT(open_port(options).port().name == StandInNic::address);
    options.device = "net_absent0";
    expect_mentions(why_not_opened(options), {"cannot open"});
  });
}

TEST_CASE("a NIC is told its MTU before it starts, and a refusal that matters is an error") {
  check_in_child([] {
    const hr::DpdkOptions options = StandInNic::start();
    open_port(options, 9000);
    EXPECT(stand_in_nic().calls == Calls{"mtu 9000", "start"});
    stand_in_nic().set_mtu_status = -ENOTSUP;
    open_port(options, 9000);
    stand_in_nic().set_mtu_status = -EPERM;
    open_port(options, 1500);
    expect_mentions(why_not_opened(options, 9000), {StandInNic::address, "MTU of 9000"});
    // An administrator has raised the MTU of the kernel's interface. Loopback's is 64 KiB.
    stand_in_nic().interface_index = ::if_nametoindex("lo");
    open_port(options, 9000);
  });
}

TEST_CASE("a NIC takes the MTU that it states, whatever else it counts in a frame") {
  check_in_child([] {
    const hr::DpdkOptions options = StandInNic::start();
    stand_in_nic().max_mtu = 1500;
    for (const std::uint32_t overhead : {14U, 18U, 26U}) {
      stand_in_nic().frame_overhead = overhead;
      EXPECT(open_port(options).port().mtu == 1500);
      expect_mentions(why_not_opened(options, 1501), {"at most 1500"});
    }
  });
}

TEST_CASE("frames that come in several mbufs are delivered whole") {
  check_in_child([] {
    constexpr std::size_t length = 8000;
    constexpr std::size_t count = 40;
    dpdk::PortShare share = open_port(StandInNic::start(), 9000);
    const Bytes source = pattern(count * length, 1);
    // The payload goes in an mbuf of its own, and this driver receives the very chain that it was given.
    const packet::PacketRun run{
        .header = {}, .fragment = {}, .first_payload = std::span{source}.first(length), .count = count};
    dpdk::MbufRefCount refs;
    EXPECT(share.tx_queue().send({share.endpoint(), share.endpoint()}, run, &refs) == count);
    share.tx_queue().flush();
    Bytes received;
    const auto append = [&](const packet::Datagram& datagram) {
      const auto payload = datagram.payload.subspan(packet::PacketRun::headers_size);
      received.insert(received.end(), payload.begin(), payload.end());
    };
    while (share.receive({}, append) != 0) {
    }
    EXPECT(received == source);
    EXPECT(refs.all_freed());
  });
}

TEST_CASE("with no IOMMU, only mlx5 sends from the caller's memory") {
  check_in_child([] {
    StandInNic::start();
    const auto memory_for = [](const char* driver, bool has_iommu) {
      stand_in_nic().driver = driver;
      stand_in_nic().has_iommu = has_iommu;
      return dpdk::Port{0, 1500}.external_memory;
    };
    EXPECT(memory_for("mlx5_pci", false) == dpdk::ExternalMemory::dma_mapped);
    EXPECT(memory_for("net_ice", false) == dpdk::ExternalMemory::unsupported);
    EXPECT(memory_for("net_ice", true) == dpdk::ExternalMemory::dma_mapped);
  });
}

TEST_CASE("packets are kept on the NIC's NUMA node, or else on any") {
  check_in_child([] {
    const hr::DpdkOptions options = StandInNic::start();
    // With no hugepages, all of DPDK's memory is on node 0.
    open_port(options, 1500);
    stand_in_nic().numa_node = 1;
    open_port(options, 2000);
    EXPECT(stand_in_nic().pool_numa_nodes == std::vector{0, 1, SOCKET_ID_ANY});
  });
}

TEST_CASE("a NIC that asks for a reset says so, and gets it when it is next opened") {
  check_in_child([] {
    const hr::DpdkOptions options = StandInNic::start();
    {
      dpdk::PortShare share = open_port(options);
      StandInNic::ask_for_reset();
      expect_mentions(dpdk::NetworkPath{share}.diagnose(), {"reset", "destroyed"});
      expect_mentions(why_not_opened(options), {"reset", "destroyed"});
    }
    stand_in_nic().calls.clear();
    stand_in_nic().reset_status = -EIO;
    expect_mentions(why_not_opened(options), {"cannot reset"});
    stand_in_nic().reset_status = 0;
    open_port(options);
    open_port(options);
    EXPECT(stand_in_nic().calls == Calls{"reset", "reset", "mtu 1500", "start", "mtu 1500", "start"});
  });
}

TEST_CASE("a memif port's arguments are short enough for DPDK 24.11, whatever its key") {
  check_in_child([] {
    StandInNic::start();
    for (const auto role : {dpdk::MemifPort::Role::server, dpdk::MemifPort::Role::client}) {
      const dpdk::MemifPort port{role, {.secret = UINT64_MAX, .id = UINT64_MAX}, 16000};
      EXPECT(port.control());
    }
  });
}

}  // namespace
}  // namespace test::quirks
