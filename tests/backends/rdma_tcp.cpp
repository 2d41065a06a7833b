// Rdma with a Tcp rail beside it.
#include "rdma/harness/site.hpp"

test::Backend test::backend() { return rdma_tcp_backend(); }
