#pragma once

#include "headrace/seam/name.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/transport/dpdk/backend.hpp"
#endif

namespace headrace {

/// Controls congestion by delay, which keeps queues short and rides out stray loss.
struct Swift {};

/// Controls congestion by loss, which keeps its share of a link beside kernel TCP.
struct Cubic {};

/// Sends UDP from user space, and makes it reliable. `Congestion` is `Swift` or `Cubic`, and the two ends may
/// differ. Link with `headrace::dpdk`.
template <class Congestion>
struct BasicDpdk : detail::TransportName {};

using Dpdk = BasicDpdk<Swift>;

}  // namespace headrace
