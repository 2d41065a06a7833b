#pragma once

#include <pybind11/pybind11.h>

namespace binding {

/// Adds what `headrace.WeightPublisher` and `headrace.WeightSubscriber` are built on.
void bind_weights(pybind11::module_& module);

}  // namespace binding
