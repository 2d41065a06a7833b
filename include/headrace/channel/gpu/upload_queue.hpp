#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/channel/gpu/bounce_ring.hpp"
#include "headrace/channel/gpu/copy_queue.hpp"
#include "headrace/channel/progress/op.hpp"
#include "headrace/core/fifo.hpp"

namespace headrace::detail {

/// Holds chunks on their way from a rail to a GPU. Earlier ones are uploaded from their slots while the rail
/// fills later ones. The destructor waits for the copies.
class UploadQueue {
 public:
  UploadQueue(Device& device, GpuAccess& gpu)
      : ring_{device, BounceRing::capacity_for_chunks, false, gpu}, copies_{gpu, BounceRing::batch_bytes} {}

  [[nodiscard]] bool copying() const noexcept { return !uploads_.empty(); }

  /// Gives an empty target while there is no room.
  ChunkTarget claim(std::size_t length) {
    const auto slot = ring_.acquire(length);
    if (!slot) return {};
    unfilled_.push(*slot);
    return {ring_.memory(), slot->offset};
  }

  /// Starts to upload this chunk, which the rail has placed in the oldest claimed slot. It may throw.
  void upload(const Chunk& chunk) {
    const BounceRing::Slot slot = unfilled_.pop();
    copies_.scatter(chunk.op->memory, chunk.offset, ring_.bytes_of(slot, chunk.length));
    uploads_.push({chunk, slot});
  }

  /// Frees the slots that a closed rail had claimed. The uploads go on.
  void drop_unfilled() noexcept {
    while (!unfilled_.empty()) ring_.untake(unfilled_.pop().cost);
  }

  /// Passes each chunk that has reached its GPU to `placed`. These two may throw.
  template <class Placed>
  void collect(Placed placed) {
    while (copying() && copies_.take()) {
      const Upload upload = uploads_.pop();
      ring_.release(upload.slot);
      placed(upload.chunk);
    }
  }

  void wait() { copies_.wait(); }

 private:
  struct Upload {
    Chunk chunk;
    BounceRing::Slot slot;
  };

  BounceRing ring_;
  CopyQueue copies_;
  Fifo<BounceRing::Slot> unfilled_;
  Fifo<Upload> uploads_;
};

}  // namespace headrace::detail
