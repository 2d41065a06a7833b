// A NIC's driver, as far as the library can tell one from another. It is DPDK's net_ring, which receives what
// it sends, with some of DPDK's calls replaced by the linker.
#pragma once

#include <cstdint>
#include <headrace/core/options.hpp>
#include <string>
#include <vector>

namespace test {

struct StandInNic {
  static constexpr const char* address = "0000:3b:00.0";

  // Starts the EAL with this NIC, and gives the options that name it.
  static headrace::DpdkOptions start();
  // Tells the library that the NIC needs a reset.
  static void ask_for_reset();

  // These say how it behaves.
  const char* driver = "net_ena";
  std::uint16_t max_mtu = 9000;
  std::uint32_t frame_overhead = 18;
  unsigned interface_index = 0;
  int set_mtu_status = 0;
  int reset_status = 0;
  int numa_node = 0;
  bool has_iommu = true;

  // These say what it was asked.
  std::vector<std::string> calls;
  std::vector<int> pool_numa_nodes;
};

StandInNic& stand_in_nic();

}  // namespace test
