#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <memory>
#include <utility>

namespace binding {

namespace py = pybind11;

/// Lets the library own a Python object, and let go of it on any thread. A progress thread must never wait
/// for the GIL, so the object goes on a list, which the interpreter's main thread is asked to empty.
class SharedObject {
 public:
  static std::shared_ptr<void> make(py::object object) {
    return {new SharedObject{std::move(object)}, &release};
  }

  /// Drops the objects that the library has let go of. The caller must hold the GIL.
  static void drop_released() noexcept {
    for (const SharedObject* next = released().exchange(nullptr); next != nullptr;)
      delete std::exchange(next, next->next_);
  }

 private:
  explicit SharedObject(py::object object) noexcept : object_{std::move(object)} {}

  static std::atomic<SharedObject*>& released() noexcept {
    static constinit std::atomic<SharedObject*> first{nullptr};
    return first;
  }

  static void release(SharedObject* shared) noexcept {
    SharedObject* before = released().load();
    do {
      shared->next_ = before;
    } while (!released().compare_exchange_weak(before, shared));
    // If the interpreter's queue is full, the next `drop_released` serves.
    if (before == nullptr && Py_IsInitialized() != 0) Py_AddPendingCall(&on_pending_call, nullptr);
  }

  static int on_pending_call(void* /*unused*/) noexcept {
    drop_released();
    return 0;
  }

  py::object object_;
  SharedObject* next_ = nullptr;
};

}  // namespace binding
