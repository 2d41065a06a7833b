// Dpdk on memif, with a Tcp rail beside it.
#include "dpdk/harness/backends.hpp"

test::Backend test::backend() {
  static const Backend used = after_first_use(dpdk_tcp_backend());
  return used;
}
