#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/memory/segments.hpp"

namespace headrace::detail {

/// No list has more pieces. The lists in progress on one channel wait rather than have more together.
inline constexpr std::size_t max_list_pieces = std::size_t{1} << 26;

/// Says where in a window one piece of a list belongs. It crosses the wire.
struct ListRange {
  std::uint64_t offset;
  std::uint64_t size;

  [[nodiscard]] bool fits(std::uint64_t limit) const noexcept {
    return offset <= limit && size <= limit - offset;
  }
};

/// Says why a read or a write cannot be served, and for which piece of its list.
struct ListFault {
  Errc code;
  std::size_t piece = 0;
};

/// Implements a `PieceList`: its local memory end to end, and a range of the window for each piece. A bad
/// piece is remembered, since it is each request that must fail. Threads may share a list that is complete.
class PreparedList {
 public:
  [[nodiscard]] const SegmentList& local() const noexcept { return local_; }
  [[nodiscard]] std::span<const ListRange> remote() const noexcept { return remote_; }
  /// Tells whether the ranges follow each other in the window, so that one range can stand for all.
  [[nodiscard]] bool is_one_range() const noexcept { return one_range_; }

  /// Throws `Errc::bad_size` for more than `max_list_pieces`.
  void reserve(std::size_t pieces) {
    check_length(pieces);
    local_.reserve(pieces);
    remote_.reserve(pieces);
  }

  /// No read can use the pieces from the next one on.
  void mark_read_only() noexcept { first_read_only_ = std::min(first_read_only_, remote_.size()); }

  void append(const Piece& piece, std::uint64_t remote_offset) {
    if (append_range({remote_offset, piece.size})) local_.append(piece);
  }

  /// Adds a piece whose local bytes are a range of `memory`.
  void append(const Segments& memory, ListRange local, std::uint64_t remote_offset) {
    if (!local.fits(memory.size())) return append_invalid();
    if (append_range({remote_offset, local.size})) memory.append_to(local_, local.offset, local.size);
  }

  /// Adds a piece that lies outside any memory.
  void append_invalid() {
    first_invalid_ = std::min(first_invalid_, remote_.size());
    append_range({0, 0});
  }

  /// Finds the first piece that no window of this size could serve. It takes no time unless there is one.
  [[nodiscard]] std::optional<ListFault> check(std::uint64_t window_size, bool reads) const noexcept {
    std::size_t outside = first_invalid_;
    if (remote_end_ > window_size) {
      const auto found = std::find_if(remote_.begin(), remote_.end(),
                                      [&](const ListRange& range) { return !range.fits(window_size); });
      outside = std::min(outside, static_cast<std::size_t>(found - remote_.begin()));
    }
    if (reads && first_read_only_ < std::min(outside, remote_.size()))
      return ListFault{Errc::wrong_memory, first_read_only_};
    if (outside != none) return ListFault{Errc::out_of_range, outside};
    return std::nullopt;
  }

  /// Gives a range of the bytes of a list that has passed `check`, as a list.
  [[nodiscard]] PreparedList part(std::uint64_t first_byte, std::uint64_t length) const {
    PreparedList part;
    const std::uint64_t end_byte = first_byte + length;
    std::size_t cursor = 0;
    std::uint64_t start = 0;
    for (auto range = remote_.begin(); range != remote_.end() && start < end_byte; ++range) {
      const std::uint64_t end = std::min(start + range->size, end_byte);
      for (std::uint64_t at = std::max(start, first_byte); at < end;) {
        const Piece piece = local_.at(at, end - at, cursor);
        part.append(piece, range->offset + (at - start));
        at += piece.size;
      }
      start += range->size;
    }
    return part;
  }

 private:
  static constexpr std::size_t none = std::numeric_limits<std::size_t>::max();
  static constexpr std::uint64_t max_offset = std::numeric_limits<std::uint64_t>::max();

  static void check_length(std::size_t pieces) {
    if (pieces <= max_list_pieces) return;
    throw Error{Errc::bad_size, "a list may have at most " + std::to_string(max_list_pieces) +
                                    " pieces; post it as several lists"};
  }

  /// It gives false, and the piece is invalid, if its end or the list's size would overflow.
  bool append_range(ListRange range) {
    check_length(remote_.size() + 1);
    const bool valid = range.fits(max_offset) && range.size <= max_offset - local_.size();
    if (!valid) {
      first_invalid_ = std::min(first_invalid_, remote_.size());
      range = {0, 0};
    }
    if (!remote_.empty() && range.offset != remote_.back().offset + remote_.back().size) one_range_ = false;
    remote_end_ = std::max(remote_end_, range.offset + range.size);
    remote_.push_back(range);
    return valid;
  }

  SegmentList local_;
  std::vector<ListRange> remote_;
  /// No range ends later in the window.
  std::uint64_t remote_end_ = 0;
  std::size_t first_invalid_ = none;
  std::size_t first_read_only_ = none;
  bool one_range_ = true;
};

}  // namespace headrace::detail
