#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "headrace/channel/gpu/gpu_access.hpp"
#include "headrace/memory/segments.hpp"
#include "headrace/seam/rail.hpp"

namespace headrace::detail {

/// Holds a fixed ring of host memory that both a rail and the copy engines can reach, and cuts it into a slot
/// for each chunk or frame. Slots come back in the order that they were taken. Each rail has its own, so that
/// a peer which stops cannot hold up another's.
class BounceRing {
 public:
  /// This has room for one chunk on the wire, one in the copy engine, and one on either side of those.
  static constexpr std::size_t capacity_for_chunks = 4 * max_chunk;
  static constexpr std::size_t capacity_for_frames = 512 * kib;
  /// Copies of this many bytes are worth an event of their own, which lets the next stage start on them.
  static constexpr std::size_t batch_bytes = 256 * kib;

  struct Slot {
    std::uint64_t offset = 0;
    /// This counts its length, and the end of the ring if that was skipped.
    std::size_t cost = 0;
  };

  /// With `shareable`, a peer on the same host can read a slot in place. It throws if there is no memory.
  BounceRing(Device& device, std::size_t capacity, bool shareable, GpuAccess& gpu) {
    const BlockRef block = whole_block(Region::allocate(capacity, Memory::host, shareable));
    memory_.assign({block.get()->bytes.data(), capacity, block.get()});
    try {
      registration_ = device.register_host(block.get()->bytes);
    } catch (const Error& error) {
      gpu.record_fallback("cuda overlap", std::string{"copies wait for the GPU: "} + error.what());
    }
  }

  [[nodiscard]] const Segments& memory() const noexcept { return memory_; }

  [[nodiscard]] Bytes bytes_of(const Slot& slot, std::size_t size) const noexcept {
    return {memory_.at(slot.offset, size).data, size};
  }

  /// Gives nothing while there is no room.
  std::optional<Slot> acquire(std::size_t size) noexcept {
    const std::size_t capacity = memory_.size();
    if (used_ == 0) next_ = 0;
    const std::size_t length = round_up(size, cache_line);
    const std::size_t skipped = next_ + length > capacity ? capacity - next_ : 0;
    if (used_ + skipped + length > capacity) return std::nullopt;
    const Slot slot{(next_ + skipped) % capacity, skipped + length};
    used_ += slot.cost;
    next_ = (next_ + slot.cost) % capacity;
    return slot;
  }

  /// Frees the oldest slot.
  void release(const Slot& slot) noexcept {
    HEADRACE_ASSERT(slot.cost <= used_, "a slot is given back once");
    used_ -= slot.cost;
  }

  /// Frees the newest slots, whose costs have this sum.
  void untake(std::size_t cost) noexcept {
    used_ -= cost;
    next_ = (next_ + memory_.size() - cost) % memory_.size();
  }

 private:
  Segments memory_;
  KeepAlive registration_;
  std::size_t next_ = 0;
  std::size_t used_ = 0;
};

}  // namespace headrace::detail
