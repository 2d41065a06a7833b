#pragma once

#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <type_traits>
#include <utility>

#include "headrace/memory/buffer.hpp"
#include "headrace/memory/segments.hpp"

namespace headrace::detail {

/// Takes the source or destination of a call: one slice, or a list of anything that converts to one. It
/// refers to the caller's list, and so lives only as long as the call.
template <class S>
class DataArgument {
 public:
  template <class T>
    requires std::convertible_to<T, S>
  DataArgument(T&& one) noexcept : one_{std::forward<T>(one)} {}

  template <class Range>
    requires(!std::convertible_to<Range, S>) && requires(Range& range) {
      { *std::begin(range) } -> std::convertible_to<S>;
    }
  DataArgument(Range&& list) noexcept
      : list_{&list}, append_{&append_range<std::remove_reference_t<Range>>} {}

  DataArgument(const std::initializer_list<S>& list) noexcept
      : list_{&list}, append_{&append_range<const std::initializer_list<S>>} {}

  [[nodiscard]] bool single() const noexcept { return list_ == nullptr; }
  [[nodiscard]] const Piece& piece() const noexcept { return Internals::of(one_); }

  void copy_to(Segments& segments) const {
    if (single()) return segments.assign(piece());
    append_(list_, segments);
  }

 private:
  template <class Range>
  static void append_range(const void* list, Segments& segments) {
    for (auto&& item : *static_cast<Range*>(const_cast<void*>(list))) {
      const S slice = item;
      segments.append(Internals::of(slice));
    }
  }

  S one_;
  const void* list_ = nullptr;
  void (*append_)(const void*, Segments&) = nullptr;
};

using Source = DataArgument<ConstSlice>;
using Destination = DataArgument<Slice>;

}  // namespace headrace::detail
