#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "headrace/transport/rdma/protection_domain.hpp"

namespace headrace::detail::rdma {

/// Owns a rail's type-2 memory windows. It has as many as were ever in use at once.
class WindowPool {
 public:
  /// Throws unless it can have `count` windows to begin with.
  WindowPool(const ProtectionDomain& domain, std::size_t count) : domain_{domain} {
    while (all_.size() < count) {
      if (!grow()) throw system_failure("cannot allocate a memory window");
    }
  }

  /// Returns null if none is free, and the device gives no more.
  ibv_mw* take() {
    if (free_.empty() && !grow()) return nullptr;
    ibv_mw* const window = free_.back();
    free_.pop_back();
    return window;
  }

  /// Takes back a window that was bound with `key`, and has been invalidated.
  void give_back(ibv_mw* window, std::uint32_t key) {
    // A bind names the window by the key that it last had, and verbs leaves it to the caller to keep that.
    window->rkey = key;
    free_.push_back(window);
  }

  /// Frees every window, bound or not.
  void clear() noexcept {
    free_.clear();
    all_.clear();
  }

 private:
  bool grow() {
    Mw window{::ibv_alloc_mw(domain_.pd(), IBV_MW_TYPE_2)};
    if (!window) return false;
    all_.push_back(std::move(window));
    free_.reserve(all_.capacity());
    free_.push_back(all_.back().get());
    return true;
  }

  const ProtectionDomain& domain_;
  std::vector<Mw> all_;
  std::vector<ibv_mw*> free_;
};

}  // namespace headrace::detail::rdma
