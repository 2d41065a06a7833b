#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "headrace/channel/node.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/core/limits.hpp"
#include "headrace/feed/loader/growing_pool.hpp"
#include "headrace/feed/loader/step_result.hpp"
#include "headrace/feed/plan/pool_sizer.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {

/// Owns the memory that a loader's batches land in. Borrowed batches count against the same cap, so that what
/// a trainer may hold does not depend on the transport. Unless its size is fixed, the pool follows a
/// `PoolSizer`, and a batch that does not fit gets a buffer apart, which goes with it. With `keep`, and no
/// pool of the caller's, a `GrowingPool` takes the place of both.
class BatchPool {
 public:
  /// Throws unless memory of that kind can be had.
  BatchPool(AnyNode& node, headrace::feed::LoaderOptions& options)
      : node_{node},
        memory_{options.memory},
        pins_in_place_{options.keep && options.memory == Memory::pinned},
        borrows_{options.borrow && !options.pool && (options.memory == Memory::host || pins_in_place_)},
        fixed_size_{options.pool || options.pool_bytes != 0},
        capacity_{options.pool ? options.pool->capacity() : options.pool_bytes},
        pool_{std::move(options.pool)} {
    if (options.keep && !pool_) growing_.emplace();
    if (pool_ || memory_ == Memory::host) return;
    if (fixed_size_ && !growing_) {
      pool_.emplace(allocate(capacity_));
    } else {
      static_cast<void>(allocate(1));
    }
  }

  /// A worker that has yet to make a batch for a borrower takes a vast slot, which is mapped whole here.
  [[nodiscard]] bool borrows() const noexcept {
    return borrows_ && (!sizer_.sizes().empty() || resource_limit(RLIMIT_AS) == no_limit);
  }

  [[nodiscard]] std::size_t capacity() const noexcept { return std::max(capacity_ + apart_bytes_, used_); }
  [[nodiscard]] std::size_t used() const noexcept { return used_; }

  /// Says how many of the usual batches a pool of fixed size holds. One that sizes itself holds any number.
  [[nodiscard]] std::size_t capacity_in_batches() const noexcept {
    const std::size_t usual = sizer_.sizes().usual();
    return fixed_size_ && usual != 0 ? std::min(capacity_ / usual, max_prefetch) : max_prefetch;
  }

  [[nodiscard]] std::string describe_use() const {
    return "batches of " + format_size(used()) + " are still held, in a pool of " + format_size(capacity());
  }

  /// Says what would make more room: a higher limit of the process's, if one has kept the pool small.
  [[nodiscard]] std::string remedy() const {
    const std::string limit =
        supply_ == Supply::ample ? "" : passed_memory_limit(sizer_.sizes().usual() + Mapping::headroom_size);
    if (limit.empty() && growing_ && !fixed_size_) return "the system has no more such memory, so drop some";
    return limit.empty() ? "drop some, or raise LoaderOptions::pool_bytes" : "it cannot grow, since " + limit;
  }

  /// Gets ready for a batch of this size. Throws if it can never land, and then nothing has changed.
  void prepare(std::size_t size, std::size_t prefetch) {
    constexpr std::size_t max_batch_size = std::size_t{1} << 42;
    if (size > (fixed_size_ ? capacity_ : max_batch_size)) {
      throw Error{Errc::short_buffer, "a batch of " + format_size(size) +
                                          " is larger than the loader's pool of " + format_size(capacity_) +
                                          "; raise LoaderOptions::pool_bytes, or give a larger pool"};
    }
    if (fixed_size_ || growing_) return;
    if (const std::optional<std::size_t> wanted = sizer_.review(capacity_, size, prefetch)) resize(*wanted);
  }

  /// Makes a worker's slot the kind of memory that batches are to land in. Gives false if it cannot be.
  [[nodiscard]] bool adapt(Region& slot, std::size_t size) const {
    return !pins_in_place_ || slot.pin_in_place(size);
  }

  /// Lets time pass, after which memory that lies unused is freed.
  void advance(Duration elapsed) noexcept {
    if (growing_) growing_->advance(elapsed);
  }

  /// Gives the result the start of `view`, or else memory of the loader's. Gives false unless there is room
  /// for it, and for `reserved` more of the usual batches. Throws when waiting would bring no memory.
  bool place(StepResult& result, std::size_t size, std::size_t reserved, BlockRef& view) {
    const std::size_t usual = sizer_.sizes().empty() ? size : sizer_.sizes().usual();
    const bool within_cap = size + reserved * usual <= capacity() - used_;
    if (growing_) return (within_cap || !fixed_size_) && place_kept(result, size, reserved, view);
    // When memory is short, all that is left goes to the batch that the trainer needs first.
    const bool may_pass_cap = !fixed_size_ && batches_ + reserved < sizer_.max_batches() &&
                              (supply_ == Supply::ample || reserved == 0);
    if (!within_cap && !may_pass_cap) return false;
    BlockRef memory = view ? std::move(view) : lease(size);
    const bool missed = !memory || size > capacity() - used_;
    if (!memory && may_pass_cap) memory = allocate_apart(size);
    if (!memory) return false;
    assign(result, std::move(memory), size, missed);
    return true;
  }

  /// Takes any result, placed or not.
  void release(StepResult& result) noexcept {
    if (!result.memory) return;
    HEADRACE_ASSERT(batches_ != 0 && result.bytes.size() <= used_, "only memory that was placed is released");
    used_ -= result.bytes.size();
    --batches_;
    if (result.frees_pages) result.frees_pages = !growing_->retain(result.bytes.size());
    const bool was_apart = apart_.erase(result.memory.get()) != 0;
    if (was_apart) apart_bytes_ -= result.bytes.size();
    if (supply_ == Supply::exhausted) supply_ = Supply::limited;
  }

 private:
  /// Says how the system has answered requests for memory.
  enum class Supply : std::uint8_t {
    ample,
    /// It has refused some since the pool last got the size that it wanted.
    limited,
    /// It has refused a buffer apart, and no batch has been released since.
    exhausted,
  };

  void assign(StepResult& result, BlockRef memory, std::size_t size, bool missed) {
    const Block& block = *memory.get();
    result.memory = std::move(memory);
    result.bytes = block.bytes.first(size);
    result.region = block.region;
    result.device = block.device;
    used_ += size;
    ++batches_;
    sizer_.on_placed(size, missed);
  }

  bool place_kept(StepResult& result, std::size_t size, std::size_t reserved, BlockRef& view) {
    if (view) {
      assign(result, std::move(view), size, false);
      result.counted.emplace();
      return true;
    }
    if (supply_ != Supply::ample && reserved != 0) return false;
    BlockRef memory = growing_->lease(size);
    if (!memory && grow(size)) memory = growing_->lease(size);
    if (!memory) return false;
    assign(result, std::move(memory), size, false);
    result.frees_pages = true;
    return true;
  }

  /// Adds a buffer for a batch of this size. Gives false if that must wait for another batch to be released.
  bool grow(std::size_t size) {
    if (supply_ == Supply::exhausted) return false;
    const std::size_t least = std::max<std::size_t>(size, 1);
    std::size_t bytes = growing_->next_buffer(size);
    std::optional<Buffer> buffer = try_allocate(bytes);
    supply_ = buffer ? Supply::ample : Supply::limited;
    if (!buffer) growing_->free_empty();
    while (!buffer && bytes != least) {
      bytes = std::max(bytes / 2, least);
      buffer = try_allocate(bytes);
    }
    if (!buffer && batches_ != 0) {
      supply_ = Supply::exhausted;
      return false;
    }
    growing_->add(buffer ? std::move(*buffer) : allocate(least));
    return true;
  }

  /// Host memory is private, so that a forked child keeps its batches at no cost. The other kinds are as the
  /// node gives them, since a fork copies all private memory that a device has registered.
  Buffer allocate(std::size_t size) {
    if (memory_ != Memory::host && !pins_in_place_) return node_.allocate(size, memory_);
    // Reserved huge pages are avoided, since the kernel takes a child's away when it has none left to copy
    // to.
    const bool fits_huge_pages = size != 0 && round_up(size, page_size()) % huge_page == 0;
    std::unique_ptr<Region> region =
        Region::allocate(size + (fits_huge_pages ? page_size() : 0), Memory::host, false);
    if (pins_in_place_ && !region->pin_in_place(region->bytes().size())) {
      region.reset();
      return node_.allocate(size, memory_);
    }
    region->set_unshared_reason("it is in a loader's own pool; give the loader a Pool");
    return Internals::make<Buffer>(whole_block(std::move(region)));
  }

  /// Gives nothing if the memory cannot be spared.
  std::optional<Buffer> try_allocate(std::size_t size) {
    try {
      const Mapping headroom = Mapping::headroom();
      return allocate(size);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  /// Replaces the pool with one of `most` bytes, or settles for no fewer than `least`. The old pool goes with
  /// its last lease, and stays in use if no new one can be had.
  void replace_pool(std::size_t most, std::size_t least) {
    for (std::size_t bytes = most;; bytes = std::max(bytes / 2, least)) {
      if (std::optional<Buffer> buffer = try_allocate(bytes)) {
        pool_ = Pool{std::move(*buffer)};
        capacity_ = bytes;
        supply_ = bytes == most ? Supply::ample : Supply::limited;
        return;
      }
      supply_ = Supply::limited;
      if (bytes == least) return;
    }
  }

  /// A loader that only borrows never opens its pool.
  void resize(std::size_t wanted) {
    if (pool_) return replace_pool(wanted, std::min(wanted, capacity_ + capacity_ / 4));
    capacity_ = wanted;
  }

  BlockRef lease(std::size_t size) {
    if (size > capacity_ || (!pool_ && capacity_ == 0)) return {};
    if (!pool_ && fixed_size_) pool_.emplace(allocate(capacity_));
    if (!pool_) replace_pool(capacity_, std::max<std::size_t>(size, 1));
    if (!pool_) {
      capacity_ = 0;
      return {};
    }
    std::optional<Buffer> leased = pool_->try_acquire(size);
    return leased ? std::move(Internals::of(*leased)) : BlockRef{};
  }

  BlockRef allocate_apart(std::size_t size) {
    const bool may_wait =
        (pool_ && size <= capacity_ && used_ != 0) || (!apart_.empty() && size <= largest_apart_);
    if (may_wait && supply_ == Supply::exhausted) return {};
    std::optional<Buffer> buffer = try_allocate(size);
    if (!buffer) {
      supply_ = Supply::exhausted;
      if (may_wait) return {};
      if (pool_ && pool_->available() == pool_->capacity()) pool_.reset();
      buffer = allocate(size);
    }
    BlockRef block = std::move(Internals::of(*buffer));
    apart_.insert(block.get());
    apart_bytes_ += size;
    largest_apart_ = std::max(largest_apart_, size);
    return block;
  }

  AnyNode& node_;
  const Memory memory_;
  const bool pins_in_place_;
  const bool borrows_;
  const bool fixed_size_;
  /// The pool has this size, or will have it when it is opened.
  std::size_t capacity_;
  std::optional<Pool> pool_;
  std::optional<GrowingPool> growing_;
  PoolSizer sizer_;
  Supply supply_ = Supply::ample;
  /// These two count all that is placed: in this pool or an earlier one, apart, or borrowed.
  std::size_t used_ = 0;
  std::size_t batches_ = 0;
  std::set<const Block*> apart_;
  std::size_t apart_bytes_ = 0;
  std::size_t largest_apart_ = 0;
};

}  // namespace headrace::detail::feed
