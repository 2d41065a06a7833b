#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "headrace/core/cpu.hpp"
#include "headrace/core/uncached.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/peer_region.hpp"

namespace headrace::detail::shm {

/// Copies a rail's incoming chunks to their places. The scattered pieces of a list each miss the cache, so
/// it works on several at once, and far into a transfer it writes past the cache. So a chunk is in place, and
/// its source may go, only after `finish`.
class ChunkPlacer {
 public:
  /// `offset` is the chunk's in its transfer.
  void copy(const ChunkTarget& target, std::uint64_t offset, ConstBytes payload) noexcept {
    for (std::size_t done = 0; done < payload.size();) {
      const Piece piece = target.at(done, payload.size() - done);
      if (offset >= max_cached_size && piece.size >= min_uncached_size) {
        uncached_.add(piece.data, &payload[done], piece.size);
      } else if (piece.size < min_uncached_size) {
        add_short({piece.data, &payload[done], piece.size});
      } else {
        copy_bytes(piece.data, &payload[done], piece.size);
      }
      done += piece.size;
    }
  }

  /// Does the same from a region that has no mapping. If it gives false, `errno` says why.
  static bool read(const ChunkTarget& target, const PeerRegion& region, std::uint64_t offset,
                   std::size_t length) noexcept {
    for (std::size_t done = 0; done < length;) {
      const Piece piece = target.at(done, length - done);
      if (!region.read(offset + done, {piece.data, piece.size})) return false;
      done += piece.size;
    }
    return true;
  }

  void finish() noexcept {
    while (short_begun_ != short_ended_) end_short();
    uncached_.finish();
  }

 private:
  struct ShortCopy {
    std::byte* to;
    const std::byte* from;
    std::size_t size;
  };

  /// Starts to fetch the copy's lines, and leaves the copy until later ones have been started too.
  void add_short(const ShortCopy& copy) noexcept {
    if (short_begun_ - short_ended_ == short_.size()) end_short();
    for (std::size_t at = 0; at < copy.size; at += cache_line) {
      __builtin_prefetch(copy.from + at);
      prefetch_to_write(copy.to + at);
    }
    short_[short_begun_ % short_.size()] = copy;
    ++short_begun_;
  }

  void end_short() noexcept {
    const ShortCopy& copy = short_[short_ended_ % short_.size()];
    copy_bytes(copy.to, copy.from, copy.size);
    ++short_ended_;
  }

  std::array<ShortCopy, 8> short_{};
  std::size_t short_begun_ = 0;
  std::size_t short_ended_ = 0;
  UncachedCopies uncached_;
};

}  // namespace headrace::detail::shm
