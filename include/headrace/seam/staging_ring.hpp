#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/error.hpp"
#include "headrace/memory/mapping.hpp"

namespace headrace::detail {

/// Maps memory that a rail registers for itself. Linux copies pinned private pages at each fork, unless the
/// child is to get zeros. MADV_DONTFORK would leave the child a hole, whose next user a destructor could
/// unmap.
inline Mapping map_for_nic(std::size_t size) {
  Mapping mapping = Mapping::anonymous(round_up(size, page_size()));
  ::madvise(mapping.data(), mapping.bytes().size(), MADV_WIPEONFORK);
  return mapping;
}

/// No allocation from a `StagingRing` is larger.
inline constexpr std::size_t max_staged_piece = 128 * kib;

/// Payload passes through this ring when its own memory cannot be registered. Space is freed in the order
/// that it was allocated. It is often a full memlock limit that makes the ring needed, so a little is
/// registered beforehand, and it grows at its first use if it can.
template <class Mr>
class StagingRing {
 public:
  /// `register_memory` throws `Error` if it cannot. Without it, the caller registers what it allocates. It
  /// may throw.
  explicit StagingRing(std::function<Mr(Bytes)> register_memory)
      : register_memory_{std::move(register_memory)} {
    resize(initial_size);
  }

  /// Returns up to `size` bytes, or none if the ring is full.
  Bytes allocate(std::size_t size) {
    if (allocated_ == 0) grow();
    const std::size_t capacity = mapping_.bytes().size();
    const std::size_t offset = allocated_ % capacity;
    size = std::min({size, capacity / 4, capacity - offset});
    if (allocated_ + size - freed_ > capacity) return {};
    allocated_ += size;
    return mapping_.bytes().subspan(offset, size);
  }

  /// Undoes the end of the latest `allocate`.
  void free_newest(std::size_t size) noexcept {
    HEADRACE_ASSERT(size <= allocated_ - freed_, "only allocated space is freed");
    allocated_ -= size;
  }

  void free_oldest(std::size_t size) noexcept {
    HEADRACE_ASSERT(size <= allocated_ - freed_, "only allocated space is freed");
    freed_ += size;
  }

  [[nodiscard]] const Mr& mr() const noexcept { return mr_; }
  /// Returns the size of all the payload that has passed through.
  [[nodiscard]] std::uint64_t total_bytes() const noexcept { return allocated_; }

  /// This says why the latest piece was staged.
  std::string reason;

 private:
  static constexpr std::size_t initial_size = 16 * kib;

  void resize(std::size_t size) {
    Mapping mapping = map_for_nic(size);
    if (register_memory_) mr_ = register_memory_(mapping.bytes());
    mapping_ = std::move(mapping);
  }

  void grow() {
    for (std::size_t size = 4 * max_staged_piece; size > mapping_.bytes().size(); size /= 2) {
      try {
        resize(size);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): less will do
      }
    }
  }

  std::function<Mr(Bytes)> register_memory_;
  Mapping mapping_;
  Mr mr_;
  std::uint64_t allocated_ = 0;
  std::uint64_t freed_ = 0;
};

}  // namespace headrace::detail
