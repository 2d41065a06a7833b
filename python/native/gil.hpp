#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

namespace binding {

namespace py = pybind11;

/// Runs a call into Python. Before 3.14, an exiting interpreter ends any other thread that asks for the GIL,
/// and unwinding its C++ frames would crash, so the thread sleeps here instead.
template <class Call>
auto park_at_exit(Call call) {
  try {
    return call();
  } catch (const abi::__forced_unwind&) {
    for (;;) ::pause();
  }
}

/// Calls a Python function, and throws what it raises.
template <class... Arguments>
py::object call_python(const py::object& function, const Arguments&... arguments) {
  const py::tuple packed = py::make_tuple(arguments...);
  auto result = py::reinterpret_steal<py::object>(
      park_at_exit([&] { return PyObject_CallObject(function.ptr(), packed.ptr()); }));
  if (!result) throw py::error_already_set{};
  return result;
}

/// While it lives, other Python threads run.
class WithoutGil {
 public:
  WithoutGil() noexcept : thread_{PyEval_SaveThread()} {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { take(); }

  /// Takes the GIL back for one call.
  template <class Call>
  void with_gil(Call call) {
    struct Release {
      ~Release() { PyEval_SaveThread(); }
    };
    take();
    const Release release;
    call();
  }

 private:
  void take() noexcept {
    park_at_exit([&] { PyEval_RestoreThread(thread_); });
  }

  PyThreadState* thread_;
};

/// Makes a call while other Python threads run.
template <class Call>
auto without_gil(Call call) {
  const WithoutGil released;
  return call();
}

}  // namespace binding
