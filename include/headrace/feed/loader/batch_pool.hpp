#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>

#include "headrace/feed/loader/result_queue.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// The memory that a loader's batches land in. Borrowed batches count against the same cap, so that what a
/// trainer may hold does not depend on the transport.
class BatchPool {
 public:
  /// Throws unless memory of that kind can be had.
  BatchPool(AnyNode& node, headrace::feed::LoaderOptions& options)
      : node_{node},
        memory_{options.memory},
        borrows_{options.borrow && !options.pool && options.memory == Memory::host},
        fixed_{options.pool || options.pool_bytes != 0},
        cap_{options.pool ? options.pool->capacity() : options.pool_bytes},
        pool_{std::move(options.pool)} {
    if (pool_ || memory_ == Memory::host) return;
    fixed_ ? open_pool() : static_cast<void>(node_.allocate(1, memory_));
  }

  [[nodiscard]] bool borrows() const noexcept { return borrows_; }
  [[nodiscard]] std::size_t cap() const noexcept { return cap_; }
  [[nodiscard]] std::size_t used() const noexcept { return used_; }
  [[nodiscard]] std::size_t largest() const noexcept { return largest_; }

  /// How many of the largest batches a pool of fixed size holds. Any number, for one that sizes itself.
  [[nodiscard]] std::size_t places() const noexcept {
    return fixed_ && largest_ != 0 ? std::min(cap_ / largest_, max_prefetch) : max_prefetch;
  }

  /// A batch of this size is on offer. Throws if it cannot land, and then nothing has changed.
  void expect(std::size_t size, std::size_t prefetch) {
    constexpr std::size_t most = std::size_t{1} << 44;
    if (size > (fixed_ ? cap_ : most)) {
      throw Error{Errc::short_buffer, "a batch of " + format_size(size) +
                                          " is larger than the loader's pool of " + format_size(cap_) +
                                          "; raise LoaderOptions::pool_bytes, or give a larger pool"};
    }
    const std::size_t need = std::max<std::size_t>({largest_, size, 1}) * (prefetch + held_batches);
    if (!fixed_ && (need > sought_ || size > cap_)) grow(size, need);
    largest_ = std::max(largest_, size);
  }

  /// Gives the parcel the start of `view`, or else a lease. False when there is no room with `reserve` to
  /// spare. Throws when the pool cannot be made.
  bool place(StepResult& result, std::size_t size, std::size_t reserve, BlockRef& view) {
    if (size > cap_ - used_ || reserve > cap_ - used_ - size) return false;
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

  void release(const StepResult& result) noexcept { used_ -= result.bytes.size(); }

 private:
  /// How many the trainer may hold at once in a pool that sizes itself.
  static constexpr std::size_t held_batches = 4;

  /// Settles for less than `need` where that cannot be had. The old pool goes with its last lease.
  void grow(std::size_t size, std::size_t need) {
    // With a margin, so that the pool is seldom replaced.
    const std::size_t wanted = std::max(round_up(need + need / 4, 64 * kib), mib);
    if (size > cap_) pool_.reset();
    for (std::size_t bytes = wanted; bytes > cap_; bytes = std::max(bytes / 2, size)) {
      try {
        pool_ = Pool{node_.allocate(bytes, memory_)};
        cap_ = bytes;
      } catch (const Error&) {
        if (bytes == size) throw;
      }
    }
    sought_ = wanted;
  }

  void open_pool() { pool_.emplace(node_.allocate(cap_, memory_)); }

  AnyNode& node_;
  const Memory memory_;
  const bool borrows_;
  const bool fixed_;
  std::size_t cap_;
  /// What a pool that sizes itself last tried to get.
  std::size_t sought_ = 0;
  std::optional<Pool> pool_;
  std::size_t used_ = 0;
  std::size_t largest_ = 0;
};

}  // namespace headrace::detail::feed
