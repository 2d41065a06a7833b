// Quick equals of PyTorch's `default_collate` and `default_convert`. They handle only the values whose result
// is certain, and hand any other to PyTorch, which therefore raises every error.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "codec_part.hpp"

namespace binding::codec {

/// Raises `RecursionError` before a value that contains itself can overflow the stack.
class RecursionGuard {
 public:
  RecursionGuard() {
    if (Py_EnterRecursiveCall(" while collating a batch") != 0) throw py::error_already_set{};
  }
  RecursionGuard(const RecursionGuard&) = delete;
  RecursionGuard& operator=(const RecursionGuard&) = delete;
  ~RecursionGuard() { Py_LeaveRecursiveCall(); }
};

inline bool is_list_or_tuple(py::handle value) noexcept {
  return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr());
}

/// A tuple cannot change while other Python code runs, as a list can.
inline py::tuple as_tuple(py::handle sequence) { return checked(PySequence_Tuple(sequence.ptr())); }

inline std::span<PyObject* const> items_of(const py::tuple& items) noexcept {
  return {PySequence_Fast_ITEMS(items.ptr()), static_cast<std::size_t>(PyTuple_GET_SIZE(items.ptr()))};
}

/// Collates as PyTorch does in a worker, but gives a `Stack` in place of a tensor.
class Collation {
 public:
  /// `fallback` collates what this cannot. The program has its own functions for the tuple of `custom_types`.
  Collation(py::object fallback, py::object custom_types)
      : fallback_{std::move(fallback)}, custom_types_{std::move(custom_types)} {}

  [[nodiscard]] py::object operator()(py::handle samples) const {
    const RecursionGuard guard;
    py::object batch = try_collate(samples);
    return batch ? batch : call_python(fallback_, samples);
  }

 private:
  /// This, and each function that it calls, gives null for samples that it cannot collate.
  [[nodiscard]] py::object try_collate(py::handle given) const {
    if (!is_list_or_tuple(given)) return {};
    const py::tuple samples = as_tuple(given);
    if (samples.empty()) return {};
    PyObject* const first = items_of(samples).front();
    if (py::isinstance(first, custom_types_)) return {};
    if (PyUnicode_CheckExact(first) || PyBytes_CheckExact(first))
      return py::reinterpret_borrow<py::object>(given);
    if (!std::ranges::all_of(items_of(samples),
                             [&](PyObject* each) { return Py_TYPE(each) == Py_TYPE(first); }))
      return {};
    if (torch_.is_tensor(first) || torch_.is_array(first) || torch_.is_mapped_array(first))
      return stack(samples);
    if (PyLong_CheckExact(first)) return integers(samples);
    if (PyFloat_CheckExact(first)) return numbers<double>(samples, PyFloat_AsDouble);
    if (PyBool_Check(first)) return numbers<bool>(samples, [](PyObject* each) { return each == Py_True; });
    if (PyDict_CheckExact(first)) return by_key(samples);
    if (is_list_or_tuple(first)) return by_position(samples);
    if (!is_plain_named_tuple(first)) return {};
    const py::object fields = by_position(samples);
    return fields ? py::type::handle_of(first)(*fields) : fields;
  }

  /// The constructor of a class that derives from a named tuple might look at its arguments.
  static bool is_plain_named_tuple(PyObject* value) {
    return Py_TYPE(value)->tp_base == &PyTuple_Type && PyTuple_GET_SIZE(Py_TYPE(value)->tp_bases) == 1 &&
           py::hasattr(value, "_fields") && py::hasattr(value, "_field_defaults");
  }

  [[nodiscard]] py::object stack(const py::tuple& samples) const {
    Stack made{{{}, {}, samples}};
    made.sources.reserve(samples.size());
    for (PyObject* const sample : items_of(samples)) {
      std::optional<Elements> view =
          torch_.is_tensor(sample) ? torch_.tensor_elements(sample) : torch_.array_elements(sample);
      // PyTorch refuses an array that runs backwards.
      if (!view || std::ranges::any_of(view->axes, [](Axis axis) { return axis.stride < 0; })) return {};
      made.sources.push_back(std::move(*view));
      const Elements& first = made.sources.front();
      const Elements& last = made.sources.back();
      if (last.type != first.type ||
          !std::ranges::equal(last.axes, first.axes, {}, &Axis::extent, &Axis::extent))
        return {};
    }
    Axes axes = made.sources.front().axes;
    if (axes.size() == max_part_rank || count_of(axes) == 0) return {};
    axes.insert(axes.begin(), {std::ssize(made.sources), 0});
    made.layout = {Kind::tensor, made.sources.front().type, row_major(std::move(axes))};
    return py::cast(std::move(made));
  }

  static py::object integers(const py::tuple& samples) {
    bool all_fit = true;
    const py::object made = numbers<std::int64_t>(samples, [&](PyObject* each) {
      int overflow = 0;
      const std::int64_t value = PyLong_AsLongLongAndOverflow(each, &overflow);
      all_fit &= overflow == 0;
      return value;
    });
    return all_fit ? made : py::object{};
  }

  template <class T, class Read>
  static py::object numbers(const py::tuple& samples, Read read) {
    const py::ssize_t count = std::ssize(items_of(samples));
    const py::object owner = checked(PyBytes_FromStringAndSize(nullptr, count * py::ssize_t{sizeof(T)}));
    auto* const data = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(owner.ptr()));
    std::byte* to = data;
    for (PyObject* const sample : items_of(samples)) {
      const T value = read(sample);
      std::memcpy(to, &value, sizeof value);
      to += sizeof value;
    }
    constexpr DType type = headrace::feed::dtype_of<T>;
    return py::cast(Stack{{{Kind::tensor, type, {{count, 1}}}, {{data, type, {{count, 1}}}}, owner}});
  }

  [[nodiscard]] py::object by_key(const py::tuple& samples) const {
    py::dict batch;
    for (const py::handle key : checked(PyDict_Keys(items_of(samples).front()))) {
      py::list column;
      for (PyObject* const sample : items_of(samples)) {
        PyObject* const value = PyDict_GetItem(sample, key.ptr());
        if (value == nullptr) return {};
        column.append(py::handle{value});
      }
      batch[key] = (*this)(column);
    }
    return batch;
  }

  /// Each column is a tuple, which is how a column of strings comes out of PyTorch.
  [[nodiscard]] py::object by_position(const py::tuple& samples) const {
    std::vector<py::tuple> rows;
    for (PyObject* const sample : items_of(samples)) {
      rows.push_back(as_tuple(sample));
      if (rows.back().size() != rows.front().size()) return {};
    }
    py::list batch;
    for (std::size_t position = 0; position < rows.front().size(); ++position) {
      const py::tuple column{rows.size()};
      for (std::size_t row = 0; row < rows.size(); ++row)
        column[row] = py::handle{items_of(rows[row])[position]};
      batch.append((*this)(column));
    }
    return batch;
  }

  const Torch& torch_ = Torch::get();
  py::object fallback_;
  py::object custom_types_;
};

/// Converts one sample as PyTorch does. `fallback` converts what this cannot.
inline py::object convert(py::handle sample, const py::object& fallback) {
  PyObject* const raw = sample.ptr();
  if (Torch::get().is_tensor(sample) || PyLong_CheckExact(raw) || PyFloat_CheckExact(raw) ||
      PyUnicode_CheckExact(raw) || PyBytes_CheckExact(raw) || PyBool_Check(raw) || sample.is_none()) {
    return py::reinterpret_borrow<py::object>(sample);
  }
  const RecursionGuard guard;
  if (PyDict_CheckExact(raw)) {
    py::dict converted = checked(PyDict_Copy(raw));
    // Replacing the value of a key does not disturb an iteration.
    for (const auto [key, value] : converted) {
      const py::object result = convert(value, fallback);
      if (!result.is(value)) converted[key] = result;
    }
    return converted;
  }
  if (!is_list_or_tuple(sample)) return call_python(fallback, sample);
  py::list converted;
  for (const py::handle item : as_tuple(sample)) converted.append(convert(item, fallback));
  return converted;
}

}  // namespace binding::codec
