// The native half of the package headrace_feed. Its waits take timeouts and are repeated, so that signal
// handlers run in between.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <utility>

#include "batch.hpp"
#include "codec.hpp"
#include "engine.hpp"
#include "epoch.hpp"
#include "errors.hpp"
#include "headrace/feed/permutation.hpp"
#include "headrace/feed/rank.hpp"
#include "host.hpp"
#include "loader.hpp"
#include "pinning.hpp"
#include "requests.hpp"
#include "weights.hpp"
#include "worker.hpp"
#include "writer.hpp"

#ifdef HEADRACE_FEED_CUDA
#include "headrace/cuda.hpp"
constexpr bool has_cuda = true;
#else
constexpr bool has_cuda = false;
#endif

PYBIND11_MODULE(_native, module) {
  namespace py = pybind11;
  using headrace::feed::Permutation;

  py::register_local_exception_translator(&binding::translate);
  module.attr("has_cuda") = has_cuda;
  binding::bind_host(module);
  binding::bind_pinning(module);
  binding::bind_batch(module);
  binding::bind_loader(module);
  binding::bind_epoch(module);
  binding::bind_writer(module);
  binding::bind_worker(module);
  binding::bind_requests(module);
  binding::bind_codec(module);
  binding::bind_engine(module);
  binding::bind_weights(module);

  module.def("rank_from_environment", [] {
    const headrace::feed::Rank found = headrace::feed::rank_from_environment();
    return std::pair{found.rank, found.world_size};
  });

  py::class_<Permutation>(module, "Permutation")
      .def(py::init<std::uint64_t, std::uint64_t, std::uint64_t>())
      .def("at", &Permutation::operator[]);
}
