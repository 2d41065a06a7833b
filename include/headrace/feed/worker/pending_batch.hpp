#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "headrace/core/time.hpp"
#include "headrace/core/uncached.hpp"
#include "headrace/feed/format/header.hpp"
#include "headrace/feed/format/tensor_sink.hpp"
#include "headrace/feed/plan/keep_policy.hpp"
#include "headrace/feed/worker/job.hpp"
#include "headrace/feed/worker/slot_pool.hpp"
#include "headrace/memory/buffer.hpp"

namespace headrace::detail::feed {

/// Holds a batch at its worker, from the first tensor until its trainer is done with it. It belongs to the
/// thread that makes it, and then to the progress thread. Its slots go back when it is destroyed.
class PendingBatch final : public TensorSink {
 public:
  PendingBatch(SlotPool& slot_pool, const Job& requested, BlockRef slot)
      : job{requested}, slot_pool_{slot_pool} {
    add_slot(std::move(slot));
  }
  PendingBatch(const PendingBatch&) = delete;
  PendingBatch& operator=(const PendingBatch&) = delete;

  ~PendingBatch() {
    for (BlockRef& slot : slots_) slot_pool_.release(std::move(slot), reusable);
  }

  Job job;
  Duration make_time{};
  /// This says why the batch could not be made.
  std::optional<std::string> error;
  /// Its slot must not be reused while a trainer may be reading it.
  bool reusable = true;

  [[nodiscard]] ConstBytes header() const noexcept { return header_; }
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }
  /// These give the slot memory that it has asked for, and whether it was refused some for now.
  [[nodiscard]] std::size_t needed() const noexcept { return needed_; }
  [[nodiscard]] bool out_of_memory() const noexcept { return out_of_memory_; }

  [[nodiscard]] std::vector<ConstSlice> payload() const {
    std::vector<ConstSlice> slices;
    slices.reserve(pieces_.size());
    for (const Piece& piece : pieces_) slices.push_back(Internals::make<ConstSlice>(piece));
    return slices;
  }

  /// Gives the slot at whose start all of the payload lies, if the trainer would borrow it.
  [[nodiscard]] Block* lendable_slot() const noexcept {
    const bool whole = slots_.size() == 1 && pieces_.size() == 1 && pieces_[0].block == slots_[0].get();
    // A trainer that writes chooses for itself whether a small batch is worth borrowing.
    return job.borrows && whole && (job.writes || size_ >= min_mapped_batch) ? slots_[0].get() : nullptr;
  }

  Bytes add(std::string_view name, DType type, std::span<const std::int64_t> shape) override {
    const std::size_t size = check(name, type, shape);
    const Bytes room = take(round_up(size, tensor_alignment));
    std::fill(room.begin() + static_cast<std::ptrdiff_t>(size), room.end(), std::byte{0});
    append({room.data(), room.size(), slots_.back().get()});
    add_entry(name, type, shape);
    return room.first(size);
  }

  void attach(std::string_view name, DType type, std::span<const std::int64_t> shape, const Piece& source,
              const std::shared_ptr<const void>& owner) override {
    const std::size_t size = check(name, type, shape);
    if (size != source.size) {
      throw Error{Errc::bad_tensor, "the tensor " + in_quotes(name) + " of shape " + format_shape(shape) +
                                        " takes " + std::to_string(size) + " bytes, not " +
                                        std::to_string(source.size)};
    }
    // A borrower can map only a slot, and this is the one copy that it would otherwise have to make itself.
    if (source.device() == nullptr && (job.borrows || size < min_attached_size)) {
      const auto copy = size <= max_cached_size ? copy_bytes : copy_uncached;
      return copy(add(name, type, shape).data(), source.data, size);
    }

    const std::size_t padding = round_up(size, tensor_alignment) - size;
    // The padding takes the end of its room, so that it joins the next tensor that is added.
    const Bytes zeros = take(padding != 0 ? tensor_alignment : 0).last(padding);
    std::fill(zeros.begin(), zeros.end(), std::byte{0});
    append(source);
    append({zeros.data(), zeros.size(), slots_.back().get()});
    if (source.block != nullptr) attached_.emplace_back(source.block);
    if (owner.use_count() != 0) owners_.push_back(owner);
    add_entry(name, type, shape);
  }

  /// A first slot that is still empty may be exchanged, to save pages, or since only a batch in one slot can
  /// be lent.
  void reserve(std::size_t size) override {
    require_capacity(size);
    const bool empty = needed_ == 0 && slots_.size() == 1;
    if (BlockRef resident = empty ? slot_pool_.acquire_resident(slots_.front(), size) : BlockRef{}) {
      add_slot(std::move(resident));
    } else if (size > unused_.size()) {
      extend(size);
    }
    if (!empty || slots_.size() == 1) return;
    held_ -= SlotPool::size_of(slots_.front());
    slot_pool_.release(std::move(slots_.front()), true);
    slots_.erase(slots_.begin());
  }

 private:
  /// A smaller tensor costs more to send apart than to copy.
  static constexpr std::size_t min_attached_size = 2 * kib;

  [[nodiscard]] std::size_t check(std::string_view name, DType type,
                                  std::span<const std::int64_t> shape) const {
    const auto require = [&](bool holds, const char* rule) {
      if (!holds)
        throw Error{Errc::bad_tensor,
                    "cannot add the tensor " + in_quotes(name.substr(0, max_name)) + ": " + rule};
    };
    require(!name.empty() && name.size() <= max_name, "a name has from 1 to 255 bytes");
    require(static_cast<std::size_t>(type) < dtypes.size(), "its type is unknown");
    require(shape.size() <= max_rank, "a tensor has at most 16 dimensions");
    require(names_.size() < max_tensors, "a batch has at most 16384 tensors");
    require(!names_.contains(std::string{name}), "the batch has one of that name");
    return tensor_size(shape, size_of(type));
  }

  void add_entry(std::string_view name, DType type, std::span<const std::int64_t> shape) {
    names_.emplace(name);
    append_entry(header_, name, type, shape);
  }

  void add_slot(BlockRef slot) {
    unused_ = slot.get()->bytes;
    held_ += unused_.size();
    slots_.push_back(std::move(slot));
  }

  void require_capacity(std::size_t size) const {
    if (size <= slot_pool_.capacity() - needed_) return;
    throw Error{Errc::short_buffer, "the batch needs at least " + format_size(needed_ + size) +
                                        ", and WorkerOptions::pool_bytes is " +
                                        format_size(slot_pool_.capacity())};
  }

  /// Goes on in another slot. It never waits, because two threads that each held a slot could wait for each
  /// other.
  void extend(std::size_t size) {
    BlockRef slot = slot_pool_.acquire_more(job, size, needed_ + size, held_);
    if (slot) return add_slot(std::move(slot));
    needed_ += size;
    out_of_memory_ = true;
    throw Error{Errc::pool_exhausted, "the worker's memory is in use, so this batch will be made again"};
  }

  Bytes take(std::size_t size) {
    require_capacity(size);
    if (size > unused_.size()) extend(size);
    needed_ += size;
    const Bytes taken = unused_.first(size);
    unused_ = unused_.subspan(size);
    SlotPool::prepare(slots_.back(), taken);
    return taken;
  }

  void append(const Piece& piece) {
    size_ += piece.size;
    if (piece.size == 0) return;
    const bool contiguous = !pieces_.empty() && piece.block != nullptr &&
                            pieces_.back().block == piece.block &&
                            pieces_.back().data + pieces_.back().size == piece.data;
    if (contiguous) {
      pieces_.back().size += piece.size;
    } else {
      pieces_.push_back(piece);
    }
  }

  SlotPool& slot_pool_;
  std::vector<BlockRef> slots_;
  /// This is the size of all the slots.
  std::size_t held_ = 0;
  Bytes unused_;
  std::size_t needed_ = 0;
  bool out_of_memory_ = false;
  std::vector<std::byte> header_;
  std::unordered_set<std::string> names_;
  std::vector<Piece> pieces_;
  std::uint64_t size_ = 0;
  std::vector<BlockRef> attached_;
  std::vector<std::shared_ptr<const void>> owners_;
};

}  // namespace headrace::detail::feed
