#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "headrace/channel/gpu/download_queue.hpp"
#include "headrace/channel/gpu/upload_queue.hpp"
#include "headrace/channel/progress/any_driver.hpp"

namespace headrace::detail {

/// Moves one lane's device memory through host memory, where its rail cannot reach that memory by itself. It
/// belongs to the lane and not to the rail, because uploads outlive a rail that fails. It allocates nothing
/// until it is first needed.
class DeviceStager {
 public:
  /// Says how an incoming chunk gets to its destination. One piece that needs staging has all of it staged.
  struct ReceiveRoute {
    DeviceRoute route;
    /// It is null if the chunk's range lies wholly in host memory.
    Device* device = nullptr;
    std::size_t device_bytes = 0;
    bool staged = false;
  };

  DeviceStager(GpuAccess& gpu, const Capabilities& capabilities) noexcept
      : gpu_{gpu}, capabilities_{capabilities} {}

  /// `route_of` gives the route of one piece.
  template <class RouteOf>
  static ReceiveRoute receive_route(const Chunk& chunk, RouteOf route_of) {
    ReceiveRoute found;
    chunk.op->memory.all_of(chunk.offset, chunk.length, [&](const Piece& piece) {
      if (piece.device() == nullptr) return true;
      found.device = piece.device();
      found.device_bytes += piece.size;
      if (!found.staged) found.route = route_of(piece);
      found.staged = found.route.route == GpuRoute::staged;
      return true;
    });
    return found;
  }

  /// Counts device memory that went by any route, staged or not.
  void count(const DeviceRoute& route, std::size_t bytes, Direction direction) {
    if (bytes == 0) return;
    gpu_.count(route, bytes, direction);
    if (route.route == GpuRoute::staged && capabilities_.offload)
      gpu_.record_fallback("gpu direct", route.reason);
  }

  /// Starts to copy a prefix of the range to host memory, and gives its length. Zero is back-pressure. The
  /// range starts with device memory that takes the staged `route`, and the prefix has all the pieces that go
  /// on to take it, so that they share one chunk.
  template <class RouteOf>
  std::size_t start_download(const Chunk& range, const DeviceRoute& route, RouteOf route_of) {
    const Segments& memory = range.op->memory;
    Chunk chunk{range.op, range.offset, 0};
    memory.all_of(range.offset, std::min(range.length, max_chunk), [&](const Piece& piece) {
      if (piece.device() == nullptr) return false;
      const DeviceRoute own = chunk.length == 0 ? route : route_of(piece);
      if (own.route != route.route || own.reason != route.reason) return false;
      chunk.length += piece.size;
      return true;
    });
    bool started = false;
    gpu_.mark_in_use();
    gpu_.guard([&] {
      Device& device = *memory.at(range.offset, 1).device();
      if (!downloads_) downloads_ = std::make_unique<DownloadQueue>(device, capabilities_.maps_buffers, gpu_);
      started = downloads_->start(chunk);
    });
    return started ? chunk.length : 0;
  }

  /// Does as `DownloadQueue::post_ready`, and tells whether any copy is still running. It may throw.
  template <class Post>
  bool progress_downloads(std::uint64_t chunks_posted, Post post) {
    if (!downloads_) return false;
    downloads_->post_ready(chunks_posted, post);
    return downloads_->copying();
  }

  /// Records that the rail has released its chunk of this number. It tells whether that frees a slot.
  bool on_released(std::uint64_t number) noexcept { return downloads_ && downloads_->on_released(number); }

  /// Passes to `take` each chunk that the closed rail never had, and frees the slots.
  template <class Take>
  void cancel_downloads(Take take) {
    if (downloads_) downloads_->take_unposted(take);
    downloads_.reset();
  }

  /// Gives host memory for the rail to fill. The target is empty while there is no room.
  ChunkTarget claim_slot(Device& device, std::size_t length) {
    ChunkTarget target;
    gpu_.mark_in_use();
    gpu_.guard([&] {
      if (!uploads_) uploads_ = std::make_unique<UploadQueue>(device, gpu_);
      target = uploads_->claim(length);
    });
    return target;
  }

  /// Starts to upload a chunk that the rail has placed in the oldest claimed slot.
  void start_upload(const Chunk& chunk) {
    gpu_.guard([&] { uploads_->upload(chunk); });
  }

  /// Passes each chunk that has reached its GPU to `placed`, and tells whether any is left. It may throw.
  template <class Placed>
  bool progress_uploads(Placed placed) {
    if (!uploads_) return false;
    uploads_->collect(placed);
    return uploads_->copying();
  }

  /// Blocks until the uploads have ended. It may throw.
  void wait_for_uploads() {
    if (uploads_) uploads_->wait();
  }

  void on_rail_closed() noexcept {
    if (uploads_) uploads_->drop_unfilled();
  }

  /// Waits for all copies, and frees the slots. The rail must be closed, since it may point into them.
  void close() noexcept {
    downloads_.reset();
    uploads_.reset();
  }

 private:
  GpuAccess& gpu_;
  const Capabilities& capabilities_;
  std::unique_ptr<DownloadQueue> downloads_;
  std::unique_ptr<UploadQueue> uploads_;
};

}  // namespace headrace::detail
