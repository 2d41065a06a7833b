#pragma once

#include "headrace/channel/gpu/bounce_ring.hpp"
#include "headrace/channel/gpu/copy_queue.hpp"

namespace headrace::detail {

/// Holds the host memory through which a channel's frames reach a GPU, or leave it, and the copies that use
/// it.
struct FrameSlots {
  FrameSlots(Device& device, GpuAccess& gpu)
      : ring{device, BounceRing::capacity_for_frames, false, gpu}, copies{gpu, BounceRing::batch_bytes} {}

  BounceRing ring;
  /// It comes last and so is destroyed first, which waits for the copies.
  CopyQueue copies;
};

}  // namespace headrace::detail
