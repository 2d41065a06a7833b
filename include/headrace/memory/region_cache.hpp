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

/// This goes up whenever `has_gone` of any cache turns true, so that one look serves for many caches.
inline constinit ReplicatedCounter caches_to_sweep{"caches_to_sweep 1"};

HEADRACE_ON_LOAD void attach_caches_to_sweep() noexcept { caches_to_sweep.attach(); }

/// A transport's registration of each region that it has used. A `T` is destroyed with the cache, or
/// with its region on whichever thread drops that, so pages are never held past their owner. All calls
/// are for the node's thread, and a hit takes no lock.
template <class T>
class RegionCache {
 public:
  RegionCache() = default;
  RegionCache(const RegionCache&) = delete;
  RegionCache& operator=(const RegionCache&) = delete;

  ~RegionCache() {
    // Not left to the last owner of `shared_`, which may be another thread, later.
    const std::lock_guard lock{shared_->mutex};
    for (T* const value : shared_->owned.values()) delete value;
    shared_->owned = {};
  }

  /// Valid while the region lives.
  [[nodiscard]] T* find(const Region& region) const noexcept { return index_.find(region.id()); }

  T& insert(Region& region, std::unique_ptr<T> value) {
    region.watch(shared_);
    index_.insert(region.id(), value.get());
    const std::lock_guard lock{shared_->mutex};
    if (shared_->gone.capacity() < index_.size()) shared_->gone.reserve(2 * index_.size());
    shared_->owned.insert(region.id(), value.get());
    return *value.release();
  }

  /// The region's value, which `make` gives as a `std::unique_ptr` at the first use.
  template <class Make>
  T& obtain(Region& region, Make make) {
    if (T* const known = find(region)) return *known;
    sweep();
    return insert(region, make());
  }

  [[nodiscard]] bool has_gone() const noexcept { return shared_->any_gone.load(std::memory_order_relaxed); }

  /// Offers the id of each region that has gone, until `accept` returns false.
  template <class Accept>
  void sweep(Accept accept) {
    if (!has_gone()) return;
    const std::lock_guard lock{shared_->mutex};
    std::vector<std::uint64_t>& gone = shared_->gone;
    for (; !gone.empty() && accept(gone.back()); gone.pop_back()) index_.erase(gone.back());
    shared_->any_gone.store(!gone.empty(), std::memory_order_relaxed);
  }

  void sweep() {
    sweep([](std::uint64_t /*region*/) { return true; });
  }

 private:
  struct Shared : RegionWatcher {
    Shared() : RegionWatcher{&release} {}

    static void release(RegionWatcher& watcher, std::uint64_t region) noexcept {
      auto& self = static_cast<Shared&>(watcher);
      const std::lock_guard lock{self.mutex};
      delete self.owned.erase(region);
      self.gone.push_back(region);
      const bool had_gone = self.any_gone.exchange(true, std::memory_order_relaxed);
      if (!had_gone) caches_to_sweep.increment();
    }

    std::mutex mutex;
    IdMap<T> owned;
    std::vector<std::uint64_t> gone;
    std::atomic<bool> any_gone{false};
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  IdMap<T> index_;
};

}  // namespace headrace::detail
