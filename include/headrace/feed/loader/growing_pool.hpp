#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/core/time.hpp"
#include "headrace/feed/plan/keep_policy.hpp"
#include "headrace/memory/pool.hpp"

namespace headrace::detail::feed {

/// Gives leases from as many buffers as it takes. A lease that is kept holds only its own pages. It is for
/// one thread at a time.
class GrowingPool {
 public:
  /// Gives none if no buffer has room. The oldest buffers are tried first, so that the others can drain.
  BlockRef lease(std::size_t size) {
    for (Part& part : parts_) {
      std::optional<Buffer> leased = part.pool.try_acquire(size);
      if (!leased) continue;
      part.idle = {};
      latest_size_ = size;
      policy_.on_leased(size);
      return std::move(Internals::of(*leased));
    }
    return {};
  }

  /// Gives the size of the buffer to add for a lease that found no room.
  [[nodiscard]] std::size_t next_buffer(std::size_t size) const noexcept {
    return GrowthPolicy::next_buffer(size, total_);
  }

  void add(Buffer buffer) {
    parts_.push_back({Pool{std::move(buffer)}});
    total_ += parts_.back().pool.capacity();
  }

  /// A lease is about to end. Gives true if its pages are worth keeping for the next.
  [[nodiscard]] bool retain(std::size_t size) noexcept { return policy_.retain(size); }

  /// Frees the buffers that have had no lease for a while. One small one is spared, or a slow trainer would
  /// get a new one every step.
  void advance(Duration elapsed) noexcept {
    since_review_ += elapsed;
    if (since_review_ < max_idle / 4) return;
    for (Part& part : parts_) {
      if (is_empty(part)) part.idle += since_review_;
    }
    since_review_ = {};
    const auto spare = std::ranges::find_if(parts_, is_empty);
    if (spare != parts_.end() && spare->pool.capacity() <= 2 * GrowthPolicy::next_buffer(latest_size_, 0))
      spare->idle = {};
    free_empty(max_idle);
  }

  void free_empty(Duration idle_for = {}) noexcept {
    std::erase_if(parts_, [&](const Part& part) {
      if (part.idle < idle_for || !is_empty(part)) return false;
      total_ -= part.pool.capacity();
      policy_.on_buffer_freed(part.pool.capacity());
      return true;
    });
  }

 private:
  static constexpr Duration max_idle = std::chrono::seconds{1};

  struct Part {
    Pool pool;
    Duration idle{};
  };

  static bool is_empty(const Part& part) noexcept { return part.pool.available() == part.pool.capacity(); }

  std::vector<Part> parts_;
  std::size_t total_ = 0;
  std::size_t latest_size_ = 0;
  GrowthPolicy policy_;
  Duration since_review_{};
};

}  // namespace headrace::detail::feed
