#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <utility>

#include "codec.hpp"
#include "gil.hpp"
#include "headrace/feed/any_worker.hpp"
#include "serve.hpp"

namespace binding {

namespace feed = headrace::feed;

/// A worker that makes each batch from its request's arguments. Any thread may make its calls.
class RequestWorker {
 public:
  explicit RequestWorker(feed::AnyWorker worker) : worker_{std::move(worker)} {}

  [[nodiscard]] std::string address() const { return worker_.address(); }
  void drain(double limit) noexcept { worker_.drain(std::chrono::duration<double>{limit}); }
  void stop() noexcept { worker_.stop(); }

  /// Calls `make(arguments, out)` for each request. An `Exception` from that fails the batch. Anything else
  /// stops the worker, and is raised from here.
  bool run(const py::object& make, double timeout) {
    return serve(worker_, timeout, [&](feed::BatchId /*id*/, feed::BatchWriter& writer) {
      try {
        call(make, writer);
      } catch (const py::error_already_set& error) {
        if (error.matches(PyExc_Exception)) throw std::runtime_error{error.what()};
        throw;
      }
    });
  }

 private:
  static void call(const py::object& make, feed::BatchWriter& writer) {
    struct Close {
      ~Close() { outgoing.writer = nullptr; }
      Outgoing& outgoing;
    };
    const py::object out = py::cast(Outgoing{&writer});
    const Close close{out.cast<Outgoing&>()};
    const auto arguments = writer.arguments();
    call_python(make, py::bytes{reinterpret_cast<const char*>(arguments.data()), arguments.size()}, out);
  }

  feed::AnyWorker worker_;
};

}  // namespace binding
