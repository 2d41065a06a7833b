// Two modules with hidden visibility use one DPDK in one process.
#include <dlfcn.h>

#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "dpdk/harness/refusal.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"

extern "C" const char* const headrace_dpdk_module_path;

namespace test {
namespace {

Backend backend_of_new_module() {
  const void* const factory = ::dlsym(load_copy(headrace_dpdk_module_path), "headrace_dpdk_module_factory");
  Backend backend = dpdk_backend();
  backend.factory = *static_cast<const DpdkPlugin::Factory*>(factory);
  return backend;
}

TEST_CASE("two modules have memif rails at once, within each and between them") {
  check_in_child([] {
    const Backend first = backend_of_new_module();
    const Backend second = backend_of_new_module();
    EXPECT(first.factory != second.factory);
    std::array links{Link{first}, Link{second}, Link{first, second}, Link{second, first}};
    for (Link& link : links) EXPECT(link.carries(large));
  });
}

TEST_CASE("nodes of two modules share a port, and each gets a UDP port of its own") {
  check_in_child([] {
    const Bridge bridge;
    const hr::DpdkOptions port = bridge.plug();
    Link link{on_port(port, backend_of_new_module()), on_port(port, backend_of_new_module())};
    EXPECT(link.carries(large));
    const std::string detail = link.tx.stats().rails.at(0).detail;
    EXPECT(contains(detail, ":7400 to ") && contains(detail, ":7401"));
  });
}

TEST_CASE("a module is told why another could not start DPDK") {
  check_in_child([] {
    const hr::DpdkOptions broken{.eal = {"--no-pci", "--no-shconf", "--huge-dir=/nowhere", "-m", "64"}};
    node_refused(on_port(broken, backend_of_new_module()), {"cannot start DPDK", "check Options::dpdk.eal"});
    node_refused(backend_of_new_module(), {"cannot start DPDK", "check Options::dpdk.eal"});
  });
}

}  // namespace
}  // namespace test
