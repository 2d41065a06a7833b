#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail {

inline std::string format_shape(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t extent : shape) append_item(text, std::to_string(extent));
  return "[" + text + "]";
}

/// Returns the bytes of a dense tensor, or nothing if an extent is negative or the product passes 2^62.
inline std::optional<std::size_t> checked_size(std::span<const std::int64_t> shape,
                                               std::size_t element) noexcept {
  constexpr std::uint64_t max_size = std::uint64_t{1} << 62;
  std::uint64_t size = element;
  bool empty = false;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || static_cast<std::uint64_t>(extent) > max_size / size) return std::nullopt;
    empty |= extent == 0;
    size *= std::max<std::uint64_t>(static_cast<std::uint64_t>(extent), 1);
  }
  return empty ? 0 : size;
}

inline std::size_t tensor_size(std::span<const std::int64_t> shape, std::size_t element) {
  if (const auto size = checked_size(shape, element)) return *size;
  throw Error{Errc::bad_tensor, "the shape " + format_shape(shape) + " is negative or too large"};
}

}  // namespace headrace::detail
