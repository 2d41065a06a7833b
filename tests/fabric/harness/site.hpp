// The back ends on libfabric.
#pragma once

#include "fabric/shim/control.hpp"
#include "support/backend.hpp"

namespace test {

// The variables HEADRACE_FABRIC_PROVIDER, HEADRACE_FABRIC_DEVICES and HEADRACE_FABRIC_WITH_TCP choose it.
Backend fabric_backend();

// The same, with a Tcp rail beside it.
Backend beside_tcp(Backend backend);

// It is null unless LD_LIBRARY_PATH has led to the shim in place of libfabric.
shim::Control* fabric_shim();

// Whether the process had the same signal handlers and environment after its first node as before.
bool loading_left_process_alone();

}  // namespace test
