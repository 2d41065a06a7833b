// The checks with which calls begin, and the one lock that they all hold.
#pragma once

#include <mutex>

#include "cuda/driver/calls.hpp"
#include "cuda/driver/control.hpp"

struct CUctx_st {
  CUdevice device = 0;
};

namespace stand_in {

// Never destroyed, since a program may call the driver from its own static destructors.
template <class State>
State& the() {
  static State& state = *new State;
  return state;
}

inline Control& control() { return the<Control>(); }
inline Counters& counters() { return control().counters; }
inline const Abilities& abilities() { return control().abilities; }

// Counts a mistake of the caller's, and passes `result` on.
inline CUresult misuse(CUresult result, const char* what) {
  ++counters().misuses;
  counters().last_misuse = what;
  return result;
}

bool forked();
bool initialised();
CUcontext current_context();

// These two tell whether a call conflicts with a capture, which is then spoiled. The first is for the calls
// that the driver counts as unsafe, which depends on the thread's mode. The other is for those that wait for
// a whole context.
bool is_unsafe_in_capture();
bool conflicts_with_capture(CUcontext context);

template <class Body>
CUresult when_initialised(Body body) {
  // Before the lock, which a thread that the child lacks may hold.
  if (forked()) return misuse(CUDA_ERROR_NOT_INITIALIZED, "a call in a child forked after cuInit");
  const std::lock_guard lock{the<std::mutex>()};
  return initialised() ? body() : CUDA_ERROR_NOT_INITIALIZED;
}

template <class Body>
CUresult when_healthy(Body body) {
  return when_initialised(
      [&] { return control().sticky_error != CUDA_SUCCESS ? control().sticky_error : body(); });
}

template <class Body>
CUresult in_context(Body body) {
  return when_healthy([&] {
    return current_context() != nullptr ? body() : misuse(CUDA_ERROR_INVALID_CONTEXT, "no current context");
  });
}

// For a call that is unsafe during a capture.
template <class Body>
CUresult outside_capture(Body body) {
  return in_context([&] { return is_unsafe_in_capture() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : body(); });
}

}  // namespace stand_in
