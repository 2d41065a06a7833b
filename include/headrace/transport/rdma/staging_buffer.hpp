#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/transport/rdma/protection_domain.hpp"

namespace headrace::detail::rdma {

/// Payload passes through this ring when its own memory cannot be registered. Space is freed in the order
/// that it was allocated. It is often a full memlock limit that makes the ring needed, so a little is
/// registered beforehand, and it grows at its first use if it can.
class StagingBuffer {
 public:
  /// With no domain, the caller registers what it allocates. It may throw.
  explicit StagingBuffer(const ProtectionDomain* domain) : domain_{domain} { resize(initial_size); }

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

  /// No allocation is larger.
  static constexpr std::size_t max_allocation = 128 * kib;

  /// Undoes the end of the latest `allocate`.
  void free_newest(std::size_t size) noexcept {
    HEADRACE_ASSERT(size <= allocated_ - freed_, "only allocated space is freed");
    allocated_ -= size;
  }

  void free_oldest(std::size_t size) noexcept {
    HEADRACE_ASSERT(size <= allocated_ - freed_, "only allocated space is freed");
    freed_ += size;
  }

  [[nodiscard]] ibv_mr* mr() const noexcept { return mr_.get(); }
  /// Returns the size of all the payload that has passed through.
  [[nodiscard]] std::uint64_t total_bytes() const noexcept { return allocated_; }

  /// This says why the latest piece was staged.
  std::string reason;

 private:
  static constexpr std::size_t initial_size = 16 * kib;

  void resize(std::size_t size) {
    Mapping mapping = map_for_nic(size);
    if (domain_ != nullptr) mr_ = domain_->register_memory(mapping.bytes());
    mapping_ = std::move(mapping);
  }

  void grow() {
    for (std::size_t size = 4 * max_allocation; size > mapping_.bytes().size(); size /= 2) {
      try {
        resize(size);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): less will do
      }
    }
  }

  const ProtectionDomain* domain_;
  Mapping mapping_;
  Mr mr_;
  std::uint64_t allocated_ = 0;
  std::uint64_t freed_ = 0;
};

}  // namespace headrace::detail::rdma
