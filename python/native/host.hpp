#pragma once

#include <pybind11/pybind11.h>

#include "common/checks.hpp"
#include "gil.hpp"
#include "node.hpp"

namespace binding {

#ifdef HEADRACE_WITH_RDMA
inline constexpr bool has_rdma = true;
#else
inline constexpr bool has_rdma = false;
#endif

/// Adds what the module tells about its own build and about the host.
inline void bind_host(pybind11::module_& module) {
  module.attr("version") = HEADRACE_VERSION;
  module.attr("has_rdma") = has_rdma;
  module.def("examine_host", [] {
    const WithoutGil released;
    return bench::doctor::examine_host({"shm", "tcp", "rdma"}, &make_node_of);
  });
}

}  // namespace binding
