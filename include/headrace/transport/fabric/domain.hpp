#pragma once

#include <rdma/fi_domain.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "headrace/core/limits.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/memory/registration.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/fabric/provider.hpp"

namespace headrace::detail::fabric {

/// Owns one registration.
struct Mr {
  Handle<fid_mr> handle;
  /// A peer names a byte by its address less this.
  std::uintptr_t origin = 0;

  explicit operator bool() const noexcept { return handle != nullptr; }
  [[nodiscard]] void* descriptor() const noexcept { return handle ? ::fi_mr_desc(handle.get()) : nullptr; }
  [[nodiscard]] std::uint64_t key() const noexcept { return ::fi_mr_key(handle.get()); }
  [[nodiscard]] std::uint64_t remote_address(const std::byte* byte) const noexcept {
    return reinterpret_cast<std::uintptr_t>(byte) - origin;
  }
};

/// No registration ever lets a peer write.
enum class Access : std::uint64_t {
  source = FI_REMOTE_READ,
  destination = FI_READ | FI_RECV,
  send = FI_SEND,
  receive = FI_RECV,
};

/// Owns one device of a node's provider, and the regions that are registered with it. A region is registered
/// once as a source and once as a destination, at its first use as such, so that receiving into a buffer does
/// not open it to reads.
class Domain {
 public:
  /// It may throw.
  Domain(const Provider& provider, Info info)
      : library_{provider.library()}, medium_{provider.medium()}, info_{std::move(info)} {
    const SignalGuard guard;
    fid_fabric* fabric = nullptr;
    library_.check(library_.open_fabric(info_->fabric_attr, &fabric, nullptr), "cannot open the fabric");
    fabric_.reset(fabric);
    fid_domain* domain = nullptr;
    library_.check(::fi_domain(fabric, info_.get(), &domain, nullptr), "cannot open the device");
    domain_.reset(domain);
  }

  [[nodiscard]] const Library& library() const noexcept { return library_; }
  [[nodiscard]] Medium medium() const noexcept { return medium_; }
  [[nodiscard]] fi_info* info() const noexcept { return info_.get(); }
  [[nodiscard]] fid_fabric* fabric() const noexcept { return fabric_.get(); }
  [[nodiscard]] fid_domain* get() const noexcept { return domain_.get(); }
  [[nodiscard]] std::string name() const { return info_->domain_attr->name; }

  /// Throws on failure.
  [[nodiscard]] Mr register_memory(Bytes bytes, Access access) const {
    const iovec range{bytes.data(), bytes.size()};
    fi_mr_attr attributes{};
    attributes.mr_iov = &range;
    return complete_registration(attributes, 0, bytes, access);
  }

  /// Returns the lasting registration that covers the piece. If there is none, it sets `why_not` and returns
  /// null.
  const Mr* find_mr(const Piece& piece, Access access, std::string& why_not) {
    Region* const region = piece.region();
    if (region == nullptr) {
      why_not = raw_span_reason;
      return nullptr;
    }
    Entry& entry = obtain(*region, access);
    if (region->device() == nullptr) entry.ensure([&] { return register_memory(region->bytes(), access); });
    if (entry.handle) return &entry.handle;
    why_not = entry.reason;
    return nullptr;
  }

  /// Registers device memory by the best route that works. The provider must have `FI_HMEM`.
  DeviceRoute device_route(Region& region, Access access) {
    const Entry& entry = obtain(region, access);
    return {entry.route, entry.reason};
  }

 private:
  /// For device memory, `reason` says why it takes this route.
  struct Entry : Registration<Mr> {
    GpuRoute route = GpuRoute::staged;
  };

  [[nodiscard]] bool has_mode(int mode) const noexcept { return (info_->domain_attr->mr_mode & mode) != 0; }

  /// Where the caller chooses keys, a key is all that keeps other peers out.
  [[nodiscard]] std::uint64_t random_key() const {
    const std::size_t size = info_->domain_attr->mr_key_size;
    return make_secret()[0] >> (size > 0 && size < 8 ? 64 - 8 * size : 1);
  }

  Mr complete_registration(fi_mr_attr& attributes, std::uint64_t flags, Bytes bytes, Access access) const {
    attributes.iov_count = 1;
    attributes.access = static_cast<std::uint64_t>(access);
    if (!has_mode(FI_MR_PROV_KEY)) attributes.requested_key = random_key();
    fid_mr* mr = nullptr;
    const int status = ::fi_mr_regattr(get(), &attributes, flags, &mr);
    if (status == 0)
      return {Handle<fid_mr>{mr},
              has_mode(FI_MR_VIRT_ADDR) ? 0 : reinterpret_cast<std::uintptr_t>(bytes.data())};
    const std::string doing = "cannot register with " + name();
    if (status == -FI_ENOMEM && medium_ == Medium::nic && attributes.iface == FI_HMEM_SYSTEM)
      throw memlock_error(doing, pages_of(bytes).size(), process_bytes("VmPin:"));
    throw library_.failure(doing, status);
  }

  [[nodiscard]] Mr register_device(const Region& region, GpuRoute route, Access access) const {
    const Bytes bytes = region.bytes();
    fi_mr_attr attributes{};
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = region.memory().cuda_device().value_or(0);
    if (route == GpuRoute::peer_memory) {
      const iovec range{bytes.data(), bytes.size()};
      attributes.mr_iov = &range;
      return complete_registration(attributes, 0, bytes, access);
    }
#if HEADRACE_FABRIC_SINCE(1, 20)
    if (library_.api() >= FI_VERSION(1, 20)) {
      // The registration keeps the buffer, so its descriptor can go.
      const DmaBuf exported = region.device()->export_dma_buf(bytes);
      const fi_mr_dmabuf range{exported.file.get(), exported.offset, bytes.size(),
                               bytes.data() - exported.offset};
      attributes.dmabuf = &range;
      return complete_registration(attributes, FI_MR_DMABUF, bytes, access);
    }
#endif
    throw Error{Errc::no_transport, "a dma-buf needs libfabric 1.20, when building and when running"};
  }

  Entry& obtain(Region& region, Access access) {
    return (access == Access::source ? sources_ : destinations_).obtain(region, [&] {
      auto created = std::make_unique<Entry>();
      if (region.device() != nullptr) try_device_routes(region, access, *created);
      return created;
    });
  }

  void try_device_routes(const Region& region, Access access, Entry& created) const {
    region.device()->enable_nic_access(region.bytes());
    for (const GpuRoute route : {GpuRoute::dma_buf, GpuRoute::peer_memory}) {
      try {
        created.handle = register_device(region, route, access);
        created.route = route;
        if (created.reason.empty()) created.reason = "the NIC reaches the GPU's memory through a dma-buf";
        return;
      } catch (const Error& error) {
        append_item(created.reason, error.what(), "; ");
      }
    }
  }

  const Library library_;
  const Medium medium_;
  Info info_;
  Handle<fid_fabric> fabric_;
  Handle<fid_domain> domain_;
  RegionCache<Entry> sources_;
  RegionCache<Entry> destinations_;
};

}  // namespace headrace::detail::fabric
