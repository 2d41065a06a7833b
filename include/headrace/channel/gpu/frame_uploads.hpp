#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <vector>

#include "headrace/channel/gpu/frame_slots.hpp"
#include "headrace/channel/progress/op.hpp"

namespace headrace::detail {

/// Takes the payload of frames to device memory. Each is copied to a slot at once, since its frame does not
/// last, and those of one round go on in one batch. It allocates nothing until it is first needed.
class FrameUploads {
 public:
  /// `on_placed` gets each op whose payload is on its GPU. `on_failed` gets those that are left when a
  /// channel with a failed GPU ends.
  FrameUploads(ChannelTasks& tasks, GpuAccess& gpu, Callback<Op&> on_placed, Callback<Op&> on_failed) noexcept
      : tasks_{tasks}, gpu_{gpu}, on_placed_{on_placed}, on_failed_{on_failed} {}

  /// Tells whether a payload waits for a slot. Frames must stay on their rails meanwhile.
  [[nodiscard]] bool is_full() const noexcept { return !waiting_.empty(); }

  /// Fills the start of the op's memory. Once the channel has ended nothing polls, and so it blocks.
  void add(Op& op, ConstBytes payload) {
    bool started = false;
    if (waiting_.empty()) gpu_.guard([&] { started = start(op, payload); });
    if (!started) waiting_.push_back({&op, {payload.begin(), payload.end()}});
    if (channel_has_ended_) return finish();
    gpu_.mark_in_use();
    tasks_.request_transmit("a GPU is copying");
  }

  /// Acts on the copies that have ended, and tells whether any is left. It may throw.
  bool progress() {
    while (!running_.empty() && slots_->copies.take()) {
      const Running upload = running_.pop();
      slots_->ring.release(upload.slot);
      on_placed_(*upload.op);
    }
    while (!waiting_.empty() && start(*waiting_.front().op, waiting_.front().payload)) waiting_.pop_front();
    return !running_.empty();
  }

  /// Call this as the channel ends. It blocks until every op has been passed on.
  void finish() {
    channel_has_ended_ = true;
    const bool healthy = gpu_.guard([&] {
      while (progress()) slots_->copies.wait();
    });
    if (healthy) return;
    slots_.reset();
    while (!running_.empty()) on_failed_(*running_.pop().op);
    for (const Waiting& upload : waiting_) on_failed_(*upload.op);
    waiting_.clear();
  }

 private:
  struct Running {
    Op* op = nullptr;
    BounceRing::Slot slot;
  };

  struct Waiting {
    Op* op = nullptr;
    std::vector<std::byte> payload;
  };

  /// It gives false if there is no slot, and may throw.
  bool start(Op& op, ConstBytes payload) {
    if (!slots_) slots_ = std::make_unique<FrameSlots>(first_device_of(op.memory), gpu_);
    const auto slot = slots_->ring.acquire(payload.size());
    if (!slot) return false;
    const Bytes bytes = slots_->ring.bytes_of(*slot, payload.size());
    copy_bytes(bytes.data(), payload.data(), payload.size());
    slots_->copies.scatter(op.memory, 0, bytes);
    running_.push({&op, *slot});
    return true;
  }

  ChannelTasks& tasks_;
  GpuAccess& gpu_;
  Callback<Op&> on_placed_;
  Callback<Op&> on_failed_;
  std::unique_ptr<FrameSlots> slots_;
  Fifo<Running> running_;
  std::list<Waiting> waiting_;
  bool channel_has_ended_ = false;
};

}  // namespace headrace::detail
