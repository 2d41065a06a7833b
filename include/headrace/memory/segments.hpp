#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "headrace/core/bytes.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail {

/// The memory of one transfer, addressed by offset. It keeps its blocks alive, and keeps its own storage
/// when cleared. A single piece, the usual case, takes no storage at all.
class Segments {
 public:
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  /// Whether any of it is device memory, which `scatter` and `gather` cannot reach.
  [[nodiscard]] bool on_device() const noexcept { return on_device_; }

  /// Whether it is a single piece of host memory, of at least this size and not empty.
  [[nodiscard]] bool is_one_host_run(std::size_t least) const noexcept {
    return first_.end == size_ && least <= size_ && size_ != 0 && !on_device_;
  }

  [[nodiscard]] Piece first() const noexcept { return {first_.data, first_.end, first_.block}; }

  void assign(const Piece& piece) noexcept {
    first_kept_ = BlockRef{piece.block};
    borrow(piece);
  }

  /// As `assign` to empty memory, but the caller keeps the block alive until `give_back`.
  void borrow(const Piece& piece) noexcept {
    first_ = {piece.data, piece.size, piece.block};
    size_ = piece.size;
    on_device_ = piece.device() != nullptr;
  }

  void append(const Piece& piece) {
    if (size_ == 0) return assign(piece);
    if (piece.size == 0) return;
    rest_.push_back({{piece.data, size_ + piece.size, piece.block}, BlockRef{piece.block}});
    size_ += piece.size;
    on_device_ |= piece.device() != nullptr;
  }

  [[gnu::noinline]] void clear() noexcept {
    first_kept_ = {};
    rest_.clear();
    give_back();
  }

  void give_back() noexcept {
    first_.end = size_ = 0;
    on_device_ = false;
  }

  /// The contiguous run that starts at `offset`, of at most `limit` bytes. `offset` is below `size()`.
  [[nodiscard]] Piece at(std::uint64_t offset, std::uint64_t limit) const noexcept {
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

  /// Whether `test` holds for each run of the range. It stops at the first for which it does not.
  template <class Test>
  bool all_of(std::uint64_t offset, std::uint64_t length, Test test) const {
    for (const std::uint64_t end = offset + length; offset < end;) {
      const Piece piece = at(offset, end - offset);
      if (!test(piece)) return false;
      offset += piece.size;
    }
    return true;
  }

  /// Fills the memory at `offset` from `source`, which fits.
  void scatter(ConstBytes source, std::uint64_t offset = 0) const noexcept {
    if (offset + source.size() <= first_.end)
      return copy_bytes(first_.data + offset, source.data(), source.size());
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
    std::uint64_t end = 0;  // offset in the transfer
    Block* block = nullptr;
  };

  struct KeptSegment : Segment {
    BlockRef kept;
  };

  Segment first_;
  std::uint64_t size_ = 0;
  bool on_device_ = false;
  BlockRef first_kept_;
  std::vector<KeptSegment> rest_;
};

}  // namespace headrace::detail
