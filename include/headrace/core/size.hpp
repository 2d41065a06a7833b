#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"

namespace headrace {
namespace detail {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t cache_line = 64;

constexpr std::size_t round_up(std::size_t size, std::size_t unit) noexcept {
  return (size + unit - 1) / unit * unit;
}

/// Writes a size in the largest unit that loses nothing, as in "64 KiB".
inline std::string format_size(std::uint64_t size) {
  if (size != 0 && size % mib == 0) return std::to_string(size / mib) + " MiB";
  if (size != 0 && size % kib == 0) return std::to_string(size / kib) + " KiB";
  return std::to_string(size) + " bytes";
}

/// Returns the power of two that a unit stands for, or -1.
inline int unit_shift(std::string_view typed) {
  std::string unit{typed};
  for (char& character : unit) {
    if (character >= 'A' && character <= 'Z') character = static_cast<char>(character - 'A' + 'a');
  }
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 0;
  const std::size_t power = std::string_view{"kmgt"}.find(unit[0]);
  const std::string rest = unit.substr(1);
  const bool known = rest.empty() || rest == "b" || rest == "i" || rest == "ib";
  return power != std::string_view::npos && known ? 10 * (static_cast<int>(power) + 1) : -1;
}

}  // namespace detail

/// Reads a size as people type it: "4096", "64k", "1MiB", " 1.5 GB ". Every unit is a power of two.
/// Throws `Errc::bad_size` for anything else.
[[nodiscard]] inline std::size_t parse_size(std::string_view typed) {
  const auto refuse = [&](const char* why) {
    return Error{Errc::bad_size, "the size " + detail::in_quotes(typed) + " " + why};
  };
  const std::string_view text = detail::trim(typed);
  const std::size_t end = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::size_t point = std::min(text.find('.'), end);
  const std::string_view fraction = point < end ? text.substr(point + 1, end - point - 1) : "";
  const std::string digits = std::string{text.substr(0, point)}.append(fraction);
  const int shift = detail::unit_shift(detail::trim(text.substr(end)));
  if (digits.empty() || shift < 0 || fraction.find('.') != std::string_view::npos) {
    throw refuse("is not understood; write it like 4096, 64k or 1MiB");
  }

  std::uint64_t mantissa = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), mantissa).ec != std::errc{}) {
    throw refuse("is too large");
  }
  __extension__ using Wide = unsigned __int128;
  Wide size = Wide{mantissa} << shift;
  for (std::size_t place = 0; place < fraction.size(); ++place) {
    // Without a unit, "1.024" may be someone's 1024.
    if (shift == 0) throw refuse("has a fraction but no unit");
    size /= 10;
  }
  if (size > std::numeric_limits<std::size_t>::max()) throw refuse("is too large");
  return static_cast<std::size_t>(size);
}

}  // namespace headrace
