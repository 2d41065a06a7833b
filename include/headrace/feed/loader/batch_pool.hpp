#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>

#include "headrace/channel/node.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/feed/loader/step_result.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// Owns the memory that a loader's batches land in. Borrowed batches count against the same cap, so that what
/// a trainer may hold does not depend on the transport.
class BatchPool {
 public:
  /// Throws unless memory of that kind can be had.
  BatchPool(AnyNode& node, headrace::feed::LoaderOptions& options)
      : node_{node},
        memory_{options.memory},
        borrows_{options.borrow && !options.pool && options.memory == Memory::host},
        fixed_size_{options.pool || options.pool_bytes != 0},
        capacity_{options.pool ? options.pool->capacity() : options.pool_bytes},
        pool_{std::move(options.pool)} {
    if (pool_ || memory_ == Memory::host) return;
    if (fixed_size_) {
      open_pool();
    } else {
      static_cast<void>(node_.allocate(1, memory_));
    }
  }

  [[nodiscard]] bool borrows() const noexcept { return borrows_; }
  [[nodiscard]] std::size_t capacity() const noexcept { return capacity_; }
  [[nodiscard]] std::size_t used() const noexcept { return used_; }

  /// Says how many of the largest batches a pool of fixed size holds. One that sizes itself holds any number.
  [[nodiscard]] std::size_t capacity_in_batches() const noexcept {
    return fixed_size_ && largest_ != 0 ? std::min(capacity_ / largest_, max_prefetch) : max_prefetch;
  }

  /// Gets ready for a batch of this size. Throws if it cannot land, and then nothing has changed.
  void prepare(std::size_t size, std::size_t prefetch) {
    constexpr std::size_t max_batch_size = std::size_t{1} << 44;
    if (size > (fixed_size_ ? capacity_ : max_batch_size)) {
      throw Error{Errc::short_buffer, "a batch of " + format_size(size) +
                                          " is larger than the loader's pool of " + format_size(capacity_) +
                                          "; raise LoaderOptions::pool_bytes, or give a larger pool"};
    }
    const std::size_t need = std::max<std::size_t>({largest_, size, 1}) * (prefetch + held_batches);
    if (!fixed_size_ && (need > last_target_ || size > capacity_)) grow(size, need);
    largest_ = std::max(largest_, size);
  }

  /// Gives the result the start of `view`, or else a lease. Gives false unless there is room for it, and for
  /// `reserved` more of the largest batches. Throws when the pool cannot be made.
  bool place(StepResult& result, std::size_t size, std::size_t reserved, BlockRef& view) {
    if (size > capacity_ - used_ || reserved * largest_ > capacity_ - used_ - size) return false;
    if (view) {
      result.memory = std::move(view);
    } else {
      if (!pool_) open_pool();
      std::optional<Buffer> lease = pool_->try_acquire(size);
      if (!lease) return false;
      result.memory = std::move(Internals::of(*lease));
    }
    const Block& block = *result.memory.get();
    result.bytes = block.bytes.first(size);
    result.region = block.region;
    result.device = block.device;
    used_ += size;
    return true;
  }

  void release(const StepResult& result) noexcept {
    HEADRACE_ASSERT(result.bytes.size() <= used_, "only memory that was placed is released");
    used_ -= result.bytes.size();
  }

 private:
  /// The trainer may hold this many batches at once in a pool that sizes itself.
  static constexpr std::size_t held_batches = 4;

  /// Settles for less than `need` where that cannot be had. The old pool goes with its last lease.
  void grow(std::size_t size, std::size_t need) {
    // It takes a margin, so that the pool is seldom replaced.
    const std::size_t target = std::max(round_up(need + need / 4, 64 * kib), mib);
    if (size > capacity_) pool_.reset();
    for (std::size_t bytes = target; bytes > capacity_; bytes = std::max(bytes / 2, size)) {
      try {
        pool_ = Pool{node_.allocate(bytes, memory_)};
        capacity_ = bytes;
      } catch (const Error&) {
        if (bytes == size) throw;
      }
    }
    last_target_ = target;
  }

  void open_pool() { pool_.emplace(node_.allocate(capacity_, memory_)); }

  AnyNode& node_;
  const Memory memory_;
  const bool borrows_;
  const bool fixed_size_;
  std::size_t capacity_;
  /// A pool that sizes itself last tried to get this much.
  std::size_t last_target_ = 0;
  std::optional<Pool> pool_;
  std::size_t used_ = 0;
  std::size_t largest_ = 0;
};

}  // namespace headrace::detail::feed
