#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace binding {

namespace py = pybind11;

/// Follows a batch from the library, which has counted it, to the trainer. An exception can drop it on the
/// way, and the loader then goes back to the state before it. Any thread may use it.
class Delivery {
 public:
  enum class State : std::uint8_t { converting, returned, dropped };

  explicit Delivery(std::string before) noexcept : before_{std::move(before)} {}

  [[nodiscard]] const std::string& before() const noexcept { return before_; }
  [[nodiscard]] State state() const noexcept { return state_; }

  /// Gives false, and does nothing, unless it is in the state `from`.
  bool change(State from, State to) noexcept { return state_.compare_exchange_strong(from, to); }

 private:
  const std::string before_;
  std::atomic<State> state_{State::converting};
};

/// Python runs signal handlers once more after `next()` has returned, before it stores the result. If one
/// raises, the batch is destroyed while that exception unwinds the very instruction that asked for it. The
/// batch owns a receipt, which notices that. Every call needs the GIL.
class Receipt {
 public:
  /// Names one run of one instruction, as nearly as that can be told.
  struct Place {
    /// This is only compared.
    const void* frame = nullptr;
    long offset = -1;
    std::uint64_t round = 0;

    friend bool operator==(const Place&, const Place&) = default;
  };

  static Place here() noexcept {
    const py::error_scope kept;
    auto* const frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    if (frame == nullptr) return {};
    const auto offset = py::reinterpret_steal<py::object>(PyObject_GetAttrString(frame, "f_lasti"));
    return {frame, offset ? PyLong_AsLong(offset.ptr()) : -1, rounds()};
  }

  /// An iterator that gave its last batch at `served` is asked again. If that is here, a loop has gone round,
  /// so the trainer has seen the batches that `enumerate` or `zip` still holds, and they stay consumed.
  static void on_asked(const Place& served) noexcept {
    if (served == here()) ++rounds();
  }

  /// This is a plain capsule, since pybind11's destructors hide the exception.
  static py::object issue(std::shared_ptr<Delivery> delivery) {
    std::unique_ptr<Receipt> receipt{new Receipt{std::move(delivery)}};
    auto capsule = py::reinterpret_steal<py::object>(PyCapsule_New(receipt.get(), nullptr, &destroy));
    if (!capsule) throw py::error_already_set{};
    [[maybe_unused]] const auto* const owned_by_capsule = receipt.release();
    return capsule;
  }

 private:
  explicit Receipt(std::shared_ptr<Delivery> delivery) noexcept : delivery_{std::move(delivery)} {}

  static std::uint64_t& rounds() noexcept {
    thread_local std::uint64_t count = 0;
    return count;
  }

  static void destroy(PyObject* capsule) noexcept {
    const std::unique_ptr<Receipt> receipt{static_cast<Receipt*>(PyCapsule_GetPointer(capsule, nullptr))};
    if (PyErr_Occurred() != nullptr && here() == receipt->caller_)
      receipt->delivery_->change(Delivery::State::returned, Delivery::State::dropped);
  }

  std::shared_ptr<Delivery> delivery_;
  Place caller_ = here();
};

}  // namespace binding
