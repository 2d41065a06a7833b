#pragma once

#include "headrace/seam/name.hpp"
#ifndef HEADRACE_SEPARATE_COMPILATION
#include "headrace/transport/tcp/backend.hpp"
#endif

namespace headrace {

/// Uses kernel TCP sockets, through io_uring where it is allowed. Link with `headrace::tcp`.
struct Tcp : detail::TransportName {};

}  // namespace headrace
