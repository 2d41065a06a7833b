#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/bytes.hpp"
#include "headrace/core/size.hpp"
#include "headrace/feed/types/dtype.hpp"
#include "headrace/memory/shape.hpp"

// A batch's header lists its tensors in the order that they lie in the payload. Each entry is four bytes
// (type, rank, the name's length, zero), then the shape in 64-bit words, then the name. Offsets are not sent:
// each tensor starts at the next multiple of 64 bytes.
namespace headrace::detail::feed {

inline constexpr std::size_t max_tensors = 16384;
inline constexpr std::size_t max_rank = 16;
inline constexpr std::size_t max_name = 255;
inline constexpr std::size_t max_header = max_tensors * (4 + 8 * max_rank + max_name);
inline constexpr std::size_t tensor_alignment = 64;

struct TensorEntry {
  std::string name;
  DType type = DType::uint8;
  std::uint8_t rank = 0;
  std::array<std::int64_t, max_rank> extents{};
  std::size_t offset = 0;
  std::size_t size = 0;

  [[nodiscard]] std::span<const std::int64_t> shape() const noexcept { return {extents.data(), rank}; }
};

/// The arguments must be within the limits above.
inline void append_entry(std::vector<std::byte>& header, std::string_view name, DType type,
                         std::span<const std::int64_t> shape) {
  const std::array start{static_cast<std::byte>(type), static_cast<std::byte>(shape.size()),
                         static_cast<std::byte>(name.size()), std::byte{0}};
  for (const ConstBytes part : {ConstBytes{start}, std::as_bytes(shape), std::as_bytes(std::span{name})})
    header.insert(header.end(), part.begin(), part.end());
}

/// Holds a header that has been checked.
class Header {
 public:
  /// Gives nothing unless the header is well formed, has no name twice, and describes exactly this much
  /// payload.
  static std::optional<Header> parse(ConstBytes bytes, std::uint64_t payload) {
    Header header;
    std::uint64_t end = 0;
    while (!bytes.empty()) {
      if (header.entries_.size() == max_tensors) return std::nullopt;
      TensorEntry& entry = header.entries_.emplace_back();
      if (!read_entry(bytes, entry) || entry.size > payload - end) return std::nullopt;
      entry.offset = end;
      end += round_up(entry.size, tensor_alignment);
      if (end > payload || end < entry.offset) return std::nullopt;
    }
    if (end != payload || !header.index_names()) return std::nullopt;
    return header;
  }

  [[nodiscard]] const std::vector<TensorEntry>& entries() const noexcept { return entries_; }

  [[nodiscard]] const TensorEntry* find(std::string_view name) const noexcept {
    const auto found = std::partition_point(by_name_.begin(), by_name_.end(),
                                            [&](std::size_t index) { return entries_[index].name < name; });
    return found != by_name_.end() && entries_[*found].name == name ? &entries_[*found] : nullptr;
  }

 private:
  static bool read_entry(ConstBytes& bytes, TensorEntry& entry) {
    if (bytes.size() < 4) return false;
    const auto [type, rank, length, zero] = load<std::array<std::uint8_t, 4>>(bytes.data());
    const std::size_t shape_bytes = std::size_t{8} * rank;
    if (type >= dtypes.size() || rank > max_rank || length == 0 || zero != 0 ||
        bytes.size() - 4 < shape_bytes + length)
      return false;
    entry.type = static_cast<DType>(type);
    entry.rank = rank;
    for (std::size_t axis = 0; axis < rank; ++axis)
      entry.extents[axis] = load<std::int64_t>(&bytes[4 + 8 * axis]);
    entry.name.assign(reinterpret_cast<const char*>(&bytes[4 + shape_bytes]), length);
    bytes = bytes.subspan(4 + shape_bytes + length);
    const auto size = checked_size(entry.shape(), size_of(entry.type));
    entry.size = size.value_or(0);
    return size.has_value();
  }

  /// Gives false if a name comes twice.
  bool index_names() {
    by_name_.resize(entries_.size());
    for (std::size_t index = 0; index < by_name_.size(); ++index) by_name_[index] = index;
    const auto name = [&](std::size_t index) -> const std::string& { return entries_[index].name; };
    std::ranges::sort(by_name_, {}, name);
    return std::ranges::adjacent_find(by_name_, {}, name) == by_name_.end();
  }

  std::vector<TensorEntry> entries_;
  std::vector<std::size_t> by_name_;
};

}  // namespace headrace::detail::feed
