#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>

#include "gil.hpp"
#include "headrace/memory/region.hpp"

namespace binding {

/// Says whether a loader with `keep` can pin its batches where they lie, and wait for every stream before it
/// reuses one. The process must have a CUDA context already.
inline bool can_pin_in_place() {
  namespace detail = headrace::detail;
  const WithoutGil released;
  detail::PinningRuntime* const runtime = detail::find_pinning_runtime();
  if (runtime == nullptr || !runtime->can_record_all()) return false;
  const std::size_t size = detail::page_size();
  return detail::Region::allocate(size, headrace::Memory::host, false)->pin_in_place(size);
}

inline void bind_pinning(pybind11::module_& module) { module.def("can_pin_in_place", &can_pin_in_place); }

}  // namespace binding
