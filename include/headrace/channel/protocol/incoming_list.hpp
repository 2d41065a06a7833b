#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>
#include <vector>

#include "headrace/core/bytes.hpp"
#include "headrace/memory/prepared_list.hpp"

namespace headrace::detail {

/// Collects the `ranges` frames of the peer's next list. The peer sends one list at a time, and gives up one
/// that was cancelled by starting another.
class IncomingList {
 public:
  [[nodiscard]] std::size_t pieces() const noexcept { return pieces_; }
  /// It is false if memory ran out before all the ranges were kept.
  [[nodiscard]] bool is_whole() const noexcept { return ranges_.size() == pieces_; }
  [[nodiscard]] std::span<const ListRange> ranges() const noexcept { return ranges_; }

  /// It gives false for an invalid frame.
  bool add(std::uint64_t first_piece, ConstBytes body) {
    if (first_piece == 0) clear();
    const std::size_t count = body.size() / sizeof(ListRange);
    if (first_piece != pieces_ || count == 0 || body.size() % sizeof(ListRange) != 0) return false;
    if (count > max_list_pieces - pieces_) return false;
    if (is_whole()) keep(body, count);
    pieces_ += count;
    return true;
  }

  void clear() noexcept {
    pieces_ = 0;
    ranges_.clear();
    if (ranges_.capacity() > max_kept) ranges_ = std::vector<ListRange>{};
  }

 private:
  /// Between lists, a channel keeps room for no more ranges than this.
  static constexpr std::size_t max_kept = 4096;

  void keep(ConstBytes body, std::size_t count) {
    try {
      ranges_.resize(pieces_ + count);
    } catch (const std::bad_alloc&) {
      ranges_ = std::vector<ListRange>{};
      return;
    }
    std::memcpy(&ranges_[pieces_], body.data(), body.size());
  }

  std::vector<ListRange> ranges_;
  std::size_t pieces_ = 0;
};

}  // namespace headrace::detail
