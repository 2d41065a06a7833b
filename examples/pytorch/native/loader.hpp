#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "batch.hpp"
#include "gil.hpp"
#include "headrace/feed/loader.hpp"
#include "node.hpp"
#include "stats.hpp"

namespace binding {

/// A loader that any Python thread may use or close.
class Loader {
 public:
  Loader(const std::vector<std::string>& workers, feed::LoaderOptions options) {
    const WithoutGil released;
    loader_ = std::make_shared<feed::Loader<Node>>(workers, std::move(options));
  }

  /// For the calls that the library allows on any thread. `call` runs without the GIL.
  template <class Call>
  auto shared(Call call) {
    std::shared_ptr<feed::AnyLoader> loader = loader_;
    if (!loader) throw headrace::Error{headrace::Errc::closed, "the loader is closed"};
    const WithoutGil released;
    return call(*std::exchange(loader, nullptr));
  }

  /// For the rest.
  template <class Call>
  auto alone(Call call) {
    return shared([&](feed::AnyLoader& loader) {
      // With one mutex, a thread that polls for a batch would never let another in.
      std::unique_lock queue{queue_};
      const std::lock_guard turn{turn_};
      queue.unlock();
      return call(loader);
    });
  }

  void close() {
    std::shared_ptr<feed::AnyLoader> last = std::move(loader_);
    const WithoutGil released;
    last.reset();
  }

 private:
  /// The GIL guards the pointer.
  std::shared_ptr<feed::AnyLoader> loader_;
  std::mutex queue_;
  std::mutex turn_;
};

struct Epoch {
  /// Whether the wait is over, and then the batch, or none at the end.
  std::pair<bool, std::shared_ptr<SharedBatch>> poll(double timeout) {
    return loader->alone([&](feed::AnyLoader& /*alive*/) -> std::pair<bool, std::shared_ptr<SharedBatch>> {
      if (!epoch.wait(std::chrono::duration<double>{timeout})) return {false, nullptr};
      std::optional<feed::Batch> batch = epoch.next();
      return {true, batch ? std::make_shared<SharedBatch>(std::move(*batch)) : nullptr};
    });
  }

  std::shared_ptr<Loader> loader;
  feed::Epoch epoch;
};

inline std::shared_ptr<Loader> make_loader(const std::vector<std::string>& workers, std::uint64_t seed,
                                           std::uint32_t rank, std::uint32_t world_size, std::size_t prefetch,
                                           bool pinned, std::optional<int> gpu, std::size_t pool_bytes,
                                           bool first_ready, bool pad, const std::string& on_error,
                                           std::uint32_t retries, std::string dataset,
                                           double no_worker_timeout, double worker_timeout,
                                           double hold_timeout, const std::optional<std::string>& key_file) {
  using headrace::Memory;
  const auto duration = [](double seconds) {
    if (!(seconds >= 0)) throw py::value_error{"a timeout must be 0 or more seconds"};
    return headrace::Timeout{std::chrono::duration<double>{seconds}}.duration();
  };
  if (on_error != "raise" && on_error != "retry" && on_error != "skip")
    throw py::value_error{"on_error must be 'raise', 'retry' or 'skip', not '" + on_error + "'"};
  const Memory host = pinned ? Memory::pinned : Memory::host;
  const feed::OnError policy = on_error == "raise"   ? feed::OnError::raise
                               : on_error == "retry" ? feed::OnError::retry
                                                     : feed::OnError::skip;
  feed::LoaderOptions options{
      .seed = seed,
      .rank = rank,
      .world_size = world_size,
      .prefetch = prefetch,
      .memory = gpu ? Memory::cuda(*gpu) : host,
      .pool_bytes = pool_bytes,
      // A lent batch is read-only, and PyTorch takes every tensor to be writable.
      .borrow = false,
      .order = first_ready ? feed::Order::first_ready : feed::Order::repeatable,
      .pad = pad,
      .on_error = policy,
      .retries = retries,
      .dataset = std::move(dataset),
      .no_worker_timeout = duration(no_worker_timeout),
      .worker_timeout = duration(worker_timeout),
      .hold_timeout = duration(hold_timeout),
      .node = {.key = key_in(key_file)},
  };
  return std::make_shared<Loader>(workers, std::move(options));
}

inline void bind_loader(py::module_& module) {
  using Any = feed::AnyLoader;
  py::class_<Epoch>(module, "Epoch").def("poll", &Epoch::poll);

  py::class_<Loader, std::shared_ptr<Loader>>(module, "Loader")
      .def(py::init(&make_loader))
      .def("close", &Loader::close)
      .def("epoch",
           [](const std::shared_ptr<Loader>& self, std::uint64_t number) {
             return Epoch{self, self->alone([&](Any& loader) { return loader.epoch(number); })};
           })
      .def("current_epoch",
           [](Loader& self) { return self.alone([](Any& loader) { return loader.current_epoch(); }); })
      .def("try_steps",
           [](Loader& self, double timeout) {
             return self.alone(
                 [&](Any& loader) { return loader.try_steps(std::chrono::duration<double>{timeout}); });
           })
      .def("state", [](Loader& self) { return self.alone([](Any& loader) { return loader.state(); }); })
      .def("restore",
           [](Loader& self, const std::string& state) {
             self.alone([&](Any& loader) { loader.restore(state); });
           })
      .def("add_worker",
           [](Loader& self, const std::string& address) {
             self.shared([&](Any& loader) { loader.add_worker(address); });
           })
      .def("remove_worker",
           [](Loader& self, const std::string& address) {
             return self.shared([&](Any& loader) { return loader.remove_worker(address); });
           })
      .def("stats",
           [](Loader& self) { return to_python(self.shared([](Any& loader) { return loader.stats(); })); })
      .def("prometheus", [](Loader& self) {
        return lenient_text(self.shared([](Any& loader) { return to_prometheus(loader.stats()); }));
      });
}

}  // namespace binding
