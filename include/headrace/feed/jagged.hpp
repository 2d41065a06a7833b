#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/feed/tensor.hpp"

namespace headrace::feed {

/// Gives rows of differing lengths. Stored row `i` is the values from `offsets[i]` up to `offsets[i + 1]`.
/// When they are deduplicated, row `r` of the batch is stored row `inverse[r]`. It is a view, valid while its
/// batch is.
///
/// The calls below read host memory. They check each index that they use, and throw `Errc::bad_tensor`.
struct Jagged {
  Tensor values;
  /// Its type is `int32` or `int64`.
  Tensor offsets;
  /// Its type is the narrowest of `int16`, `int32` and `int64` that will do.
  std::optional<Tensor> inverse;

  /// Owns its rows, so it outlives the batch.
  template <class T>
  struct Expanded {
    std::vector<T> values;
    std::vector<std::int64_t> offsets;
  };

  /// Counts the batch's rows, with each repeat.
  [[nodiscard]] std::size_t rows() const {
    return inverse ? inverse->count() : std::max<std::size_t>(offsets.count(), 1) - 1;
  }

  /// Gives a view of one row. Throws `Errc::out_of_range` from `rows()` on.
  template <detail::feed::Element T>
  [[nodiscard]] std::span<const T> row(std::size_t number) const {
    if (number >= rows()) {
      throw Error{Errc::out_of_range,
                  "there is no row " + std::to_string(number) + " among " + std::to_string(rows())};
    }
    const std::span<const T> all = values.as<T>();
    const std::size_t stored = inverse ? index_at(*inverse, number) : number;
    const std::size_t first = index_at(offsets, stored);
    const std::size_t end = index_at(offsets, stored + 1);
    if (first > end || end > all.size()) throw_bad_index(offsets);
    return all.subspan(first, end - first);
  }

  /// Makes a copy with every row written out.
  template <detail::feed::Element T>
  [[nodiscard]] Expanded<T> expand() const {
    Expanded<T> whole{{}, {0}};
    whole.offsets.reserve(rows() + 1);
    for (std::size_t number = 0; number < rows(); ++number) {
      const std::span<const T> items = row<T>(number);
      whole.values.insert(whole.values.end(), items.begin(), items.end());
      whole.offsets.push_back(static_cast<std::int64_t>(whole.values.size()));
    }
    return whole;
  }

 private:
  [[noreturn]] static void throw_bad_index(const Tensor& tensor) {
    throw Error{Errc::bad_tensor, "the indices of " + detail::in_quotes(tensor.name()) + " are out of range"};
  }

  static std::size_t index_at(const Tensor& indices, std::size_t at) {
    if (at >= indices.count()) throw_bad_index(indices);
    const std::int64_t value = indices.dtype() == DType::int16   ? indices.as<std::int16_t>()[at]
                               : indices.dtype() == DType::int32 ? indices.as<std::int32_t>()[at]
                                                                 : indices.as<std::int64_t>()[at];
    if (value < 0) throw_bad_index(indices);
    return static_cast<std::size_t>(value);
  }
};

}  // namespace headrace::feed
