// Tells what this machine can do, by trying each thing, and how to mend what it cannot.
#include <cstdlib>
#include <iostream>
#include <string>

#include "common/checks.hpp"
#include "common/quantity.hpp"
#include "common/settings.hpp"

namespace bench::doctor {
namespace {

bool run() {
  return examine_host({"shm", "tcp", "rdma", "fabric", "dpdk"},
                      [](const std::string& transport, const hr::Options& options) {
                        Settings settings;
                        settings.transport = transport;
                        settings.options = options;
                        return make_node(settings);
                      });
}

}  // namespace
}  // namespace bench::doctor

int main(int argc, char** argv) {
  if (argc == 1) return bench::doctor::run() ? EXIT_SUCCESS : EXIT_FAILURE;
  const std::string flag = bench::lower_case(argv[1]);
  if (flag != "--help" && flag != "-h") {
    std::cerr << "doctor: it takes no arguments\n";
    return EXIT_FAILURE;
  }
  std::cout
      << "Tries each transport, pinned memory and the first GPU within this process, and says how to mend\n"
         "what fails. DPDK is tried on memif; throughput --dpdk-device tries a NIC.\n"
         "It ends with a drawing of the NUMA nodes, PCI switches, NICs and GPUs.\n"
         "The exit status is 1 if no transport works, or the topology file is unusable.\n";
  return EXIT_SUCCESS;
}
