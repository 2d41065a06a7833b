#include "requests.hpp"

#include <pybind11/stl.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/core/limits.hpp"
#include "node.hpp"
#include "request_loader.hpp"
#include "request_worker.hpp"

namespace binding {
namespace {

/// A low `ulimit -f` leaves no room for the files of shared memory, so TCP must be there to fall back on.
Reach reach_of(bool local) {
  return local && headrace::detail::file_size_limit() >= 4 * headrace::detail::mib ? Reach::host
                                                                                   : Reach::network;
}

/// A worker that is given up is also killed, so it gets longer than the feed's default.
constexpr std::chrono::seconds longest_silence{5};

/// The trainer's prefetch bounds what a worker holds, and a batch may have any size.
constexpr std::size_t uncapped = std::size_t{1} << 42;

std::unique_ptr<RequestLoader> make_request_loader(std::string dataset,
                                                   const std::optional<std::string>& secret,
                                                   const std::optional<std::string>& key_file, bool local,
                                                   std::size_t prefetch, bool in_order, bool pinned,
                                                   std::size_t pool_bytes) {
  feed::LoaderOptions options{.prefetch = std::min(prefetch, headrace::detail::feed::max_prefetch),
                              .memory = pinned ? headrace::Memory::pinned : headrace::Memory::host,
                              .pool_bytes = pool_bytes,
                              .order = in_order ? feed::Order::repeatable : feed::Order::first_ready,
                              .dataset = std::move(dataset),
                              .worker_timeout = longest_silence,
                              .keep = true};
  // Local workers may take any time to start, and their owner notices if they cannot.
  if (local) options.no_worker_timeout = std::chrono::years{1};
  const headrace::Options node{.key = secret ? headrace::make_key(*secret) : key_in(key_file)};
  return std::make_unique<RequestLoader>(
      feed::AnyLoader{make_node(reach_of(local), node), {}, std::move(options)});
}

std::unique_ptr<RequestWorker> make_request_worker(const std::string& address, std::string dataset,
                                                   const std::optional<std::string>& secret,
                                                   const std::optional<std::string>& key_file,
                                                   bool trust_network, bool local,
                                                   std::vector<std::uint16_t> sibling_ports) {
  const feed::WorkerOptions options{.dataset = std::move(dataset),
                                    .batches = 1,
                                    .pool_bytes = uncapped,
                                    .lend_writable = local,
                                    .sibling_ports = std::move(sibling_ports),
                                    .takes_arguments = true};
  const headrace::Options node{.key = secret ? headrace::make_key(*secret) : key_in(key_file),
                               .trust_network = trust_network};
  return std::make_unique<RequestWorker>(feed::AnyWorker{make_node(reach_of(local), node), address, options});
}

}  // namespace

void bind_requests(py::module_& module) {
  using py::arg;
  py::class_<RequestLoader>(module, "RequestLoader")
      .def(py::init(&make_request_loader), py::kw_only(), arg("dataset"), arg("secret"), arg("key_file"),
           arg("local"), arg("prefetch"), arg("in_order"), arg("pinned"), arg("pool_bytes"))
      .def("add_worker", &RequestLoader::add_worker)
      .def("remove_worker", &RequestLoader::remove_worker)
      .def("stats", &RequestLoader::stats)
      .def("open_epoch", &RequestLoader::open_epoch)
      .def("request", &RequestLoader::request)
      .def("requests_wanted", &RequestLoader::requests_wanted)
      .def("wait", &RequestLoader::wait)
      .def("take", &RequestLoader::take)
      .def("close", &RequestLoader::close);

  py::class_<RequestWorker>(module, "RequestWorker")
      .def(py::init(&make_request_worker), arg("address"), py::kw_only(), arg("dataset"), arg("secret"),
           arg("key_file"), arg("trust_network"), arg("local"), arg("sibling_ports") = py::tuple{})
      .def("address", &RequestWorker::address)
      .def("run", &RequestWorker::run)
      .def("drain", &RequestWorker::drain)
      .def("stop", &RequestWorker::stop);
}

}  // namespace binding
