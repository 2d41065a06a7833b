#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "headrace/core/id_map.hpp"
#include "headrace/core/process.hpp"
#include "headrace/memory/region.hpp"

namespace headrace::detail {

/// This goes up whenever `has_released` of any cache turns true, so that one look serves for many caches.
inline constinit ReplicatedCounter caches_to_sweep{"caches_to_sweep 1"};

HEADRACE_ON_LOAD void attach_caches_to_sweep() noexcept { caches_to_sweep.attach(); }

/// Holds a transport's registration of each region that it has used. A `T` is destroyed with the cache, or
/// with its region on whichever thread drops that, so pages are never held past their owner. All calls
/// are for the node's thread, and a hit takes no lock.
template <class T>
class RegionCache {
 public:
  RegionCache() = default;
  RegionCache(const RegionCache&) = delete;
  RegionCache& operator=(const RegionCache&) = delete;

  ~RegionCache() {
    // This is not left to the last owner of `shared_`, which may be another thread at a later time.
    const std::lock_guard lock{shared_->mutex};
    for (T* const value : shared_->owned.values()) delete value;
    shared_->owned = {};
  }

  /// The result is valid while the region lives.
  [[nodiscard]] T* find(const Region& region) const noexcept { return index_.find(region.id()); }

  T& insert(Region& region, std::unique_ptr<T> value) {
    region.watch(shared_);
    index_.insert(region.id(), value.get());
    const std::lock_guard lock{shared_->mutex};
    if (shared_->released.capacity() < index_.size()) shared_->released.reserve(2 * index_.size());
    shared_->owned.insert(region.id(), value.get());
    return *value.release();
  }

  /// Returns the region's value, which `make` gives as a `std::unique_ptr` at the first use.
  template <class Make>
  T& obtain(Region& region, Make make) {
    if (T* const known = find(region)) return *known;
    sweep();
    return insert(region, make());
  }

  [[nodiscard]] bool has_released() const noexcept {
    return shared_->any_released.load(std::memory_order_relaxed);
  }

  /// Offers the id of each region that has been released, until `accept` returns false.
  template <class Accept>
  void sweep(Accept accept) {
    if (!has_released()) return;
    const std::lock_guard lock{shared_->mutex};
    std::vector<std::uint64_t>& released = shared_->released;
    while (!released.empty() && accept(released.back())) {
      index_.erase(released.back());
      released.pop_back();
    }
    shared_->any_released.store(!released.empty(), std::memory_order_relaxed);
  }

  void sweep() {
    sweep([](std::uint64_t /*region*/) { return true; });
  }

 private:
  /// Threads that release regions reach this part, under its mutex.
  struct SharedState : RegionWatcher {
    SharedState() : RegionWatcher{&release} {}

    static void release(RegionWatcher& watcher, std::uint64_t region) noexcept {
      auto& self = static_cast<SharedState&>(watcher);
      const std::lock_guard lock{self.mutex};
      delete self.owned.erase(region);
      self.released.push_back(region);
      const bool was_flagged = self.any_released.exchange(true, std::memory_order_relaxed);
      if (!was_flagged) caches_to_sweep.increment();
    }

    std::mutex mutex;
    IdMap<T> owned;
    std::vector<std::uint64_t> released;
    std::atomic<bool> any_released{false};
  };

  std::shared_ptr<SharedState> shared_ = std::make_shared<SharedState>();
  IdMap<T> index_;
};

}  // namespace headrace::detail
