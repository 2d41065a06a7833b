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
#include "delivery.hpp"
#include "gil.hpp"
#include "headrace/feed/loader.hpp"
#include "node.hpp"
#include "stats.hpp"

namespace binding {

/// A loader that any Python thread may use or close.
class Loader {
 public:
  /// Both are null at the end of the epoch.
  struct Taken {
    std::shared_ptr<SharedBatch> batch;
    std::shared_ptr<Delivery> delivery;
  };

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
      undo_dropped(loader);
      return call(loader);
    });
  }

  /// For those that change the position. A batch that is being converted is put back first.
  template <class Call>
  auto moving(Call call) {
    return alone([&](feed::AnyLoader& loader) {
      if (last_) last_->change(Delivery::State::converting, Delivery::State::dropped);
      undo_dropped(loader);
      last_.reset();
      return call(loader);
    });
  }

  /// Gives nothing on timeout.
  std::optional<Taken> take(feed::Epoch& epoch, std::chrono::duration<double> timeout) {
    return moving([&](feed::AnyLoader& loader) -> std::optional<Taken> {
      if (!epoch.wait(timeout)) return std::nullopt;
      auto delivery = std::make_shared<Delivery>(loader.state());
      std::optional<feed::Batch> batch = epoch.next();
      if (!batch) return Taken{};
      last_ = std::move(delivery);
      return Taken{std::make_shared<SharedBatch>(std::move(*batch)), last_};
    });
  }

  /// A batch that is being converted does not count yet.
  std::string state() {
    return alone([&](feed::AnyLoader& loader) {
      return last_ && last_->state() != Delivery::State::returned ? last_->before() : loader.state();
    });
  }

  /// A thread holds this from `take` until the batch is returned, or threads would put back each other's. A
  /// signal handler may take it again.
  [[nodiscard]] std::recursive_timed_mutex& delivering() noexcept { return delivering_; }

  void close() {
    std::shared_ptr<feed::AnyLoader> last = std::move(loader_);
    const WithoutGil released;
    last.reset();
  }

 private:
  /// The batch is made again, since `convert` may have written to it.
  void undo_dropped(feed::AnyLoader& loader) {
    if (!last_ || last_->state() != Delivery::State::dropped) return;
    loader.restore(last_->before());
    last_.reset();
  }

  /// The GIL guards the pointer.
  std::shared_ptr<feed::AnyLoader> loader_;
  std::mutex queue_;
  std::mutex turn_;
  /// This is of the batch that was taken last. `turn_` guards the pointer.
  std::shared_ptr<Delivery> last_;
  std::recursive_timed_mutex delivering_;
};

inline std::shared_ptr<Loader> make_loader(const std::vector<std::string>& workers, std::uint64_t seed,
                                           std::uint32_t rank, std::uint32_t world_size, std::size_t prefetch,
                                           bool pinned, std::optional<int> gpu, std::size_t pool_bytes,
                                           bool first_ready, bool pad, const std::string& on_error,
                                           std::uint32_t retries, std::string dataset,
                                           double no_worker_timeout, double worker_timeout,
                                           double hold_timeout, const std::optional<std::string>& key_file,
                                           double batch_timeout, bool second_tries, bool uneven,
                                           bool prefetch_next_epoch) {
  using headrace::Memory;
  const auto duration = [](double seconds) {
    return headrace::Timeout{std::chrono::duration<double>{seconds}}.duration();
  };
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
      .batch_timeout = duration(batch_timeout),
      .second_tries = second_tries,
      .uneven = uneven,
      .prefetch_next_epoch = prefetch_next_epoch,
  };
  return std::make_shared<Loader>(workers, std::move(options));
}

inline void bind_loader(py::module_& module) {
  using Any = feed::AnyLoader;
  py::class_<Loader, std::shared_ptr<Loader>>(module, "Loader")
      .def(py::init(&make_loader))
      .def("close", &Loader::close)
      .def("current_epoch",
           [](Loader& self) { return self.alone([](Any& loader) { return loader.current_epoch(); }); })
      .def("try_steps",
           [](Loader& self, double timeout) {
             return self.alone(
                 [&](Any& loader) { return loader.try_steps(std::chrono::duration<double>{timeout}); });
           })
      .def("state", &Loader::state)
      .def("restore",
           [](Loader& self, const std::string& state) {
             self.moving([&](Any& loader) { loader.restore(state); });
           })
      .def("restore_all",
           [](Loader& self, const std::vector<std::string>& states) {
             self.moving([&](Any& loader) { loader.restore_all(states); });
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
