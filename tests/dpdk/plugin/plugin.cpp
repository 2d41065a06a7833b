#include "dpdk/plugin/plugin.hpp"

#include <rte_eal.h>

#include <headrace/transport/dpdk.hpp>
#include <headrace/transport/tcp.hpp>

namespace {

template <class... Transports>
headrace::AnyNode node_of(const headrace::Options& options) {
  return headrace::Node<Transports...>{options};
}

bool start_own_eal(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "application");
  std::vector<char*> argv;
  argv.reserve(arguments.size());
  for (std::string& argument : arguments) argv.push_back(argument.data());
  return rte_eal_init(static_cast<int>(argv.size()), argv.data()) >= 0;
}

}  // namespace

extern "C" const test::DpdkPlugin headrace_dpdk_plugin{
    .swift = &node_of<headrace::Dpdk>,
    .cubic = &node_of<headrace::BasicDpdk<headrace::Cubic>>,
    .with_tcp = &node_of<headrace::Dpdk, headrace::Tcp>,
    .start_eal = &start_own_eal,
};
