// Decides how the bytes of a tensor or an array are sent.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "codec_torch.hpp"

namespace binding::codec {

/// A dense tensor or array that is yet to be written. Its bytes are its sources, one after another.
// NOLINTNEXTLINE(bugprone-exception-escape): moving a small_vector only seems able to allocate.
struct Part {
  Layout layout;
  boost::container::small_vector<Elements, 1> sources;
  /// This keeps the sources alive.
  py::object owner;

  std::byte* copy_to(std::byte* to, Stores stores) const {
    for (const Elements& source : sources) to = source.copy_to(to, stores);
    return to;
  }
};

/// Stands in a collated batch for a tensor that encoding will stack. It is row-major, and its sources are of
/// one size.
struct Stack : Part {};  // NOLINT(bugprone-exception-escape)

inline bool is_stack(py::handle value) {
  static const py::handle type = py::type::handle_of<Stack>();
  return has_type(value, type);
}

/// Makes a part of just the elements that the view reaches, with its dimensions in the same order in memory.
inline Part packed_part(const Elements& view, py::handle owner) {
  std::vector<std::size_t> order(view.axes.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::erase_if(order, [&](std::size_t axis) { return view.axes[axis].stride == 0; });
  std::ranges::sort(order, [&](std::size_t left, std::size_t right) {
    return std::pair{view.axes[right].stride, left} < std::pair{view.axes[left].stride, right};
  });
  Elements source{view.data, view.type, {}};
  for (const std::size_t axis : order) source.axes.push_back(view.axes[axis]);
  const Axes packed = row_major(source.axes);
  Layout layout{Kind::tensor, view.type, view.axes};
  for (std::size_t place = 0; place < order.size(); ++place) layout.axes[order[place]] = packed[place];
  return {std::move(layout), {std::move(source)}, py::reinterpret_borrow<py::object>(owner)};
}

/// A tensor keeps its strides, as through PyTorch's loader, unless that would send gaps.
inline Part tensor_part(Elements view, py::handle owner) {
  const std::int64_t span = span_of(view.axes);
  std::int64_t distinct = std::min<std::int64_t>(span, 1);
  for (const Axis axis : view.axes) distinct *= axis.stride != 0 ? axis.extent : 1;
  if (span > distinct) return packed_part(view, owner);
  Part part{{Kind::tensor, view.type, std::move(view.axes)}, {}, py::reinterpret_borrow<py::object>(owner)};
  part.sources.push_back({view.data, view.type, {{span, 1}}});
  return part;
}

/// An array becomes row-major, unless it is column-major, as through `pickle`.
inline Part array_part(Elements view, py::handle owner) {
  const bool column_major = count_of(view.axes) != 0 && !is_row_major(view.axes) &&
                            is_row_major(Axes{view.axes.rbegin(), view.axes.rend()});
  if (column_major) std::ranges::reverse(view.axes);
  Part part{{Kind::array, view.type, row_major(view.axes)}, {}, py::reinterpret_borrow<py::object>(owner)};
  if (column_major) std::ranges::reverse(part.layout.axes);
  part.sources.push_back(std::move(view));
  return part;
}

/// Gives nothing for a value that `pickle` must take apart.
inline std::optional<Part> part_for(py::handle value) {
  const Torch& torch = Torch::get();
  if (is_stack(value)) return value.cast<const Stack&>();
  if (torch.is_tensor(value) && !Torch::has_attributes(value)) {
    if (std::optional<Elements> view = torch.tensor_elements(value))
      return tensor_part(std::move(*view), value);
  } else if (torch.is_array(value)) {
    if (std::optional<Elements> view = torch.array_elements(value))
      return array_part(std::move(*view), value);
  }
  return std::nullopt;
}

}  // namespace binding::codec
