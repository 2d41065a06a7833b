#pragma once

#include "support/catch.hpp"
#include "support/nodes.hpp"

namespace test {

inline Backend shm_backend() { return Backend::of<ShmNode>(); }
inline Backend tcp_backend() { return Backend::of<TcpNode>(); }

// Runs the case once for each transport. It is for the test's own process, not for a child.
inline Backend each_backend() {
  const bool shm = GENERATE(false, true);
  UNSCOPED_INFO((shm ? "on Shm" : "on Tcp"));
  return shm ? shm_backend() : tcp_backend();
}

}  // namespace test
