#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <string>

#include "headrace/core/text.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/mapping.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/memory/registration.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/seam/staging_ring.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

/// A device that lacks relaxed ordering ignores that flag.
inline constexpr unsigned remote_read = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;

/// Owns a protection domain and the regions registered in it. Each region is registered once, at its first
/// use.
class ProtectionDomain {
 public:
  /// `access` is what those registrations need besides local writes. `wipe_on_fork` is the option.
  ProtectionDomain(ibv_context* context, unsigned access, bool wipe_on_fork = false)
      : pd_{::ibv_alloc_pd(context)},
        access_{access | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING},
        wipe_on_fork_{wipe_on_fork} {
    if (!pd_) throw system_failure("cannot allocate a protection domain");
  }

  [[nodiscard]] ibv_pd* pd() const noexcept { return pd_.get(); }

  /// Throws on failure.
  [[nodiscard]] Mr register_memory(Bytes bytes, unsigned access) const {
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    Mr mr{::ibv_reg_mr_iova2(pd(), bytes.data(), bytes.size(), address, access)};
    if (!mr) throw pinning_failure("cannot register for RDMA", pages_of(bytes).size());
    return mr;
  }

  [[nodiscard]] Mr register_memory(Bytes bytes) const { return register_memory(bytes, access_); }

  /// Makes a staging ring that is registered here. It may throw.
  [[nodiscard]] StagingRing<Mr> create_staging() const {
    return StagingRing<Mr>{[this](Bytes bytes) { return register_memory(bytes); }};
  }

  /// Returns the registration that covers the piece. If there is none, it sets `why_not` and returns null.
  ibv_mr* find_mr(const Piece& piece, std::string& why_not) {
    Region* const region = piece.region();
    if (region == nullptr) {
      why_not = raw_span_reason;
      return nullptr;
    }
    Entry& entry = obtain(*region);
    if (entry.handle) return entry.handle.get();
    if (region->device() == nullptr && !entry.read_only)
      entry.ensure([&] { return register_host(region->bytes(), entry); });
    if (!entry.handle) why_not = entry.reason;
    return entry.handle.get();
  }

  /// Tells whether `find_mr` has found that the region cannot be written.
  [[nodiscard]] bool is_read_only(const Region& region) const noexcept {
    const Entry* const entry = registrations_.find(region);
    return entry != nullptr && entry->read_only;
  }

  /// Registers device memory by the best route that works.
  DeviceRoute device_route(Region& region) {
    const Entry& entry = obtain(region);
    return {entry.route, entry.reason};
  }

  /// Does as `device_route`, and makes sure that peers can read the memory. Unless it can have windows, it is
  /// opened whole until it or the domain goes. Pinning GPU pages for each chunk would cost more than staging.
  DeviceRoute source_route(Region& region) {
    Entry& entry = obtain(region);
    const bool by_windows = entry.route == GpuRoute::peer_memory && (access_ & IBV_ACCESS_MW_BIND) != 0;
    if (entry.route == GpuRoute::staged || by_windows || opens_regions()) return {entry.route, entry.reason};
    // This is tried only once, since a route's reason must last as long as the region.
    if (entry.opened.reason.empty())
      entry.opened.ensure([&] { return register_device(region, region.bytes(), entry.route, remote_read); });
    return entry.opened.handle ? DeviceRoute{entry.route, entry.reason}
                               : DeviceRoute{GpuRoute::staged, entry.opened.reason};
  }

  /// Returns the registration by which `source_route` has opened the region whole, or null.
  [[nodiscard]] ibv_mr* find_opened(const Region& region) const noexcept {
    const Entry* const entry = registrations_.find(region);
    return entry != nullptr ? entry->opened.handle.get() : nullptr;
  }

  /// Registers `bytes`, which lie in the region. Throws on failure.
  [[nodiscard]] Mr register_device(const Region& region, Bytes bytes, GpuRoute route, unsigned access) const {
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    if (route == GpuRoute::peer_memory) {
      if (Mr mr{::ibv_reg_mr_iova2(pd(), bytes.data(), bytes.size(), address, access)}) return mr;
      throw system_failure("the NIC refused peer memory, which needs the nvidia-peermem module");
    }
    // The registration keeps the buffer, so its descriptor can go.
    const DmaBuf exported = region.device()->export_dma_buf(bytes);
    const auto allowed = static_cast<int>(access & ~unsigned{IBV_ACCESS_MW_BIND});
    if (Mr mr{
            ::ibv_reg_dmabuf_mr(pd(), exported.offset, bytes.size(), address, exported.file.get(), allowed)})
      return mr;
    throw system_failure("the NIC refused a dma-buf");
  }

 private:
  /// For device memory, `reason` says why it takes this route.
  struct Entry : Registration<Mr> {
    Entry() = default;
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    /// Adopted memory goes back to its owner as it came.
    ~Entry() {
      if (!wiped_on_fork.empty()) ::madvise(wiped_on_fork.data(), wiped_on_fork.size(), MADV_KEEPONFORK);
    }

    GpuRoute route = GpuRoute::staged;
    bool read_only = false;
    Registration<Mr> opened;
    Bytes wiped_on_fork;
  };

  [[nodiscard]] bool opens_regions() const noexcept { return (access_ & IBV_ACCESS_REMOTE_READ) != 0; }

  Entry& obtain(Region& region) {
    return registrations_.obtain(region, [&] {
      auto created = std::make_unique<Entry>();
      if (region.device() != nullptr) try_device_routes(region, *created);
      return created;
    });
  }

  Mr register_host(Bytes bytes, Entry& entry) const {
    try {
      Mr mr = register_memory(bytes);
      const Bytes pages = pages_within(bytes);
      // Shared memory, which a fork does not copy, refuses this.
      if (wipe_on_fork_ && ::madvise(pages.data(), pages.size(), MADV_WIPEONFORK) == 0)
        entry.wiped_on_fork = pages;
      return mr;
    } catch (const Error& error) {
      // Linux pins pages for writing if the NIC may write to them, or may bind windows to them.
      if (error.code() != system_code(EFAULT)) throw;
      if (opens_regions()) return register_memory(bytes, remote_read);
      entry.read_only = true;
      throw;
    }
  }

  void try_device_routes(const Region& region, Entry& created) const {
    region.device()->enable_nic_access(region.bytes());
    for (const GpuRoute route : {GpuRoute::dma_buf, GpuRoute::peer_memory}) {
      try {
        created.handle = register_device(region, region.bytes(), route, access_);
        created.route = route;
        if (created.reason.empty()) created.reason = "the NIC reaches the GPU's memory through a dma-buf";
        return;
      } catch (const Error& error) {
        append_item(created.reason, error.what(), "; ");
      }
    }
  }

  Pd pd_;
  unsigned access_;
  bool wipe_on_fork_;
  RegionCache<Entry> registrations_;
};

}  // namespace headrace::detail::rdma
