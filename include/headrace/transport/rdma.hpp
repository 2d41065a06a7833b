#pragma once

#include "headrace/seam/name.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/transport/rdma/backend.hpp"
#endif

namespace headrace {

/// Uses reliable connected verbs on InfiniBand or RoCE, where the NIC places the payload. Link with
/// `headrace::rdma`.
struct Rdma : detail::TransportName {};

}  // namespace headrace
