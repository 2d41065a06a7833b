#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "headrace/channel/engine/op.hpp"
#include "headrace/channel/gpu/slots.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/memory/copy_queue.hpp"

namespace headrace::detail {

/// Chunks on their way from a GPU to a rail: later ones are copied to slots while earlier ones are sent.
/// The destructor waits for the copies.
class Outflow {
 public:
  Outflow(Device& device, bool shareable, GpuLedger& ledger) : slots_{device, shareable, ledger} {}

  [[nodiscard]] bool copying() const noexcept { return ready_ < jobs_.size(); }

  /// Starts on a prefix of the chunk, and gives its length. Zero is back-pressure. May throw.
  std::size_t start(Chunk chunk, Piece source) {
    chunk.length = source.size = std::min(chunk.length, max_chunk);
    const auto slot = slots_.take(chunk.length);
    if (!slot) return 0;
    copies_.gather(source, slots_.memory().at(slot->offset, chunk.length).data);
    jobs_.push({chunk, *slot});
    return chunk.length;
  }

  /// Offers what has reached its slot to `post`, which gives how much it took. `posted` is how many chunks
  /// the rail has had so far. May throw.
  template <class Post>
  void pass_on(std::uint64_t posted, Post post) {
    while (copying() && copies_.take()) ++ready_;
    while (ready_ != 0) {
      auto& [chunk, slot] = jobs_.front();
      const std::size_t taken = post(chunk, slots_.memory().at(slot.offset, chunk.length));
      if (taken == 0) return;
      ++posted;
      chunk.offset += taken;
      chunk.length -= taken;
      slot.offset += taken;
      if (chunk.length != 0) continue;
      lent_.push({posted - 1, jobs_.pop().slot});
      --ready_;
    }
  }

  /// The rail has let go of its chunk of this number. True if that frees a slot.
  bool on_released(std::uint64_t number) noexcept {
    if (lent_.empty() || lent_.front().last_chunk != number) return false;
    slots_.give_back(lent_.pop().slot);
    return true;
  }

  /// Gives up what the rail has not had.
  template <class Take>
  void take_unposted(Take take) {
    for (ready_ = 0; !jobs_.empty();) take(jobs_.pop().chunk);
  }

 private:
  struct Job {
    Chunk chunk;
    Slots::Slot slot;
  };

  struct Lent {
    std::uint64_t last_chunk = 0;
    Slots::Slot slot;
  };

  Slots slots_;
  CopyQueue copies_;
  /// Oldest first. The first `ready_` are in their slots.
  Fifo<Job> jobs_;
  std::size_t ready_ = 0;
  Fifo<Lent> lent_;
};

}  // namespace headrace::detail
