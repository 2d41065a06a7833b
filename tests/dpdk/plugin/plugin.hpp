// All that the tests need of DPDK. It does not survive a fork, and the tests fork all the time, so it is
// linked statically into a shared object, of which each process loads a copy of its own.
#pragma once

#include <headrace/headrace.hpp>
#include <string>
#include <vector>

namespace test {

struct DpdkPlugin {
  using Factory = headrace::AnyNode (*)(const headrace::Options&);

  Factory swift;
  Factory cubic;
  Factory with_tcp;
  // Starts the EAL as an application would, and tells whether that worked.
  bool (*start_eal)(std::vector<std::string> arguments);
};

}  // namespace test
