// Starting the EAL or adopting the application's, and opening a port again.
#include <sched.h>

#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/process.hpp"

namespace test {
namespace {

cpu_set_t allowed_cores() {
  cpu_set_t cores{};
  checked(::sched_getaffinity(0, sizeof cores, &cores), "sched_getaffinity");
  return cores;
}

void expect_cores(const cpu_set_t& wanted) {
  const cpu_set_t cores = allowed_cores();
  EXPECT(CPU_EQUAL(&cores, &wanted));
}

std::vector<std::string> small_eal() {
  return {"--no-huge",
          "-m",
          "256",
          "--no-shconf",
          "--no-pci",
          "--no-telemetry",
          "--log-level=error",
          "--lcores=0@" + std::to_string(::sched_getcpu())};
}

TEST_CASE("the application's EAL is adopted, and so is a port that it probed") {
  check_in_child([] {
    const Bridge bridge;
    hr::DpdkOptions probed = bridge.plug();
    std::vector<std::string> arguments = small_eal();
    arguments.push_back("--vdev=" + probed.device);
    EXPECT(dpdk_plugin().start_eal(arguments));
    const cpu_set_t pinned = allowed_cores();
    const std::size_t threads = thread_count();

    probed.device.erase(probed.device.find(','));
    probed.eal = {"--these-are-not-used"};
    EXPECT(Link{on_port(probed), on_port(bridge.plug())}.carries(large));
    EXPECT(Link{dpdk_backend()}.carries(large));
    expect_cores(pinned);
    EXPECT(thread_count() == threads);
  });
}

TEST_CASE("the caller's affinity is kept, whatever the EAL is told") {
  const bool one_core = GENERATE(false, true);
  CAPTURE(one_core);
  check_in_child([&] {
    cpu_set_t cores = allowed_cores();
    // Only the last core stays, which the EAL would not pick by itself.
    for (std::size_t core = 0; one_core && CPU_COUNT(&cores) > 1; ++core) CPU_CLR(core, &cores);
    checked(::sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
    Link link{one_core ? dpdk_backend() : on_port({.eal = small_eal()})};
    EXPECT(link.carries(large));
    expect_cores(cores);
  });
}

TEST_CASE("ports open again after their last node has gone, and with other options") {
  check_in_child([] {
    const Bridge bridge;
    std::array ports{bridge.plug(), bridge.plug()};
    std::size_t descriptors = 0;
    for (std::uint16_t round = 0; round < 3; ++round) {
      ports[0].udp_port = static_cast<std::uint16_t>(7000 + 100 * round);
      ports[1].address = "198.18.9." + std::to_string(1 + round) + "/16";
      EXPECT(Link{on_port(ports[0]), on_port(ports[1])}.carries(large));
      EXPECT(Link{dpdk_backend()}.carries(large));
      if (round == 0) descriptors = open_descriptors().size();
      EXPECT(open_descriptors().size() == descriptors);
    }
  });
}

}  // namespace
}  // namespace test
