#pragma once

// Switches on `Memory::cuda` and `release_after` for the whole program; one file of it must include this. The
// driver is loaded at the first use, so the program still runs on a host without one.
#include "headrace/cuda/runtime.hpp"
#include "headrace/headrace.hpp"

namespace headrace::detail::cuda {

inline constinit Runtime runtime;
inline const bool linked = (device_runtime = &runtime) != nullptr;

}  // namespace headrace::detail::cuda
