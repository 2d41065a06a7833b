#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "headrace/channel/link.hpp"

// The one place that chooses a chunk's route to or from device memory, for every transport: straight through
// a rail that reaches it, or else through the lane's slots.
namespace headrace::detail {

inline void count_route(GpuLedger& ledger, const Lane& lane, const DeviceRoute& reach, std::size_t bytes,
                        bool sent) {
  if (bytes == 0) return;
  ledger.count(reach, bytes, sent);
  if (reach.route == GpuRoute::staged && lane.capabilities.offload)
    ledger.note_fallback("gpu direct", reach.reason);
}

[[gnu::noinline]] inline std::size_t Lane::post_from_device(const Chunk& chunk, const Piece& source) {
  const DeviceRoute reach = rail->device_route(source, true);
  std::size_t length = 0;
  if (reach.route != GpuRoute::staged) {
    length = hand_over(*chunk.op, chunk.offset, source);
  } else {
    link.gpu_.note_use();
    link.gpu_.guard([&] {
      if (!outflow)
        outflow = std::make_unique<Outflow>(*source.device(), capabilities.maps_buffers, link.gpu_);
      length = outflow->start(chunk, source);
    });
    if (length != 0) on_writable();
  }
  count_route(link.gpu_, *this, reach, length, true);
  return length;
}

/// The chunk's range has been claimed in its transfer.
[[gnu::noinline]] inline ChunkTarget Lane::claim_on_device(Chunk chunk) {
  Op& op = *chunk.op;
  Device* device = nullptr;
  DeviceRoute reach;
  std::size_t on_device = 0;
  op.memory.all_of(chunk.offset, chunk.length, [&](const Piece& piece) {
    if (piece.device() == nullptr) return true;
    device = piece.device();
    on_device += piece.size;
    if (!chunk.staged) reach = rail->device_route(piece, false);
    chunk.staged = reach.route == GpuRoute::staged;
    return true;
  });

  ChunkTarget landing;
  if (!chunk.staged) {
    landing = {op.memory, chunk.offset};
    op.needs_flush |= device != nullptr;
  } else if (chunk.length > max_chunk) {
    link.violate("a chunk that is too long");
  } else {
    link.gpu_.note_use();
    link.gpu_.guard([&] {
      if (!inflow) inflow = std::make_unique<Inflow>(*device, link.gpu_);
      landing = inflow->claim(chunk.length);
    });
  }

  if (landing) {
    claimed.push(chunk);
    count_route(link.gpu_, *this, reach, on_device, false);
  } else {
    op.unclaim(chunk.offset, chunk.length);
    run.silence.excuse();
  }
  return landing;
}

/// Acts on the copies that have ended. A GPU wakes nobody, so it keeps the node turning while any run.
inline void ChannelImpl::tend_gpu() {
  bool copying = false;
  gpu_.guard([&] {
    for (const auto& lane : bundle_.lanes()) {
      if (lane->inflow) {
        lane->inflow->collect([&](const Chunk& chunk) { transfers_.placed(*chunk.op, chunk.length); });
        copying |= lane->inflow->copying();
      }
      if (!lane->outflow || !lane->healthy()) continue;
      lane->outflow->pass_on(lane->run.settled + lane->posted.size(),
                             [&](const Chunk& chunk, const Piece& slot) {
                               engine_.note_posted();
                               return lane->hand_over(*chunk.op, chunk.offset, slot);
                             });
      copying |= lane->outflow->copying();
    }
    if (ipc_) copying |= ipc_->tend();
  });
  if (copying) engine_.schedule(service_);
}

inline void ChannelImpl::land_uploads() {
  gpu_.guard([&] {
    for (const auto& lane : bundle_.lanes()) {
      if (!lane->inflow) continue;
      lane->inflow->wait();
      lane->inflow->collect([&](const Chunk& chunk) { transfers_.placed(*chunk.op, chunk.length); });
    }
  });
}

inline Ipc& ChannelImpl::ipc() {
  if (!ipc_) ipc_ = std::make_unique<Ipc>(engine_, bundle_, transfers_, gpu_, service_);
  if (state_ == ChannelState::closing) ipc_->stop_caching();
  return *ipc_;
}

/// The peer has asked for this transfer's payload, and wants it in device memory.
inline void ChannelImpl::offer_ipc(FrameHeader head) {
  Op* const op = transfers_.find(head.word);
  const bool asked = type_of(head) == FrameType::grant || type_of(head) == FrameType::read;
  // It is in line for its first chunk.
  if (asked && op != nullptr && op->memory.on_device() && op->Hook<Queued>::linked() && shares_memory()) {
    ipc().offer(*op);
  }
}

}  // namespace headrace::detail
