#pragma once

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/core/limits.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/mapping.hpp"

namespace headrace::detail::shm {

/// Reads one of the peer's regions. That may be a pool of gigabytes, of which little is ever sent, so where
/// addresses are short it is not mapped: its memfd is kept, and the kernel makes the one copy.
class PeerRegion {
 public:
  /// `size` is what `SealedMemory::sealed_size` gave for the file.
  PeerRegion(Fd file, std::size_t size, PeerAccess access) : size_{size} {
    // The kernel gives out the lowest number, so a high one means that descriptors are short too.
    const bool descriptors_short = static_cast<std::size_t>(file.get()) >= descriptor_limit() / 2;
    Mapping view =
        descriptors_short || can_spare_addresses(size) ? SealedMemory::view(file, access) : Mapping{};
    if (view) {
      block_ = whole_block(Region::view(std::move(view), access));
    } else {
      file_ = std::move(file);
    }
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  /// Returns the mapping, or null if there is none.
  [[nodiscard]] Block* block() const noexcept { return block_.get(); }

  /// Fills `target` from a region that is not mapped. Returns false, with `errno` set, on failure.
  [[nodiscard]] bool read(std::uint64_t offset, Bytes target) const {
    if (!file_.intact()) {
      errno = EBADF;
      return false;
    }
    while (!target.empty()) {
      const ssize_t count = ::pread(file_.get(), target.data(), target.size(), static_cast<off_t>(offset));
      if (count < 0 && errno == EINTR) continue;
      if (count == 0) errno = EIO;
      if (count <= 0) return false;
      offset += static_cast<std::uint64_t>(count);
      target = target.subspan(static_cast<std::size_t>(count));
    }
    return true;
  }

 private:
  /// A mapping can be done without, so it takes at most a quarter of what `ulimit -v` leaves, and none of the
  /// last eighth of that limit.
  static bool can_spare_addresses(std::size_t size) noexcept {
    const std::size_t limit = resource_limit(RLIMIT_AS);
    if (limit == no_limit) return true;
    const std::size_t left = limit - std::min(limit, process_bytes("VmSize:"));
    return size <= left / 4 && left - size >= limit / 8;
  }

  std::size_t size_;
  /// Exactly one of these two is set.
  BlockRef block_;
  Fd file_;
};

}  // namespace headrace::detail::shm
