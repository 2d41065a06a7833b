// Dpdk alone, on memif.
#include "dpdk/harness/backends.hpp"

test::Backend test::backend() {
  static const Backend used = after_first_use(dpdk_backend());
  return used;
}
