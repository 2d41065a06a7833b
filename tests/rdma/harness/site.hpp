// Where the RDMA tests run: in the guest, or on a machine with a device of its own.
#pragma once

#include "support/backend.hpp"

namespace test {

// They dial from the host HEADRACE_RDMA_FROM and listen on the host HEADRACE_RDMA_TO. Without those the
// ends meet on loopback, and the transport takes this machine's first RDMA address.
Backend rdma_backend();
Backend rdma_tcp_backend();

bool in_guest();

}  // namespace test
