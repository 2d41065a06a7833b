#pragma once

#include <pybind11/pybind11.h>

#include <exception>
#include <new>
#include <string_view>
#include <system_error>
#include <utility>

#include "headrace/feed/batch_id.hpp"
#include "headrace/memory/heap_failure.hpp"

namespace binding {

namespace py = pybind11;

/// Text from a worker may be cut in the middle of a character.
inline py::str lenient_text(std::string_view text) {
  return py::bytes{text}.attr("decode")("utf-8", "replace");
}

/// Puts the names of Python's arguments in place of those of the C++ options.
inline py::object in_python_terms(py::object text) {
  for (const auto& [in_cpp, in_python] : {std::pair{"LoaderOptions::", ""},
                                          {"WorkerOptions::", ""},
                                          {"Options::key", "key_file"},
                                          {"EngineOptions::", ""},
                                          {"Options::tcp.", ""},
                                          {"Options::", ""}})
    text = text.attr("replace")(in_cpp, in_python);
  return text;
}

inline py::tuple to_python(headrace::feed::BatchId id) { return py::make_tuple(id.seed, id.epoch, id.index); }

inline const char* class_for(std::error_code code) {
  using headrace::Errc;
  if (code == Errc::no_worker) return "NoWorkerError";
  if (code == Errc::dataset_mismatch) return "DatasetMismatchError";
  if (code == Errc::bad_option || code == Errc::bad_address || code == Errc::untrusted_network)
    return "ArgumentError";
  if (code == Errc::bad_state) return "StateError";
  if (code == Errc::pool_exhausted || code == Errc::short_buffer) return "NoRoomError";
  return "Error";
}

/// Raises the library's errors as the classes of `headrace_feed.errors`.
inline void translate(std::exception_ptr thrown) {
  const auto raise = [](const char* name, const auto&... arguments) {
    const py::object type = py::module_::import("headrace_feed.errors").attr(name);
    PyErr_SetObject(type.ptr(), type(arguments...).ptr());
  };
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const headrace::feed::BatchError& error) {
    raise("BatchError", in_python_terms(lenient_text(error.what())), to_python(error.id()));
  } catch (const headrace::Error& error) {
    raise(class_for(error.code()), in_python_terms(lenient_text(error.what())));
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, headrace::detail::HeapFailure{}.what());
  }
}

}  // namespace binding
