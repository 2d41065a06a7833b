#pragma once

#include "headrace/seam/name.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/transport/fabric/backend.hpp"
#endif

namespace headrace {

/// Uses libfabric's reliable datagram endpoints, as AWS's EFA needs. Link with `headrace::fabric`.
struct Fabric : detail::TransportName {};

}  // namespace headrace
