#pragma once

// This header switches on `Memory::cuda` and `release_after` for the whole process, so one file must include
// it. The driver is loaded at the first use, so the program still runs on a host without one.
#include "headrace/cuda/runtime.hpp"
#include "headrace/headrace.hpp"

namespace headrace::detail::cuda {

inline constinit Runtime runtime;

/// The first module to be loaded supplies the runtime.
HEADRACE_ON_LOAD void install_runtime() noexcept {
  DeviceRuntime* none = nullptr;
  process_wide<InstalledRuntime>().runtime.compare_exchange_strong(none, &runtime);
  PinningRuntime* no_pinning = nullptr;
  process_wide<InstalledPinning>().runtime.compare_exchange_strong(no_pinning, &runtime);
}

}  // namespace headrace::detail::cuda

namespace headrace {

/// Makes sure that uploads from this `pinned` buffer are asynchronous, or throws to say why they are not. The
/// library registers pinned memory by itself, but only when it is called while the process has a CUDA
/// context. The registration lasts as long as the buffer's memory. Any thread may call it.
inline void register_with_cuda(ConstSlice pinned) {
  detail::Region* const region = detail::Internals::of(pinned).region();
  if (!pinned.memory().is_pinned())
    throw Error{Errc::wrong_memory, "only Memory::pinned can be registered with CUDA"};
  if (const detail::KeepAlive pin = region->device_pin()) detail::cuda::Runtime::require_registered(pin);
}

}  // namespace headrace
