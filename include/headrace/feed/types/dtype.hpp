#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace headrace::feed {

/// Names a tensor's element type. The values cross the wire, so new ones go at the end.
enum class DType : std::uint8_t {
  boolean,
  uint8,
  uint16,
  uint32,
  uint64,
  int8,
  int16,
  int32,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  float8_e4m3fn,
  float8_e5m2,
  complex64,
  complex128,
};

}  // namespace headrace::feed

namespace headrace::detail::feed {

using headrace::feed::DType;

struct DTypeInfo {
  std::string_view name;
  std::uint8_t size;
  /// This is DLPack's code for its family.
  std::uint8_t dlpack_code;
};

inline constexpr std::array<DTypeInfo, 17> dtypes{{
    {"bool", 1, 6},
    {"uint8", 1, 1},
    {"uint16", 2, 1},
    {"uint32", 4, 1},
    {"uint64", 8, 1},
    {"int8", 1, 0},
    {"int16", 2, 0},
    {"int32", 4, 0},
    {"int64", 8, 0},
    {"float16", 2, 2},
    {"bfloat16", 2, 4},
    {"float32", 4, 2},
    {"float64", 8, 2},
    {"float8_e4m3fn", 1, 10},
    {"float8_e5m2", 1, 12},
    {"complex64", 8, 5},
    {"complex128", 16, 5},
}};

/// These are the C++ types that have a `DType`. The rest are handled as bytes.
template <class T>
concept Element = (std::integral<T> && sizeof(T) <= 8) || std::same_as<T, float> || std::same_as<T, double>;

}  // namespace headrace::detail::feed

namespace headrace::feed {

/// Gives the bytes of one element. Like `name_of`, it throws `std::out_of_range` for a value that is no type.
[[nodiscard]] constexpr std::size_t size_of(DType type) {
  return detail::feed::dtypes.at(static_cast<std::size_t>(type)).size;
}

/// Spells the type as PyTorch does.
[[nodiscard]] constexpr std::string_view name_of(DType type) {
  return detail::feed::dtypes.at(static_cast<std::size_t>(type)).name;
}

/// `T` is `bool`, an integer type, `float` or `double`.
template <detail::feed::Element T>
inline constexpr DType dtype_of = [] {
  if (std::same_as<T, bool>) return DType::boolean;
  if (std::floating_point<T>) return sizeof(T) == 4 ? DType::float32 : DType::float64;
  const DType narrowest = std::is_signed_v<T> ? DType::int8 : DType::uint8;
  return static_cast<DType>(static_cast<int>(narrowest) + std::countr_zero(sizeof(T)));
}();

}  // namespace headrace::feed
