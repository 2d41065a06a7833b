#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/send_queue.hpp"
#include "headrace/transport/rdma/staging.hpp"

namespace headrace::detail::rdma {

inline constexpr std::size_t max_loans = 16;

/// Lets the peer read one chunk.
struct Loan {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  std::uint32_t length : 31 = 0;
  /// The key is a memory window's, which the reader invalidates when it is done.
  std::uint32_t window : 1 = 0;
};

/// The sending half of a rail's chunks. The peer gets to read exactly a chunk's bytes, and only until the
/// chunk is released: through a memory window, or else through a registration of just that range in the
/// rail's own domain. Device memory that can have no window is the exception: see `reach`.
class Lender {
 public:
  Lender(Domain& domain, SendQueue& queue, bool use_windows)
      : domain_{domain}, queue_{queue}, staging_{use_windows ? &domain : nullptr} {
    for (Slot& slot : slots_) {
      if (!use_windows) break;
      slot.window.reset(::ibv_alloc_mw(domain.pd(), IBV_MW_TYPE_2));
      if (!slot.window) throw system_failure("cannot allocate a memory window");
      slot.key = slot.window->rkey;
    }
  }

  [[nodiscard]] const Staging& staging() const noexcept { return staging_; }

  /// A source that can have no window is opened whole, until it or the rail goes: pinning GPU pages for each
  /// chunk would cost more than staging.
  DeviceRoute reach(Region& region) {
    const DeviceRoute reach = domain_.reach(region);
    if (reach.route == GpuRoute::staged || (reach.route == GpuRoute::peer_memory && slots_[0].window))
      return reach;
    // Tried only once, since a route's reason must last as long as the region.
    const Opened& known = opened_.obtain(region, [&] {
      auto made = std::make_unique<Opened>();
      made->ensure([&] { return domain_.register_device(region, reach.route, readable); });
      return made;
    });
    return known.handle ? reach : DeviceRoute{GpuRoute::staged, known.reason};
  }

  /// Lends a prefix of the source, or nothing for now. The queue has room for a request. May throw.
  std::optional<Loan> lend(const Piece& source) {
    if (lent_ - released_ == slots_.size()) return std::nullopt;
    Slot& slot = slots_[lent_ % slots_.size()];
    Bytes bytes{source.data, std::min(source.size, max_chunk)};
    slot.staged = 0;
    slot.bound = slot.window != nullptr;
    if (const Opened* const open = source.device() != nullptr ? opened_.find(*source.region()) : nullptr) {
      slot.bound = false;
      return lend(bytes, open->handle->rkey, false);
    }
    ibv_mr* mr = nullptr;
    if (slot.window || source.region() == nullptr) {
      mr = domain_.find(source, staging_.reason);
    } else if (register_range(slot, bytes)) {
      mr = slot.range.get();
    } else if (lent_ != released_) {
      return std::nullopt;  // each loan that ends frees some of the memlock limit
    }
    if (mr == nullptr) {
      bytes = staging_.take(bytes.size());
      if (bytes.empty()) return std::nullopt;
      if (!slot.window && !register_staged(slot, bytes)) return std::nullopt;
      copy_bytes(bytes.data(), source.data, slot.staged = bytes.size());
      mr = staging_.mr();
    }
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    if (slot.window) {
      // A bind names the window by the key that it last had, and keeping that is left to the caller.
      slot.window->rkey = slot.key;
      slot.key = ::ibv_inc_rkey(slot.key);
      queue_.add(IBV_WR_BIND_MW, {.kind = Work::Kind::bind, .staged = {}}).bind_mw = {
          slot.window.get(), slot.key, {mr, address, bytes.size(), IBV_ACCESS_REMOTE_READ}};
    }
    return lend(bytes, slot.key, slot.bound);
  }

  /// Ends the oldest loan. False unless there is one, and the NIC has closed its window if it had one.
  bool release(std::optional<std::uint32_t> invalidated) noexcept {
    Slot& slot = slots_[released_ % slots_.size()];
    if (released_ == lent_ || (slot.bound && invalidated != slot.key)) return false;
    slot.range.reset();
    staging_.give_back(slot.staged);
    ++released_;
    return true;
  }

  /// A queue pair cannot be destroyed while windows are bound to it.
  void close() noexcept { slots_.clear(); }

 private:
  static constexpr unsigned readable = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;

  using Opened = Registration<Mr>;

  struct Slot {
    Mw window;
    Mr range;
    std::uint32_t key = 0;
    std::size_t staged = 0;
    /// The present loan is through the window.
    bool bound = false;
  };

  Loan lend(Bytes bytes, std::uint32_t key, bool window) noexcept {
    ++lent_;
    return {reinterpret_cast<std::uintptr_t>(bytes.data()), key,
            static_cast<std::uint32_t>(bytes.size()) & 0x7fffffffU, window};
  }

  bool register_range(Slot& slot, Bytes bytes) {
    try {
      slot.range = domain_.register_memory(bytes, readable);
      slot.key = slot.range->rkey;
    } catch (const Error& error) {
      staging_.reason = error.what();
    }
    return slot.range != nullptr;
  }

  /// Shortens the range until it fits the memlock limit, unless an earlier loan will soon make room.
  bool register_staged(Slot& slot, Bytes& bytes) {
    while (!register_range(slot, bytes)) {
      if (lent_ != released_) {
        staging_.undo(bytes.size());
        return false;
      }
      if (bytes.size() <= 2 * kib) throw Error{Errc::memlock_limit, staging_.reason};
      staging_.undo(bytes.size() - bytes.size() / 2);
      bytes = bytes.first(bytes.size() / 2);
    }
    return true;
  }

  Domain& domain_;
  SendQueue& queue_;
  Staging staging_;
  std::vector<Slot> slots_{max_loans};
  RegionCache<Opened> opened_;
  std::uint64_t lent_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace headrace::detail::rdma
