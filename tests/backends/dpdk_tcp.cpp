// Dpdk on memif, with a Tcp rail beside it.
#include "dpdk/harness/backends.hpp"
#include "support/key.hpp"

test::Backend test::backend() {
  static const Backend used = [] {
    Backend keyed = dpdk_tcp_backend();
    keyed.options.key = some_key();
    return after_first_use(keyed);
  }();
  return used;
}
