#pragma once

#include <pybind11/pybind11.h>

#include "common/checks.hpp"
#include "gil.hpp"
#include "node.hpp"

namespace binding {

/// Adds what the module tells about its own build and about the host.
inline void bind_host(pybind11::module_& module) {
  module.attr("version") = HEADRACE_VERSION;
  module.attr("has_rdma") = has_rdma;
  module.attr("has_fabric") = has_fabric;
  module.def("examine_host", [] {
    const WithoutGil released;
    return bench::doctor::examine_host({"shm", "tcp", "rdma", "fabric"}, &make_node_of);
  });
}

}  // namespace binding
