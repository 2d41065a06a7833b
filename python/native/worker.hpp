#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "errors.hpp"
#include "gil.hpp"
#include "headrace/feed/worker.hpp"
#include "node.hpp"
#include "serve.hpp"
#include "writer.hpp"

namespace binding {

class Worker {
 public:
  Worker(const std::string& addresses, const feed::WorkerOptions& options)
      : worker_{addresses, options}, rooms_{Node{}.allocate(options.pool_bytes)} {}

  [[nodiscard]] std::string address() const { return worker_.address(); }
  [[nodiscard]] std::string last_refusal() const { return worker_.listener_stats().last_refusal; }
  void stop() noexcept { worker_.stop(); }

  /// `make(id, writer)` gives None, or the bytes of a message that fails the batch. What it raises stops the
  /// worker, and is raised from here.
  bool run(const py::function& make, double timeout) {
    return serve(worker_, timeout,
                 [&](feed::BatchId id, feed::BatchWriter& writer) { call(make, id, writer); });
  }

 private:
  void call(const py::function& make, feed::BatchId id, feed::BatchWriter& inner) {
    const auto writer = std::make_shared<Writer>(inner, rooms_);
    const py::tuple arguments = py::make_tuple(to_python(id), writer);
    const auto failure = py::reinterpret_steal<py::object>(
        park_at_exit([&] { return PyObject_CallObject(make.ptr(), arguments.ptr()); }));
    writer->close();
    if (!failure) throw py::error_already_set{};
    if (!failure.is_none()) throw std::runtime_error{failure.cast<std::string>()};
  }

  feed::Worker<Node> worker_;
  headrace::Pool rooms_;
};

inline void bind_worker(py::module_& module) {
  py::class_<Worker>(module, "Worker")
      .def(py::init([](const std::string& addresses, std::string dataset, std::uint64_t batches,
                       std::size_t pool_bytes, bool trust_network, const std::optional<std::string>& key_file,
                       bool takes_arguments) {
        const WithoutGil released;
        return std::make_unique<Worker>(
            addresses, feed::WorkerOptions{.dataset = std::move(dataset),
                                           .batches = batches,
                                           .pool_bytes = pool_bytes,
                                           .node = {.key = key_in(key_file), .trust_network = trust_network},
                                           .takes_arguments = takes_arguments});
      }))
      .def("address", &Worker::address)
      .def("last_refusal", &Worker::last_refusal)
      .def("run", &Worker::run)
      .def("stop", &Worker::stop);
}

}  // namespace binding
