#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <exception>
#include <stdexcept>

#include "gil.hpp"
#include "headrace/feed/any_worker.hpp"

namespace binding {

/// Runs the worker for that many seconds, and calls `make(id, writer)` with the GIL for each batch. A Python
/// exception from that stops the worker, and is raised from here. Any other only fails its batch.
template <class Make>
bool serve(headrace::feed::AnyWorker& worker, double seconds, Make make) {
  std::exception_ptr fatal;
  WithoutGil released;
  const auto callback = [&](headrace::feed::BatchId id, headrace::feed::BatchWriter& writer) {
    released.with_gil([&] {
      try {
        make(id, writer);
      } catch (const py::error_already_set&) {
        // This comes before the batch is finished, so that its trainer asks another worker and sees no
        // failure.
        worker.stop();
        fatal = std::current_exception();
        throw std::runtime_error{"the worker was interrupted"};
      }
    });
  };
  const bool running = worker.run(callback, std::chrono::duration<double>{seconds});
  if (fatal) std::rethrow_exception(fatal);
  return running;
}

}  // namespace binding
