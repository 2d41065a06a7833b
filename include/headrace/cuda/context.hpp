#pragma once

#include "headrace/core/fd.hpp"
#include "headrace/cuda/driver.hpp"

namespace headrace::detail::cuda {

/// Names a context that outlives it. Any thread may use it.
class Context {
 public:
  Context(const Driver& driver, CUcontext handle) : driver_{&driver}, handle_{handle} {}

  [[nodiscard]] const Driver& driver() const noexcept { return *driver_; }
  [[nodiscard]] CUcontext handle() const noexcept { return handle_; }

  /// Runs `calls(driver)` with this context current, and then puts the caller's back. In a forked child,
  /// where the driver is unusable, it runs nothing.
  template <class Calls>
  CUresult try_run(Calls calls) const noexcept {
    if (fork_detector_.forked()) return CUDA_ERROR_NOT_INITIALIZED;
    if (const CUresult pushed = driver_->context_push(handle_); pushed != CUDA_SUCCESS) return pushed;
    // In the default mode, a query or a registration here would spoil a graph that another thread captures.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver_->exchange_capture_mode(&mode);
    const CUresult result = calls(*driver_);
    driver_->exchange_capture_mode(&mode);
    CUcontext popped = nullptr;
    driver_->context_pop(&popped);
    return result;
  }

  /// Does the same, but throws "`doing`: the driver's words".
  template <class Calls>
  void run(const char* doing, Calls calls) const {
    driver_->check(try_run(calls), doing);
  }

 private:
  const Driver* driver_;
  CUcontext handle_;
  ForkDetector fork_detector_;
};

}  // namespace headrace::detail::cuda
