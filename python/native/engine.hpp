// The native half of headrace.Engine. The GIL guards its objects, and progress threads never see one of
// Python's.
#pragma once

#include <pybind11/pybind11.h>

namespace binding {

void bind_engine(pybind11::module_& module);

}  // namespace binding
