// Rdma alone.
#include "rdma/harness/site.hpp"

test::Backend test::backend() { return rdma_backend(); }
