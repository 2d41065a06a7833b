#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "batch.hpp"
#include "delivery.hpp"
#include "gil.hpp"
#include "loader.hpp"

namespace binding {

/// This is the base of the package's iterator. Its `__next__` is native, so no Python code runs between
/// counting a batch and returning it.
class Epoch {
 public:
  Epoch(std::shared_ptr<Loader> loader, std::uint64_t number, bool afresh)
      : loader_{std::move(loader)}, epoch_{loader_->moving([&](feed::AnyLoader& inner) {
          return afresh ? inner.restart_epoch(number) : inner.epoch(number);
        })} {}

  /// `self` has the methods `_poll_seconds` and `_wrap`. Signal handlers run, and may raise, in either.
  py::object next(py::handle self) {
    Receipt::on_asked(served_);
    while (!ended_) {
      const std::chrono::duration<double> timeout{call_python(self.attr("_poll_seconds")).cast<double>()};
      std::unique_lock one_delivery{loader_->delivering(), std::defer_lock};
      if (!lock_within(one_delivery, timeout)) continue;
      const std::optional<Loader::Taken> taken = loader_->take(epoch_, timeout);
      if (!taken) continue;
      ended_ = !taken->batch;
      if (ended_) break;
      served_ = Receipt::here();
      if (py::object batch = deliver(self, *taken)) return batch;
    }
    throw py::stop_iteration{};
  }

 private:
  template <class Lock>
  static bool lock_within(Lock& lock, std::chrono::duration<double> timeout) {
    if (lock.try_lock()) return true;
    const WithoutGil released;
    return lock.try_lock_for(timeout);
  }

  /// Gives null if the loader was moved meanwhile, which has put the batch back.
  static py::object deliver(py::handle self, const Loader::Taken& taken) {
    using State = Delivery::State;
    struct DropUnlessReturned {
      ~DropUnlessReturned() { delivery.change(State::converting, State::dropped); }
      Delivery& delivery;
    };
    const DropUnlessReturned guard{*taken.delivery};
    py::object batch = call_python(self.attr("_wrap"), taken.batch);
    batch.attr("_receipt") = Receipt::issue(taken.delivery);
    if (park_at_exit(&PyErr_CheckSignals) != 0) throw py::error_already_set{};
    if (!taken.delivery->change(State::converting, State::returned)) return {};
    return batch;
  }

  std::shared_ptr<Loader> loader_;
  feed::Epoch epoch_;
  /// The GIL guards these two.
  bool ended_ = false;
  Receipt::Place served_;
};

inline void bind_epoch(py::module_& module) {
  py::class_<Epoch>(module, "Epoch")
      .def(py::init<std::shared_ptr<Loader>, std::uint64_t, bool>())
      .def("__next__", [](py::handle self) { return self.cast<Epoch&>().next(self); });
}

}  // namespace binding
