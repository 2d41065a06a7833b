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
      why_not = raw_span_reason;
      return nullptr;
    }
    Entry& known = obtain(*region);
    if (region->device() == nullptr) known.ensure([&] { return register_memory(region->bytes()); });
    if (!known.handle) why_not = known.reason;
    return known.handle.get();
  }

  /// Registers device memory by the best route that works.
  DeviceRoute reach(Region& region) {
    const Entry& known = obtain(region);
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
  /// For device memory, `reason` says why it is by this route.
  struct Entry : Registration<Mr> {
    GpuRoute route = GpuRoute::staged;
  };

  Entry& obtain(Region& region) {
    return registrations_.obtain(region, [&] {
      auto made = std::make_unique<Entry>();
      if (region.device() != nullptr) try_device_routes(region, *made);
      return made;
    });
  }

  void try_device_routes(const Region& region, Entry& made) const {
    region.device()->open_to_nics(region.bytes());
    for (const GpuRoute route : {GpuRoute::dma_buf, GpuRoute::peer_memory}) {
      try {
        made.handle = register_device(region, route, access_);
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
  RegionCache<Entry> registrations_;
};

}  // namespace headrace::detail::rdma
