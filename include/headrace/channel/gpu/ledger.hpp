#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/engine/engine.hpp"
#include "headrace/memory/copy_queue.hpp"

namespace headrace::detail {

/// A channel's account of device memory: the routes that it took, and the GPU failure that ends it.
class GpuLedger {
 public:
  /// `setup` is scheduled when a GPU fails.
  GpuLedger(Engine& engine, Task& setup) noexcept : engine_{engine}, setup_{setup} {}

  /// Whether copies may be running.
  [[nodiscard]] bool in_use() const noexcept { return in_use_; }
  void note_use() noexcept { in_use_ = true; }
  [[nodiscard]] const Failure& fault() const noexcept { return fault_; }

  /// Runs calls that may throw. False if they did, or if any did before.
  template <class Calls>
  bool guard(Calls calls) {
    try {
      if (!fault_) calls();
    } catch (const Error& error) {
      fault_ = {Errc::gpu_failure, error.what()};
      engine_.schedule(setup_);
    }
    return !fault_;
  }

  void count(const DeviceRoute& reach, std::uint64_t bytes, bool sent) {
    auto found = std::find_if(routes_.begin(), routes_.end(), [&](const GpuRouteStats& known) {
      return known.route == reach.route && known.reason == reach.reason;
    });
    if (found == routes_.end()) found = routes_.insert(found, {reach.route, std::string{reach.reason}, 0, 0});
    (sent ? found->bytes_sent : found->bytes_received) += bytes;
  }

  /// A peer's reasons may differ without end, so only the first few are kept.
  void note_fallback(std::string_view what, std::string_view reason) {
    const auto same = [&](const Fallback& known) { return known.what == what && known.reason == reason; };
    if (fallbacks_.size() < 16 && std::none_of(fallbacks_.begin(), fallbacks_.end(), same))
      fallbacks_.push_back({std::string{what}, std::string{reason}});
  }

  [[gnu::noinline]] bool scatter(const Segments& to, ConstBytes from) {
    count_short(to, from.size(), false);
    return guard([&] { scatter_now(to, from); });
  }

  bool gather(const Segments& from, std::byte* to) {
    return guard([&] { gather_now(from, to); });
  }

  void count_short(const Segments& memory, std::uint64_t size, bool sent) {
    memory.all_of(0, size, [&](const Piece& piece) {
      if (piece.device() != nullptr)
        count({GpuRoute::staged, "a small message goes in a frame"}, piece.size, sent);
      return true;
    });
  }

  /// Makes what a NIC placed in this memory visible to the GPUs.
  [[gnu::noinline]] bool flush(const Segments& memory, std::uint64_t size) {
    Device* last = nullptr;
    return memory.all_of(0, size, [&](const Piece& piece) {
      if (piece.device() == nullptr || std::exchange(last, piece.device()) == piece.device()) return true;
      return guard([&] { last->flush_nic_writes(); });
    });
  }

  void add_to(ChannelStats& stats) const {
    stats.gpu_routes = routes_;
    for (const Fallback& fallback : fallbacks_) add_fallback(stats.fallbacks, fallback);
  }

 private:
  Engine& engine_;
  Task& setup_;
  bool in_use_ = false;
  Failure fault_;
  std::vector<GpuRouteStats> routes_;
  std::vector<Fallback> fallbacks_;
};

}  // namespace headrace::detail
