#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/text.hpp"
#include "headrace/feed/format/dedup.hpp"
#include "headrace/feed/format/tensor_sink.hpp"
#include "headrace/memory/buffer.hpp"

namespace headrace::detail::feed {

/// Takes a shape as an argument, which is a braced list of any integers, or a range of them.
class Shape {
 public:
  struct Extent {
    Extent(std::integral auto length) noexcept : value{static_cast<std::int64_t>(length)} {}
    std::int64_t value;
  };

  Shape() = default;

  Shape(std::initializer_list<Extent> extents) {
    for (const Extent extent : extents) extents_.push_back(extent.value);
  }

  template <std::ranges::input_range Range>
    requires std::integral<std::ranges::range_value_t<Range>>
  Shape(const Range& extents) {
    for (const Extent extent : extents) extents_.push_back(extent.value);
  }

  [[nodiscard]] std::span<const std::int64_t> extents() const noexcept { return extents_; }

 private:
  std::vector<std::int64_t> extents_;
};

template <class Range>
concept Elements = std::ranges::contiguous_range<Range> && Element<std::ranges::range_value_t<Range>>;

template <class Range>
concept Offsets = Elements<Range> && sizeof(std::ranges::range_value_t<Range>) >= 4 &&
                  std::integral<std::ranges::range_value_t<Range>>;

}  // namespace headrace::detail::feed

namespace headrace::feed {

/// Says which rows `add_jagged` sends.
enum class Rows : std::uint8_t {
  all,
  /// Equal rows are sent once, with an index that says which each row is.
  deduplicated,
};

/// Builds one batch, inside a worker's callback and on its thread. The calls throw `Errc::bad_tensor` for a
/// repeated name or a wrong shape. When the worker's memory runs short they throw too, and the callback is
/// run again later. The writer ends with the callback.
class BatchWriter {
 public:
  BatchWriter(const BatchWriter&) = delete;
  BatchWriter& operator=(const BatchWriter&) = delete;

  /// Gives the bytes that came with the trainer's request, if any. They are valid until the callback returns.
  [[nodiscard]] std::span<const std::byte> arguments() const noexcept { return arguments_; }

  /// Says that the tensors added next take `size` bytes, with each rounded up to a multiple of 64. They then
  /// lie together, so a batch that starts with this call can be lent whatever its size.
  void reserve(std::size_t size) { sink_.reserve(size); }

  /// Gives send memory for the callback to fill, which is valid until it returns. It is not zeroed.
  template <detail::feed::Element T>
  std::span<T> add(std::string_view name, const detail::feed::Shape& shape) {
    const std::span<std::byte> bytes = add(name, dtype_of<T>, shape);
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  /// Gives the same memory as bytes, which also serves the types that C++ lacks.
  std::span<std::byte> add(std::string_view name, DType type, const detail::feed::Shape& shape) {
    return sink_.add(name, type, shape.extents());
  }

  /// Sends memory that the worker has already, such as a mapped file. It is read after the callback has
  /// returned, so it must stay unchanged while the worker lives, or until the worker lets go of `owner`.
  /// That may be on the progress thread, so its deleter must not block. A `Buffer` is kept alive. A trainer
  /// that borrows gets a copy, since it can map only send memory.
  void attach(std::string_view name, DType type, const detail::feed::Shape& shape, ConstSlice memory,
              const std::shared_ptr<const void>& owner = {}) {
    sink_.attach(name, type, shape.extents(), detail::Internals::of(memory), owner);
  }

  /// This form takes the type from the range's elements.
  template <detail::feed::Elements Range>
    requires std::ranges::borrowed_range<Range>
  void attach(std::string_view name, const detail::feed::Shape& shape, Range&& elements,
              const std::shared_ptr<const void>& owner = {}) {
    attach(name, dtype_of<std::ranges::range_value_t<Range>>, shape, std::as_bytes(std::span{elements}),
           owner);
  }

  /// Copies rows of differing lengths into the tensors `name.values`, `name.offsets` and, if they are
  /// deduplicated, `name.inverse`. `offsets` rises from 0 to the number of values, with one more entry than
  /// rows.
  template <detail::feed::Elements Values, detail::feed::Offsets Offsets>
  void add_jagged(std::string_view name, const Values& values, const Offsets& offsets,
                  Rows rows = Rows::all) {
    add_jagged(name, dtype_of<std::ranges::range_value_t<Values>>, std::as_bytes(std::span{values}), offsets,
               rows);
  }

  /// This form takes the values as bytes.
  template <detail::feed::Offsets Offsets>
  void add_jagged(std::string_view name, DType type, std::span<const std::byte> values,
                  const Offsets& offsets, Rows rows = Rows::all) {
    using Offset =
        std::conditional_t<sizeof(std::ranges::range_value_t<Offsets>) == 4, std::int32_t, std::int64_t>;
    const std::span ends{offsets};
    if (static_cast<std::size_t>(type) >= detail::feed::dtypes.size())
      throw Error{Errc::bad_tensor, "the type of " + detail::in_quotes(name) + " is unknown"};
    const std::size_t element = size_of(type);
    if (ends.empty() || ends.front() != 0 || !std::ranges::is_sorted(ends) ||
        !std::in_range<Offset>(ends.back()) || values.size() % element != 0 ||
        std::cmp_not_equal(ends.back(), values.size() / element)) {
      throw Error{Errc::bad_tensor, "the offsets of " + detail::in_quotes(name) +
                                        " must rise from 0 to the number of values, " +
                                        std::to_string(values.size() / element)};
    }
    const std::string stem{name};
    if (rows == Rows::all) {
      std::ranges::copy(values, add(stem + ".values", type, {ends.back()}).begin());
      std::ranges::copy(std::as_bytes(ends), add(stem + ".offsets", dtype_of<Offset>, {ends.size()}).begin());
      return;
    }
    add_distinct<Offset>(stem, type, ends.size() - 1, [&](std::size_t row) {
      const auto first = static_cast<std::size_t>(ends[row]);
      return std::string_view{reinterpret_cast<const char*>(values.data()) + first * element,
                              (static_cast<std::size_t>(ends[row + 1]) - first) * element};
    });
  }

 private:
  friend detail::Internals;

  explicit BatchWriter(detail::feed::TensorSink& sink, std::span<const std::byte> arguments = {}) noexcept
      : sink_{sink}, arguments_{arguments} {}

  template <class Offset, class Row>
  void add_distinct(const std::string& stem, DType type, std::size_t rows, Row row) {
    const detail::feed::DistinctRows distinct = detail::feed::find_distinct_rows(rows, row);
    const std::size_t element = size_of(type);
    std::size_t bytes = 0;
    for (const std::size_t first : distinct.firsts) bytes += row(first).size();
    char* const values = reinterpret_cast<char*>(add(stem + ".values", type, {bytes / element}).data());
    Offset* end = add<Offset>(stem + ".offsets", {distinct.firsts.size() + 1}).data();
    *end = 0;
    bytes = 0;
    for (const std::size_t first : distinct.firsts) {
      bytes += row(first).copy(values + bytes, std::string_view::npos);
      ++end;
      *end = static_cast<Offset>(bytes / element);
    }
    if (std::in_range<std::int16_t>(distinct.firsts.size())) return add_inverse<std::int16_t>(stem, distinct);
    if (std::in_range<std::int32_t>(distinct.firsts.size())) return add_inverse<std::int32_t>(stem, distinct);
    add_inverse<std::int64_t>(stem, distinct);
  }

  template <class Index>
  void add_inverse(const std::string& stem, const detail::feed::DistinctRows& distinct) {
    std::ranges::transform(distinct.inverse, add<Index>(stem + ".inverse", {distinct.inverse.size()}).begin(),
                           [](std::size_t kind) { return static_cast<Index>(kind); });
  }

  detail::feed::TensorSink& sink_;
  std::span<const std::byte> arguments_;
};

}  // namespace headrace::feed
