#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "headrace/channel/gpu/frame_slots.hpp"
#include "headrace/channel/progress/op.hpp"

namespace headrace::detail {

/// Brings the device memory of small sends and writes to the host, for their frames. The op at the front of
/// the backlog waits for its copy, and those behind it are copied in the same batch. It allocates nothing
/// until it is first needed.
class FrameDownloads {
 public:
  FrameDownloads(ChannelTasks& tasks, GpuAccess& gpu) noexcept : tasks_{tasks}, gpu_{gpu} {}

  /// Tells whether the op's payload would go in a frame of this limit, and has device memory.
  static bool is_needed(const Op& op, std::size_t limit) noexcept {
    if (!op.memory.on_device() || op.size == 0 || op.size > limit) return false;
    return op.kind == Op::Kind::send || (op.kind == Op::Kind::write && !op.is_scattered());
  }

  /// Tells whether the payload of the backlog's first op is on the host. If not, the transmit pass will run
  /// again. It reads no source from `end` on, which may be null.
  bool fetch(const List<Op, Queued>& backlog, const Op* end, std::size_t limit) {
    const Op& first = *backlog.front();
    const bool healthy = gpu_.guard([&] {
      if (!slots_) slots_ = std::make_unique<FrameSlots>(first_device_of(first.memory), gpu_);
      collect(first);
      if (downloads_.empty()) start(backlog, end, limit);
      collect(first);
    });
    if (!healthy) return false;
    if (ended_ != 0 && downloads_.front().sequence == first.sequence) return true;
    tasks_.request_transmit("a GPU is copying");
    return false;
  }

  /// Gives what `fetch` has just found.
  [[nodiscard]] ConstBytes payload_of(const Op& op) noexcept {
    HEADRACE_ASSERT(ended_ != 0 && downloads_.front().sequence == op.sequence, "a payload is fetched first");
    return slots_->ring.bytes_of(downloads_.front().slot, op.size);
  }

  /// Call this when an op leaves the backlog without its payload. It blocks while a GPU may still read the
  /// op's source.
  void release(const Op& op) {
    for (std::size_t index = ended_; index < downloads_.size(); ++index) {
      if (downloads_[index].sequence != op.sequence) continue;
      if (!gpu_.guard([&] { slots_->copies.wait(); })) close();
      return;
    }
  }

  /// Waits for the copies, and frees the slots.
  void close() noexcept {
    slots_.reset();
    downloads_.clear();
    ended_ = 0;
  }

 private:
  /// A batch looks at no more ops than this, which bounds its time.
  static constexpr std::size_t max_lookahead = 512;

  /// An op is named by its sequence number, since it may end and be reused before its slot is freed.
  struct Download {
    std::uint64_t sequence = 0;
    BounceRing::Slot slot;
  };

  /// Downloads are in the backlog's order, so those ahead of its first op's are of no more use.
  void collect(const Op& first) {
    while (ended_ < downloads_.size() && slots_->copies.take()) ++ended_;
    for (; ended_ != 0 && downloads_.front().sequence != first.sequence; --ended_)
      slots_->ring.release(downloads_.pop().slot);
  }

  void start(const List<Op, Queued>& backlog, const Op* end, std::size_t limit) {
    const Op* op = backlog.front();
    for (std::size_t count = 0; op != end && count < max_lookahead; ++count, op = backlog.next(*op)) {
      if (!is_needed(*op, limit)) continue;
      const auto slot = slots_->ring.acquire(op->size);
      if (!slot) return;
      downloads_.push({op->sequence, *slot});
      slots_->copies.gather(op->memory, 0, slots_->ring.bytes_of(*slot, op->size));
    }
  }

  ChannelTasks& tasks_;
  GpuAccess& gpu_;
  std::unique_ptr<FrameSlots> slots_;
  /// The oldest comes first. The first `ended_` are in their slots.
  Fifo<Download> downloads_;
  std::size_t ended_ = 0;
};

}  // namespace headrace::detail
