// Hosts that lack something, as containers and shared clusters do.
#pragma once

#include <string>
#include <vector>

#include "support/child.hpp"

namespace test {

struct TightHost {
  std::string name;
  // Changes the process for good. Its children are on the host.
  void (*confine)();
};

std::vector<TightHost> tight_hosts();

// Runs `body` as an ordinary user, on a host of its own of that kind.
Child start_on(const TightHost& host, const Child::Body& body);

// Enters a mount namespace whose /dev/shm holds 1 MiB.
void shrink_dev_shm();

}  // namespace test
