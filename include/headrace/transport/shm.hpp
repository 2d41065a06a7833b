#pragma once

#include "headrace/seam/name.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/transport/shm/backend.hpp"
#endif

namespace headrace {

/// Uses shared memory between processes of one host and network namespace.
struct Shm : detail::TransportName {};

}  // namespace headrace
