#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail {

/// Addresses the memory of one transfer by offset. It keeps its blocks alive, and keeps its own storage
/// when cleared. A single piece, the usual case, takes no storage at all.
class Segments {
 public:
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  /// Tells whether any of it is device memory, which `scatter` and `gather` cannot reach.
  [[nodiscard]] bool on_device() const noexcept { return on_device_; }

  /// Tells whether it is a single piece of host memory, of at least this size and not empty.
  [[nodiscard]] bool is_one_host_run(std::size_t least) const noexcept {
    return first_.end == size_ && least <= size_ && size_ != 0 && !on_device_;
  }

  [[nodiscard]] Piece first() const noexcept { return {first_.data, first_.end, first_.block}; }

  void assign(const Piece& piece) noexcept {
    first_ref_ = BlockRef{piece.block};
    assign_unowned(piece);
  }

  /// Works like `assign` on empty segments, but the caller keeps the block alive until `reset_unowned`.
  void assign_unowned(const Piece& piece) noexcept {
    HEADRACE_ASSERT(rest_.empty(), "a list is cleared before a single piece replaces it");
    first_ = {piece.data, piece.size, piece.block};
    size_ = piece.size;
    on_device_ = piece.device() != nullptr;
  }

  void append(const Piece& piece) {
    if (size_ == 0) {
      assign(piece);
      return;
    }
    if (piece.size == 0) return;
    rest_.push_back({{piece.data, size_ + piece.size, piece.block}, BlockRef{piece.block}});
    size_ += piece.size;
    on_device_ |= piece.device() != nullptr;
  }

  [[gnu::noinline]] void clear() noexcept {
    first_ref_ = {};
    rest_.clear();
    reset_unowned();
  }

  void reset_unowned() noexcept {
    size_ = 0;
    first_.end = 0;
    on_device_ = false;
  }

  /// Returns the contiguous run that starts at `offset`, of at most `limit` bytes.
  [[nodiscard]] Piece at(std::uint64_t offset, std::uint64_t limit) const noexcept {
    HEADRACE_ASSERT(offset < size_, "an offset lies within the segments");
    const Segment* segment = &first_;
    std::uint64_t start = 0;
    if (offset >= first_.end) {
      const auto found = std::partition_point(rest_.begin(), rest_.end(),
                                              [&](const Segment& other) { return other.end <= offset; });
      segment = &*found;
      start = found == rest_.begin() ? first_.end : (found - 1)->end;
    }
    return {segment->data + (offset - start), std::min(segment->end - offset, limit), segment->block};
  }

  /// Tells whether `test` holds for each run of the range. It stops at the first for which it does not.
  template <class Test>
  bool all_of(std::uint64_t offset, std::uint64_t length, Test test) const {
    for (const std::uint64_t end = offset + length; offset < end;) {
      const Piece piece = at(offset, end - offset);
      if (!test(piece)) return false;
      offset += piece.size;
    }
    return true;
  }

  /// Fills the memory at `offset` from `source`.
  void scatter(ConstBytes source, std::uint64_t offset = 0) const noexcept {
    HEADRACE_ASSERT(offset <= size_ && source.size() <= size_ - offset, "a copy fits the segments");
    if (offset + source.size() <= first_.end) {
      copy_bytes(first_.data + offset, source.data(), source.size());
      return;
    }
    for (std::size_t done = 0; done < source.size();) {
      const Piece piece = at(offset + done, source.size() - done);
      copy_bytes(piece.data, source.data() + done, piece.size);
      done += piece.size;
    }
  }

  /// Copies all of the memory to `target`.
  void gather(std::byte* target) const noexcept {
    for (std::size_t done = 0; done < size_;) {
      const Piece piece = at(done, size_);
      copy_bytes(target + done, piece.data, piece.size);
      done += piece.size;
    }
  }

 private:
  struct Segment {
    std::byte* data = nullptr;
    /// The segment ends at this offset in the transfer.
    std::uint64_t end = 0;
    Block* block = nullptr;
  };

  struct OwningSegment : Segment {
    BlockRef ref;
  };

  Segment first_;
  std::uint64_t size_ = 0;
  bool on_device_ = false;
  BlockRef first_ref_;
  std::vector<OwningSegment> rest_;
};

}  // namespace headrace::detail
