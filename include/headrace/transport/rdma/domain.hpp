#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "headrace/core/text.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/mapping.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/transport/rdma/handles.hpp"
#include "headrace/transport/seam.hpp"

namespace headrace::detail::rdma {

/// A protection domain, and the regions registered in it: each once, at its first use. These
/// registrations give a peer nothing to read.
class Domain {
 public:
  /// `access` is what its registrations need besides local writes.
  Domain(ibv_context* context, unsigned access)
      : pd_{::ibv_alloc_pd(context)}, access_{access | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING} {
    if (!pd_) throw system_failure("cannot allocate a protection domain");
  }

  [[nodiscard]] ibv_pd* pd() const noexcept { return pd_.get(); }

  /// Throws. A device that lacks relaxed ordering ignores the flag.
  [[nodiscard]] Mr register_memory(Bytes bytes, unsigned access) const {
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    Mr mr{::ibv_reg_mr_iova2(pd(), bytes.data(), bytes.size(), address, access)};
    if (!mr) throw pinning_failure("cannot register for RDMA", pages_of(bytes).size());
    return mr;
  }

  [[nodiscard]] Mr register_memory(Bytes bytes) const { return register_memory(bytes, access_); }

  /// The registration that covers the piece. If there is none, `why_not` is set.
  ibv_mr* find(const Piece& piece, std::string& why_not) {
    Region* const region = piece.region();
    if (region == nullptr) {
      why_not = "it is a raw span; use a node's Buffer, or adopt it";
      return nullptr;
    }
    Registration& known = obtain(*region);
    // The memlock limit may have room by now.
    if (!known.mr && region->device() == nullptr && ++known.misses % 64 == 0) try_host(*region, known);
    if (!known.mr) why_not = known.reason;
    return known.mr.get();
  }

  /// Registers device memory by the best route that works.
  Reach reach(Region& region) {
    const Registration& known = obtain(region);
    return {known.route, known.reason};
  }

  /// Throws.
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
  struct Registration {
    Mr mr;
    /// Why there is none; or, for device memory, why it is by this route.
    std::string reason;
    GpuRoute route = GpuRoute::staged;
    unsigned misses = 0;
  };

  Registration& obtain(Region& region) {
    if (Registration* const known = registrations_.find(region)) return *known;
    registrations_.sweep();
    auto made = std::make_unique<Registration>();
    region.device() != nullptr ? try_device_routes(region, *made) : try_host(region, *made);
    return registrations_.insert(region, std::move(made));
  }

  void try_host(const Region& region, Registration& made) const {
    try {
      made.mr = register_memory(region.bytes());
    } catch (const Error& error) {
      made.reason = error.what();
    }
  }

  void try_device_routes(const Region& region, Registration& made) const {
    region.device()->open_to_nics(region.bytes());
    for (const GpuRoute route : {GpuRoute::dma_buf, GpuRoute::peer_memory}) {
      try {
        made.mr = register_device(region, route, access_);
        made.route = route;
        if (made.reason.empty()) made.reason = "the NIC reaches the GPU's memory through a dma-buf";
        return;
      } catch (const Error& error) {
        append_item(made.reason, error.what(), "; ");
      }
    }
  }

  Pd pd_;
  unsigned access_;
  RegionCache<Registration> registrations_;
};

}  // namespace headrace::detail::rdma
