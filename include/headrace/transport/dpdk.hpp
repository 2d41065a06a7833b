#pragma once

#include "headrace/seam/name.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/transport/dpdk/backend.hpp"
#endif

namespace headrace {

/// Congestion control by delay: it keeps queues short, and rides out stray loss.
struct Swift {};

/// Congestion control by loss: it keeps its share of a link beside kernel TCP.
struct Cubic {};

/// UDP from user space, made reliable. `Congestion` is `Swift` or `Cubic`, and the two ends may differ.
/// Link with `headrace::dpdk`.
template <class Congestion>
struct BasicDpdk : detail::TransportName {};

using Dpdk = BasicDpdk<Swift>;

}  // namespace headrace
