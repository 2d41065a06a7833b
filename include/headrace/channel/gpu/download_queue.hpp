#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/channel/gpu/bounce_ring.hpp"
#include "headrace/channel/gpu/copy_queue.hpp"
#include "headrace/channel/progress/op.hpp"
#include "headrace/core/fifo.hpp"

namespace headrace::detail {

/// Holds chunks on their way from a GPU to a rail. Later ones are copied to slots while earlier ones are
/// sent. The destructor waits for the copies.
class DownloadQueue {
 public:
  DownloadQueue(Device& device, bool shareable, GpuAccess& gpu)
      : ring_{device, BounceRing::capacity_for_chunks, shareable, gpu},
        copies_{gpu, BounceRing::batch_bytes} {}

  [[nodiscard]] bool copying() const noexcept { return ready_ < downloads_.size(); }

  /// Starts on a chunk of at most `max_chunk`. It gives false for back-pressure, and may throw.
  bool start(const Chunk& chunk) {
    const auto slot = ring_.acquire(chunk.length);
    if (!slot) return false;
    copies_.gather(chunk.op->memory, chunk.offset, ring_.bytes_of(*slot, chunk.length));
    downloads_.push({chunk, *slot});
    return true;
  }

  /// Offers what has reached its slot to `post`, which gives how much it took. `posted` is how many chunks
  /// the rail has had so far. It may throw.
  template <class Post>
  void post_ready(std::uint64_t posted, Post post) {
    while (copying() && copies_.take()) ++ready_;
    while (ready_ != 0) {
      auto& [chunk, slot] = downloads_.front();
      const std::size_t taken = post(chunk, ring_.memory().at(slot.offset, chunk.length));
      if (taken == 0) return;
      ++posted;
      chunk.offset += taken;
      chunk.length -= taken;
      slot.offset += taken;
      if (chunk.length != 0) continue;
      posted_.push({posted - 1, downloads_.pop().slot});
      --ready_;
    }
  }

  /// Records that the rail has released its chunk of this number. It tells whether that frees a slot.
  bool on_released(std::uint64_t number) noexcept {
    if (posted_.empty() || posted_.front().last_chunk != number) return false;
    ring_.release(posted_.pop().slot);
    return true;
  }

  /// Passes to `take` each chunk that the rail has not had.
  template <class Take>
  void take_unposted(Take take) {
    ready_ = 0;
    while (!downloads_.empty()) take(downloads_.pop().chunk);
  }

 private:
  struct Download {
    Chunk chunk;
    BounceRing::Slot slot;
  };

  struct PostedSlot {
    std::uint64_t last_chunk = 0;
    BounceRing::Slot slot;
  };

  BounceRing ring_;
  CopyQueue copies_;
  /// The oldest comes first. The first `ready_` are in their slots.
  Fifo<Download> downloads_;
  std::size_t ready_ = 0;
  Fifo<PostedSlot> posted_;
};

}  // namespace headrace::detail
