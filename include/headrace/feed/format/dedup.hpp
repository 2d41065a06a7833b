#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace headrace::detail::feed {

struct DistinctRows {
  /// This lists the first row of each kind, in order.
  std::vector<std::size_t> firsts;
  /// This gives the kind of each row.
  std::vector<std::size_t> inverse;
};

/// `row(index)` gives a row's bytes as a `std::string_view`. Rows are equal when their bytes are.
template <class Row>
DistinctRows find_distinct_rows(std::size_t rows, Row row) {
  DistinctRows distinct;
  distinct.inverse.reserve(rows);
  // This open hash table holds one more than each kind, so that 0 marks a free place.
  std::vector<std::size_t> table(std::bit_ceil(2 * rows + 1));
  for (std::size_t index = 0; index < rows; ++index) {
    const std::string_view bytes = row(index);
    std::size_t at = std::hash<std::string_view>{}(bytes) & (table.size() - 1);
    while (table[at] != 0 && row(distinct.firsts[table[at] - 1]) != bytes) at = (at + 1) & (table.size() - 1);
    if (table[at] == 0) {
      distinct.firsts.push_back(index);
      table[at] = distinct.firsts.size();
    }
    distinct.inverse.push_back(table[at] - 1);
  }
  return distinct;
}

}  // namespace headrace::detail::feed
