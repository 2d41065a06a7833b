#pragma once

#include <pybind11/pybind11.h>

namespace binding {

/// Adds the two ends of `headrace.DataLoader`.
void bind_requests(pybind11::module_& module);

}  // namespace binding
