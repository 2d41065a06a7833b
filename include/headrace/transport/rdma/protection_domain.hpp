#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "headrace/core/text.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/mapping.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/memory/registration.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

/// Owns a protection domain and the regions registered in it. Each region is registered once, at its first
/// use. These registrations give a peer nothing to read.
class ProtectionDomain {
 public:
  /// `access` is what its registrations need besides local writes.
  ProtectionDomain(ibv_context* context, unsigned access)
      : pd_{::ibv_alloc_pd(context)}, access_{access | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING} {
    if (!pd_) throw system_failure("cannot allocate a protection domain");
  }

  [[nodiscard]] ibv_pd* pd() const noexcept { return pd_.get(); }

  /// Throws on failure. A device that lacks relaxed ordering ignores that flag.
  [[nodiscard]] Mr register_memory(Bytes bytes, unsigned access) const {
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    Mr mr{::ibv_reg_mr_iova2(pd(), bytes.data(), bytes.size(), address, access)};
    if (!mr) throw pinning_failure("cannot register for RDMA", pages_of(bytes).size());
    return mr;
  }

  [[nodiscard]] Mr register_memory(Bytes bytes) const { return register_memory(bytes, access_); }

  /// Returns the registration that covers the piece. If there is none, it sets `why_not` and returns null.
  ibv_mr* find_mr(const Piece& piece, std::string& why_not) {
    Region* const region = piece.region();
    if (region == nullptr) {
      why_not = raw_span_reason;
      return nullptr;
    }
    Entry& entry = obtain(*region);
    if (region->device() == nullptr) entry.ensure([&] { return register_memory(region->bytes()); });
    if (!entry.handle) why_not = entry.reason;
    return entry.handle.get();
  }

  /// Registers device memory by the best route that works.
  DeviceRoute device_route(Region& region) {
    const Entry& entry = obtain(region);
    return {entry.route, entry.reason};
  }

  /// Throws on failure.
  [[nodiscard]] Mr register_device(const Region& region, GpuRoute route, unsigned access) const {
    const Bytes bytes = region.bytes();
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
    GpuRoute route = GpuRoute::staged;
  };

  Entry& obtain(Region& region) {
    return registrations_.obtain(region, [&] {
      auto created = std::make_unique<Entry>();
      if (region.device() != nullptr) try_device_routes(region, *created);
      return created;
    });
  }

  void try_device_routes(const Region& region, Entry& created) const {
    region.device()->enable_nic_access(region.bytes());
    for (const GpuRoute route : {GpuRoute::dma_buf, GpuRoute::peer_memory}) {
      try {
        created.handle = register_device(region, route, access_);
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
  RegionCache<Entry> registrations_;
};

}  // namespace headrace::detail::rdma
