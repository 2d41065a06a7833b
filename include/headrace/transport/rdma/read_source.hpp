#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/send_queue.hpp"
#include "headrace/transport/rdma/staging_buffer.hpp"

namespace headrace::detail::rdma {

inline constexpr std::size_t max_exposed_chunks = 16;

/// Tells the peer where to READ one chunk from.
struct ReadDescriptor {
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
  std::uint32_t length : 31 = 0;
  /// The key is a memory window's, which the reader invalidates when it is done.
  std::uint32_t is_window : 1 = 0;
};

/// Exposes a rail's outgoing chunks to the peer's READs. The peer can read exactly a chunk's bytes, and only
/// until the chunk is released. That is done through a memory window, or else through a registration of just
/// that range in the rail's own protection domain. `device_route` describes the one exception.
class ReadSource {
 public:
  ReadSource(ProtectionDomain& domain, SendQueue& send_queue, bool use_windows)
      : domain_{domain}, send_queue_{send_queue}, staging_{use_windows ? &domain : nullptr} {
    if (!use_windows) return;
    for (Slot& slot : slots_) {
      slot.window.reset(::ibv_alloc_mw(domain.pd(), IBV_MW_TYPE_2));
      if (!slot.window) throw system_failure("cannot allocate a memory window");
      slot.rkey = slot.window->rkey;
    }
  }

  [[nodiscard]] const StagingBuffer& staging() const noexcept { return staging_; }

  /// Device memory that can have no window is exposed whole, until it or the rail goes. Pinning GPU pages for
  /// each chunk would cost more than staging.
  DeviceRoute device_route(Region& region) {
    const DeviceRoute local = domain_.device_route(region);
    if (local.route == GpuRoute::staged || (local.route == GpuRoute::peer_memory && slots_[0].window))
      return local;
    // This is tried only once, since a route's reason must last as long as the region.
    const Registration<Mr>& whole = whole_regions_.obtain(region, [&] {
      auto created = std::make_unique<Registration<Mr>>();
      created->ensure([&] { return domain_.register_device(region, local.route, remote_read); });
      return created;
    });
    return whole.handle ? local : DeviceRoute{GpuRoute::staged, whole.reason};
  }

  /// Exposes a prefix of the source, or returns nothing if that must wait. The send queue must have room for
  /// a bind. It may throw.
  std::optional<ReadDescriptor> expose(const Piece& source) {
    if (exposed_ - released_ == slots_.size()) return std::nullopt;
    Slot& slot = slots_[exposed_ % slots_.size()];
    HEADRACE_ASSERT(!slot.range, "a slot is used again only after its registration has gone");
    Bytes bytes{source.data, std::min(source.size, max_chunk)};
    slot.staged_bytes = 0;
    slot.uses_window = slot.window != nullptr;
    if (const auto* const whole =
            source.device() != nullptr ? whole_regions_.find(*source.region()) : nullptr) {
      slot.uses_window = false;
      return commit(bytes, whole->handle->rkey, false);
    }
    ibv_mr* mr = nullptr;
    if (slot.window || source.region() == nullptr) {
      mr = domain_.find_mr(source, staging_.reason);
    } else if (register_range(slot, bytes)) {
      mr = slot.range.get();
    } else if (exposed_ != released_) {
      // Each chunk that is released frees some of the memlock limit.
      return std::nullopt;
    }
    if (mr == nullptr) {
      bytes = staging_.allocate(bytes.size());
      if (bytes.empty()) return std::nullopt;
      if (!slot.window && !register_staged(slot, bytes)) return std::nullopt;
      slot.staged_bytes = bytes.size();
      copy_bytes(bytes.data(), source.data, bytes.size());
      mr = staging_.mr();
    }
    if (slot.window) bind_window(slot, mr, bytes);
    return commit(bytes, slot.rkey, slot.uses_window);
  }

  /// Releases the oldest chunk. Returns false if there is none, or if the NIC has not invalidated its window.
  bool release(std::optional<std::uint32_t> invalidated_key) noexcept {
    Slot& slot = slots_[released_ % slots_.size()];
    if (released_ == exposed_ || (slot.uses_window && invalidated_key != slot.rkey)) return false;
    slot.range.reset();
    staging_.free_oldest(slot.staged_bytes);
    ++released_;
    return true;
  }

  /// A queue pair cannot be destroyed while windows are bound to it, so this must come first.
  void close() noexcept { slots_.clear(); }

 private:
  static constexpr unsigned remote_read = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;

  /// Holds what one exposed chunk needs.
  struct Slot {
    Mw window;
    Mr range;
    std::uint32_t rkey = 0;
    std::size_t staged_bytes = 0;
    bool uses_window = false;
  };

  ReadDescriptor commit(Bytes bytes, std::uint32_t rkey, bool is_window) noexcept {
    ++exposed_;
    return {reinterpret_cast<std::uintptr_t>(bytes.data()), rkey,
            static_cast<std::uint32_t>(bytes.size()) & 0x7fffffffU, is_window};
  }

  void bind_window(Slot& slot, ibv_mr* mr, Bytes bytes) {
    // A bind names the window by the key that it last had, and verbs leaves it to the caller to keep that.
    slot.window->rkey = slot.rkey;
    slot.rkey = ::ibv_inc_rkey(slot.rkey);
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    ibv_send_wr& request = send_queue_.add(IBV_WR_BIND_MW, {.kind = WorkContext::Kind::bind, .staged = {}});
    request.bind_mw = {slot.window.get(), slot.rkey, {mr, address, bytes.size(), IBV_ACCESS_REMOTE_READ}};
  }

  bool register_range(Slot& slot, Bytes bytes) {
    try {
      slot.range = domain_.register_memory(bytes, remote_read);
      slot.rkey = slot.range->rkey;
    } catch (const Error& error) {
      staging_.reason = error.what();
    }
    return slot.range != nullptr;
  }

  /// Shortens the range until it fits the memlock limit, unless an earlier chunk will soon make room.
  bool register_staged(Slot& slot, Bytes& bytes) {
    while (!register_range(slot, bytes)) {
      if (exposed_ != released_) {
        staging_.free_newest(bytes.size());
        return false;
      }
      if (bytes.size() <= 2 * kib) throw Error{Errc::memlock_limit, staging_.reason};
      staging_.free_newest(bytes.size() - bytes.size() / 2);
      bytes = bytes.first(bytes.size() / 2);
    }
    return true;
  }

  ProtectionDomain& domain_;
  SendQueue& send_queue_;
  StagingBuffer staging_;
  std::vector<Slot> slots_{max_exposed_chunks};
  RegionCache<Registration<Mr>> whole_regions_;
  std::uint64_t exposed_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace headrace::detail::rdma
