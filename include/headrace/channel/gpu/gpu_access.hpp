#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/progress/channel_tasks.hpp"
#include "headrace/memory/segments.hpp"

namespace headrace::detail {

enum class Direction : std::uint8_t { send, receive };

/// Gives the device of the first piece that is on one. There must be such a piece.
inline Device& first_device_of(const Segments& memory) noexcept {
  Device* device = nullptr;
  memory.all_of(0, memory.size(), [&](const Piece& piece) {
    device = piece.device();
    return device == nullptr;
  });
  HEADRACE_ASSERT(device != nullptr, "some of the memory is on a device");
  return *device;
}

/// Makes a channel's calls to the GPU. It keeps the first failure, which ends the channel, and counts the
/// bytes that took each route. The calls that give a `bool` give false once a GPU has failed.
class GpuAccess {
 public:
  explicit GpuAccess(ChannelTasks& tasks) noexcept : tasks_{tasks} {}

  /// Tells whether asynchronous copies have ever been started.
  [[nodiscard]] bool in_use() const noexcept { return in_use_; }
  void mark_in_use() noexcept { in_use_ = true; }
  [[nodiscard]] const Failure& fault() const noexcept { return fault_; }

  /// Runs calls that may throw, unless a GPU has failed already.
  template <class Calls>
  bool guard(Calls calls) {
    try {
      if (!fault_) calls();
    } catch (const Error& error) {
      fail({Errc::gpu_failure, error.what()});
    }
    return !fault_;
  }

  void fail(Failure why) noexcept {
    if (!fault_) fault_ = std::move(why);
    tasks_.request_control("a GPU failed");
  }

  /// Makes what a NIC placed in this memory visible to the GPUs.
  [[gnu::noinline]] bool flush_nic_writes(const Segments& memory, std::uint64_t size) {
    Device* flushed = nullptr;
    return memory.all_of(0, size, [&](const Piece& piece) {
      if (piece.device() == nullptr || piece.device() == flushed) return true;
      flushed = piece.device();
      return guard([&] { flushed->flush_nic_writes(); });
    });
  }

  void count(const DeviceRoute& route, std::uint64_t bytes, Direction direction) {
    auto found = std::find_if(routes_.begin(), routes_.end(), [&](const GpuRouteStats& known) {
      return known.route == route.route && known.reason == route.reason;
    });
    if (found == routes_.end()) found = routes_.insert(found, {route.route, std::string{route.reason}, 0, 0});
    std::uint64_t& counter = direction == Direction::send ? found->bytes_sent : found->bytes_received;
    counter += bytes;
  }

  /// Counts the device memory of a payload that went in a frame.
  void count_framed(const Segments& memory, std::uint64_t size, Direction direction) {
    memory.all_of(0, size, [&](const Piece& piece) {
      if (piece.device() != nullptr)
        count({GpuRoute::staged, "a small message goes in a frame"}, piece.size, direction);
      return true;
    });
  }

  void record_fallback(std::string_view what, std::string_view reason) {
    const auto same = [&](const Fallback& known) { return known.what == what && known.reason == reason; };
    if (fallbacks_.size() < max_fallbacks && std::none_of(fallbacks_.begin(), fallbacks_.end(), same))
      fallbacks_.push_back({std::string{what}, std::string{reason}});
  }

  void add_to(ChannelStats& stats) const {
    stats.gpu_routes = routes_;
    for (const Fallback& fallback : fallbacks_) add_fallback(stats.fallbacks, fallback);
  }

 private:
  /// A peer's reasons may differ without end, so only the first few are kept.
  static constexpr std::size_t max_fallbacks = 16;

  ChannelTasks& tasks_;
  bool in_use_ = false;
  Failure fault_;
  std::vector<GpuRouteStats> routes_;
  std::vector<Fallback> fallbacks_;
};

}  // namespace headrace::detail
