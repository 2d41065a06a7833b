// Copies the elements of strided memory. Nothing here uses Python.
#pragma once

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <ranges>
#include <span>

#include "headrace/core/bytes.hpp"
#include "headrace/core/uncached.hpp"
#include "headrace/feed/types/dtype.hpp"

namespace binding::codec {

using headrace::detail::Bytes;
using headrace::detail::ConstBytes;
using headrace::feed::DType;

/// One dimension of a tensor or an array. The stride counts elements.
struct Axis {
  std::int64_t extent;
  std::int64_t stride;
};

/// A batch may have hundreds of small tensors, for which allocations would cost as much as the copy.
struct Axes : boost::container::small_vector<Axis, 4> {
  using small_vector::small_vector;
  operator std::span<const Axis>() const noexcept { return {data(), size()}; }
};

inline std::int64_t count_of(std::span<const Axis> axes) noexcept {
  if (std::ranges::any_of(axes, [](Axis axis) { return axis.extent == 0; })) return 0;
  std::int64_t count = 1;
  for (const Axis axis : axes) count *= axis.extent;
  return count;
}

/// Counts the elements from the first to the last in memory. No stride may be negative.
inline std::int64_t span_of(std::span<const Axis> axes) noexcept {
  if (count_of(axes) == 0) return 0;
  std::int64_t span = 1;
  for (const Axis axis : axes) span += (axis.extent - 1) * axis.stride;
  return span;
}

inline bool is_row_major(std::span<const Axis> axes) noexcept {
  std::int64_t expected = 1;
  for (auto& axis : axes | std::views::reverse) {
    if (axis.extent != 1 && axis.stride != expected) return false;
    expected *= axis.extent;
  }
  return true;
}

inline Axes row_major(Axes axes) {
  std::int64_t stride = 1;
  for (auto& axis : axes | std::views::reverse) {
    axis.stride = stride;
    stride *= std::max<std::int64_t>(axis.extent, 1);
  }
  return axes;
}

/// Says whether a copy should leave what it writes in this core's cache.
enum class Stores : std::uint8_t { cached, uncached };

/// A view of elements that something else keeps alive. They need not be aligned.
struct Elements {
  const std::byte* data = nullptr;
  DType type = DType::uint8;
  Axes axes;

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(count_of(axes)) * size_of(type); }

  /// Finds an element by its number in row-major order.
  [[nodiscard]] const std::byte* at(std::int64_t number) const {
    std::int64_t offset = 0;
    for (auto& axis : axes | std::views::reverse) {
      offset += number % axis.extent * axis.stride;
      number /= axis.extent;
    }
    return data + offset * static_cast<std::int64_t>(size_of(type));
  }

  /// Writes them in row-major order, and gives the end of what it wrote.
  std::byte* copy_to(std::byte* to, Stores stores) const {
    if (count_of(axes) == 0) return to;
    switch (size_of(type)) {
      case 1: return gather<1>(to, data, axes, stores);
      case 2: return gather<2>(to, data, axes, stores);
      case 4: return gather<4>(to, data, axes, stores);
      case 8: return gather<8>(to, data, axes, stores);
      default: return gather<16>(to, data, axes, stores);
    }
  }

 private:
  template <std::int64_t width>
  static std::byte* gather(std::byte* to, const std::byte* from, std::span<const Axis> inner, Stores stores) {
    if (is_row_major(inner)) {
      const auto size = static_cast<std::size_t>(count_of(inner) * width);
      if (stores == Stores::uncached && size >= headrace::detail::min_uncached_size) {
        headrace::detail::copy_uncached_interleaved(to, from, size);
      } else {
        headrace::detail::copy_bytes(to, from, size);
      }
      return to + size;
    }
    const auto [extent, stride] = inner.front();
    if (inner.size() == 1) {
#pragma GCC unroll 4
      for (std::int64_t index = 0; index < extent; ++index)
        std::memcpy(to + index * width, from + index * stride * width, width);
      return to + extent * width;
    }
    for (std::int64_t index = 0; index < extent; ++index)
      to = gather<width>(to, from + index * stride * width, inner.subspan(1), stores);
    return to;
  }
};

}  // namespace binding::codec
