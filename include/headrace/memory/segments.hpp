#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/memory/segment_list.hpp"

namespace headrace::detail {

/// Addresses the memory of one transfer by offset. It keeps its blocks alive. A single piece, the usual
/// case, takes no storage at all. Even its const calls are for one thread at a time.
class Segments {
 public:
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  [[nodiscard]] std::size_t count() const noexcept { return std::max<std::size_t>(list().count(), 1); }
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
    HEADRACE_ASSERT(list().count() == 0, "a list is cleared before a single piece replaces it");
    first_ = {piece.data, piece.size, piece.block};
    size_ = piece.size;
    on_device_ = piece.device() != nullptr;
  }

  /// Makes empty segments address a list, which the caller keeps alive until `clear`.
  void borrow(const SegmentList& list) noexcept {
    HEADRACE_ASSERT(size_ == 0, "segments are cleared before they borrow a list");
    borrowed_ = &list;
    if (list.count() != 0) follow(list);
  }

  void reserve(std::size_t count) { own_.reserve(count); }

  void append(const Piece& piece) {
    HEADRACE_ASSERT(borrowed_ == nullptr, "a borrowed list is not changed");
    if (size_ == 0) return assign(piece);
    if (own_.count() == 0) own_.append(first());
    own_.append(piece);
    size_ = own_.size();
    on_device_ = own_.on_device();
    if (own_.count() == 1) first_.end = size_;
  }

  /// Appends each run of the range to a `SegmentList`, or to other segments.
  template <class Other>
  void append_to(Other& other, std::uint64_t offset, std::uint64_t length) const {
    all_of(offset, length, [&](const Piece& piece) {
      other.append(piece);
      return true;
    });
  }

  [[gnu::noinline]] void clear() noexcept {
    first_ref_ = {};
    own_.clear();
    borrowed_ = nullptr;
    cursor_ = 0;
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
    if (offset >= first_.end) return list().at(offset, limit, cursor_);
    return {first_.data + offset, std::min(first_.end - offset, limit), first_.block};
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
  /// It is empty for a single piece, and otherwise starts with `first_`.
  [[nodiscard]] const SegmentList& list() const noexcept { return borrowed_ != nullptr ? *borrowed_ : own_; }

  void follow(const SegmentList& list) noexcept {
    const Piece piece = list.at(0, list.size(), cursor_);
    first_ = {piece.data, piece.size, piece.block};
    size_ = list.size();
    on_device_ = list.on_device();
  }

  Segment first_;
  std::uint64_t size_ = 0;
  bool on_device_ = false;
  BlockRef first_ref_;
  const SegmentList* borrowed_ = nullptr;
  mutable std::size_t cursor_ = 0;
  SegmentList own_;
};

}  // namespace headrace::detail
