// A host with two GPUs, each with a NIC on its own PCI switch.
#include <fstream>

#include "cuda/harness/cases.hpp"
#include "rdma/harness/site.hpp"
#include "rdma/harness/soft_nics.hpp"
#include "support/catch.hpp"
#include "support/trace.hpp"

namespace test {
namespace {

class TwoSwitches {
 public:
  TwoSwitches() {
    std::ofstream text{file_.path()};
    for (const char index : {'0', '1'}) {
      text << "<cpu numaid='0'><pci busid='ffff:0" << index << ":00.0'><pci busid='fffe:1" << index
           << ":00.0'/><pci busid='fffe:2" << index << ":00.0'><net name='mlx5_" << index
           << "'/></pci></pci></cpu>";
    }
  }

  [[nodiscard]] Backend with(const std::string& devices) const {
    Backend chosen = backend();
    chosen.options.rdma.devices = devices;
    chosen.options.topology_file = file_.path();
    return chosen;
  }

 private:
  SoftNics nics_{"mlx5 mlx5"};
  ScratchFile file_;
};

constexpr std::size_t distant_load = 2 * mib + 4321;

// Passes a message from one GPU to another, and gives the bytes that the two ends staged for it.
std::uint64_t staged_between(Link& link, int from, int to) {
  const auto staged = [&] {
    return use_of(link.tx, hr::GpuRoute::staged).sent + use_of(link.rx, hr::GpuRoute::staged).received;
  };
  hr::Buffer source = link.tx_node.allocate(distant_load, hr::Memory::cuda(from));
  hr::Buffer destination = link.rx_node.allocate(distant_load, hr::Memory::cuda(to));
  const std::uint64_t before = staged();
  pass(link, source, destination, before + 1);
  return staged() - before;
}

void await_rails(Link& link, std::ptrdiff_t count) {
  link.poll_until([&] {
    return std::ranges::all_of(std::array{&link.tx, &link.rx}, [&](const hr::Channel* end) {
      return std::ranges::count(end->stats().rails, hr::RailState::active, &hr::RailStats::state) == count;
    });
  });
}

TEST_CASE("a GPU too far from the only NIC is staged with the reason, unless the option allows it",
          "[gpu][soft]") {
  check_with_driver([] {
    const TwoSwitches host;
    Backend chosen = host.with("mlx5_0");
    Link link{chosen};
    EXPECT(staged_between(link, 0, 0) == 0);
    EXPECT(staged_between(link, 1, 1) == 2 * distant_load);
    for (const hr::Channel* end : {&link.tx, &link.rx}) {
      EXPECT_WORDS(use_of(*end, hr::GpuRoute::staged).reasons, "mlx5_0 is too far from GPU 1");
      EXPECT_WORDS(fallback_about(end->stats(), "gpu direct").value_or(""), "max_nic_distance to numa_node");
    }

    chosen.options.gpu.max_nic_distance = hr::PciDistance::numa_node;
    Link allowed{chosen};
    EXPECT(staged_between(allowed, 1, 1) == 0);
  });
}

TEST_CASE("each GPU's payload takes the NIC on its own switch", "[gpu][soft]") {
  check_with_driver([] {
    const TwoSwitches host;
    Link link{host.with("mlx5_0,mlx5_1")};
    await_rails(link, 2);
    for (const int device : {1, 0}) {
      EXPECT(staged_between(link, device, device) == 0);
      EXPECT(link.rx.stats().rails.at(static_cast<std::size_t>(device)).bytes_received == distant_load);
    }
  });
}

TEST_CASE("between GPUs on different switches, either end gets a rail across, and then stages nothing",
          "[gpu][soft]") {
  const bool dialler_sends = GENERATE(true, false);
  CAPTURE(dialler_sends);
  check_with_driver([&] {
    const TwoSwitches host;
    Link link{host.with("mlx5_0,mlx5_1")};
    if (!dialler_sends) {
      std::swap(link.tx, link.rx);
      std::swap(link.tx_node, link.rx_node);
    }
    await_rails(link, 2);
    const std::uint64_t at_first = staged_between(link, 0, 1);
    EXPECT(at_first != 0 && at_first <= distant_load);
    await_rails(link, 3);
    EXPECT(staged_between(link, 0, 1) == 0);
  });
}

}  // namespace
}  // namespace test
