#pragma once

#include <string>
#include <vector>

namespace headrace {

// Every field has an initialiser, so that designated initialisers may leave any out without a warning.
// NOLINTBEGIN(readability-redundant-member-init)

struct EngineOptions {
  /// How many progress threads the engine starts, from 1 to 64.
  unsigned threads = 1;
  /// The CPUs that the threads run on: one for each thread, taken in turn. Empty leaves that to the system.
  std::vector<int> cpus{};
  /// In place of `cpus`: a network interface or RDMA device, whose local CPUs the threads run on.
  std::string near{};
};

// NOLINTEND(readability-redundant-member-init)

}  // namespace headrace
