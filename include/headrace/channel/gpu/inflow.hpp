#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/channel/engine/op.hpp"
#include "headrace/channel/gpu/slots.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/memory/copy_queue.hpp"

namespace headrace::detail {

/// Chunks on their way from a rail to a GPU: earlier ones are uploaded from their slots while the rail fills
/// later ones. The destructor waits for the copies.
class Inflow {
 public:
  Inflow(Device& device, GpuLedger& ledger) : slots_{device, false, ledger} {}

  [[nodiscard]] bool copying() const noexcept { return !uploads_.empty(); }

  /// Empty for now, if there is no room.
  ChunkTarget claim(std::size_t length) {
    const auto slot = slots_.take(length);
    if (!slot) return {};
    unfilled_.push(*slot);
    return {slots_.memory(), slot->offset};
  }

  /// The oldest claimed slot now holds this chunk. May throw.
  void upload(const Chunk& chunk) {
    const Slots::Slot slot = unfilled_.pop();
    copies_.scatter(chunk.op->memory, chunk.offset,
                    {slots_.memory().at(slot.offset, chunk.length).data, chunk.length});
    uploads_.push({chunk, slot});
  }

  /// The rail is closed. Uploads go on.
  void drop_unfilled() noexcept {
    while (!unfilled_.empty()) slots_.undo(unfilled_.pop().cost);
  }

  /// Passes each chunk that has reached its GPU to `placed`. These two may throw.
  template <class Placed>
  void collect(Placed placed) {
    while (copying() && copies_.take()) {
      const Upload upload = uploads_.pop();
      slots_.give_back(upload.slot);
      placed(upload.chunk);
    }
  }

  void wait() { copies_.wait(); }

 private:
  struct Upload {
    Chunk chunk;
    Slots::Slot slot;
  };

  Slots slots_;
  CopyQueue copies_;
  Fifo<Slots::Slot> unfilled_;
  Fifo<Upload> uploads_;
};

}  // namespace headrace::detail
