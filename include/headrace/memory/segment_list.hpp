#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/memory/block.hpp"

namespace headrace::detail {

/// Describes one contiguous run of a transfer's memory.
struct Segment {
  std::byte* data = nullptr;
  /// The segment ends at this offset in the transfer.
  std::uint64_t end = 0;
  Block* block = nullptr;
};

/// Lays pieces of memory end to end, and keeps their blocks alive. Threads may share one that is complete.
class SegmentList {
 public:
  [[nodiscard]] std::uint64_t size() const noexcept { return segments_.empty() ? 0 : segments_.back().end; }
  [[nodiscard]] std::size_t count() const noexcept { return segments_.size(); }
  [[nodiscard]] bool on_device() const noexcept { return on_device_; }

  void reserve(std::size_t count) { segments_.reserve(count); }

  /// A piece that continues the last one joins it, and an empty one is left out.
  void append(const Piece& piece) {
    if (piece.size == 0) return;
    if (continues_last(piece)) {
      segments_.back().end += piece.size;
      return;
    }
    if (piece.block != nullptr && (blocks_.empty() || blocks_.back().get() != piece.block))
      blocks_.emplace_back(piece.block);
    segments_.push_back({piece.data, size() + piece.size, piece.block});
    on_device_ |= piece.device() != nullptr;
  }

  /// Keeps the storage of a short list, so that the next needs no allocation.
  void clear() noexcept {
    if (segments_.capacity() > max_kept) {
      *this = {};
      return;
    }
    segments_.clear();
    blocks_.clear();
    on_device_ = false;
  }

  /// Returns the contiguous run that starts at `offset`, of at most `limit` bytes. `cursor` keeps the index
  /// of the segment that was found, so that a walk from the start needs no search.
  [[nodiscard]] Piece at(std::uint64_t offset, std::uint64_t limit, std::size_t& cursor) const noexcept {
    HEADRACE_ASSERT(offset < size() && cursor < count(), "an offset and a cursor lie within the list");
    if (offset >= segments_[cursor].end) ++cursor;
    if (offset >= segments_[cursor].end || offset < start_of(cursor)) cursor = search(offset);
    const Segment& segment = segments_[cursor];
    return {segment.data + (offset - start_of(cursor)), std::min(segment.end - offset, limit), segment.block};
  }

 private:
  /// Each of a node's ops has a list, and in time each is given a long one, so what they keep adds up.
  static constexpr std::size_t max_kept = 32;

  [[nodiscard]] std::uint64_t start_of(std::size_t index) const noexcept {
    return index == 0 ? 0 : segments_[index - 1].end;
  }

  [[nodiscard]] bool continues_last(const Piece& piece) const noexcept {
    if (segments_.empty()) return false;
    const Segment& last = segments_.back();
    return last.block == piece.block && last.data + (last.end - start_of(count() - 1)) == piece.data;
  }

  [[nodiscard]] std::size_t search(std::uint64_t offset) const noexcept {
    const auto found = std::partition_point(segments_.begin(), segments_.end(),
                                            [&](const Segment& segment) { return segment.end <= offset; });
    return static_cast<std::size_t>(found - segments_.begin());
  }

  std::vector<Segment> segments_;
  std::vector<BlockRef> blocks_;
  bool on_device_ = false;
};

}  // namespace headrace::detail
