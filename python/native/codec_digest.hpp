// Digests a value, so that equal values have equal digests in any process.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "codec_collate.hpp"

namespace binding::codec {

/// A saved state may hold a digest, so the digest of a value must not change between releases.
class Digest {
 public:
  /// `contents(value)` gives what to digest in place of a value that this does not know, or else `None`.
  explicit Digest(py::object contents) noexcept : contents_{std::move(contents)} {}

  std::uint64_t operator()(py::handle value) {
    // A value may contain itself.
    if (path_.size() == max_depth || std::ranges::find(path_, value.ptr()) != path_.end()) return 0;
    path_.push_back(value.ptr());
    const std::uint64_t digest = of_value(value);
    path_.pop_back();
    return digest;
  }

 private:
  enum Tag : std::uint8_t { number = 1, text, sequence, mapping, set, dense };

  static constexpr std::size_t max_depth = 32;
  /// Of anything larger, it reads this many runs of bytes, evenly spread.
  static constexpr std::int64_t runs = 8;
  static constexpr std::int64_t run_size = 64;

  static std::uint64_t mix(std::uint64_t state, std::uint64_t word) noexcept {
    const std::uint64_t product = (state * 0x9e37'79b9'7f4a'7c15U + word) * 0xbf58'476d'1ce4'e5b9U;
    return product ^ product >> 29;
  }

  std::uint64_t of_value(py::handle value) {
    PyObject* const raw = value.ptr();
    if (value.is_none()) return 0;
    if (PyLong_CheckExact(raw) || PyBool_Check(raw) || PyFloat_CheckExact(raw)) return of_number(raw);
    if (PyUnicode_CheckExact(raw)) {
      return of_text(PyUnicode_DATA(raw), PyUnicode_GetLength(raw) * static_cast<int>(PyUnicode_KIND(raw)));
    }
    if (PyBytes_CheckExact(raw)) return of_text(PyBytes_AS_STRING(raw), PyBytes_GET_SIZE(raw));
    if (is_list_or_tuple(value)) {
      std::uint64_t state = sequence;
      for (const py::handle item : as_tuple(value)) state = mix(state, (*this)(item));
      return state;
    }
    if (PyDict_CheckExact(raw)) return of_unordered(mapping, checked(PyDict_Items(raw)));
    if (PyAnySet_CheckExact(raw)) return of_unordered(set, as_tuple(value));
    if (is_stack(value)) {
      const auto& stack = value.cast<const Stack&>();
      return of_dense(stack.layout.axes, {stack.sources.data(), stack.sources.size()});
    }
    std::optional<Elements> view;
    if (Torch::get().is_tensor(value)) view = Torch::get().tensor_elements(value);
    if (Torch::get().is_array(value)) view = Torch::get().array_elements(value);
    return view ? of_dense(view->axes, {&*view, 1}) : (*this)(call_python(contents_, value));
  }

  /// Python gives equal numbers the same hash in every process, but hashes a NaN by its address.
  static std::uint64_t of_number(PyObject* value) {
    if (PyFloat_CheckExact(value) && std::isnan(PyFloat_AS_DOUBLE(value))) return number;
    return mix(number, static_cast<std::uint64_t>(py::hash(value)));
  }

  static std::uint64_t of_text(const void* data, std::int64_t size) {
    const Elements bytes{static_cast<const std::byte*>(data), DType::uint8, {{size, 1}}};
    return mix(text, of_dense(bytes.axes, {&bytes, 1}));
  }

  std::uint64_t of_unordered(Tag tag, const py::object& items) {
    std::uint64_t sum = 0;
    for (const py::handle item : items) sum += mix(tag, (*this)(item));
    return mix(tag, sum);
  }

  /// It reads elements by their numbers, so neither strides nor stacking change the result.
  static std::uint64_t of_dense(std::span<const Axis> axes, std::span<const Elements> sources) {
    std::uint64_t state = mix(dense, static_cast<std::uint64_t>(sources.front().type));
    for (const Axis axis : axes) state = mix(state, static_cast<std::uint64_t>(axis.extent));
    const std::int64_t count = count_of(axes);
    const std::int64_t run_length = run_size / static_cast<std::int64_t>(size_of(sources.front().type));
    std::array<std::uint64_t, runs * run_size / 8> words{};
    auto* const start = reinterpret_cast<std::byte*>(words.data());
    std::byte* end = start;
    if (count <= runs * run_length) {
      end = read_run(sources, 0, count, end);
    } else {
      for (std::int64_t run = 0; run < runs; ++run)
        end = read_run(sources, (count - run_length) * run / (runs - 1), run_length, end);
    }
    for (const std::uint64_t word : std::span{words}.first(static_cast<std::size_t>(end - start + 7) / 8))
      state = mix(state, word);
    return state;
  }

  static std::byte* read_run(std::span<const Elements> sources, std::int64_t first, std::int64_t length,
                             std::byte* to) {
    const std::int64_t each = count_of(sources.front().axes);
    while (length != 0) {
      const Elements& source = sources[static_cast<std::size_t>(first / each)];
      const std::int64_t adjacent = is_row_major(source.axes) ? std::min(length, each - first % each) : 1;
      to =
          std::copy_n(source.at(first % each), static_cast<std::size_t>(adjacent) * size_of(source.type), to);
      first += adjacent;
      length -= adjacent;
    }
    return to;
  }

  py::object contents_;
  std::vector<PyObject*> path_;
};

}  // namespace binding::codec
