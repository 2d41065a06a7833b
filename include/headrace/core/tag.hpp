#pragma once

#include <compare>
#include <cstdint>

namespace headrace {

/// Labels a message. Every 64-bit value is an ordinary tag.
struct Tag {
  std::uint64_t value = 0;

  friend constexpr auto operator<=>(Tag, Tag) noexcept = default;
};

struct AnyTag {
  explicit AnyTag() = default;
};

/// Lets a receive take a message of any tag.
inline constexpr AnyTag any_tag{};

namespace detail {

/// Says which tags a receive accepts.
struct TagFilter {
  std::uint64_t tag = 0;
  bool any = false;

  constexpr TagFilter() noexcept = default;
  constexpr TagFilter(Tag only) noexcept : tag{only.value} {}
  constexpr TagFilter(AnyTag /*unused*/) noexcept : any{true} {}
};

}  // namespace detail
}  // namespace headrace
