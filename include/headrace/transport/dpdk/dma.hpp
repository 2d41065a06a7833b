#pragma once

#include <rte_memory.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "headrace/memory/block.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/memory/registration.hpp"
#include "headrace/transport/dpdk/port.hpp"

// DPDK 22.11 marks its calls for DMA mapping as experimental. They have not changed since.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace headrace::detail::dpdk {

/// Registers a region's pages with DPDK, and maps them at their own address for some devices. DPDK takes a
/// range only once, so all nodes share the mapping. Any thread may use it.
class DmaMapping {
 public:
  /// Throws on failure.
  static std::shared_ptr<DmaMapping> obtain(const Region& region, rte_device* device) {
    const Eal::Lock lock = Eal::lock();
    auto& by_region = eal_wide<Table>().by_region;
    std::erase_if(by_region, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<DmaMapping> mapping = by_region[region.id()].lock();
    Eal::clear_log();
    if (!mapping) {
      mapping = std::make_shared<DmaMapping>(pages_of(region.bytes()));
      by_region[region.id()] = mapping;
    }
    mapping->map_for(device);
    return mapping;
  }

  explicit DmaMapping(Bytes pages) : pages_{pages} {
    // DPDK would report success for a range that overlaps another, and leave it unmapped.
    if (::rte_memseg_list_walk(&overlaps, this) != 0)
      throw Error{system_code(EEXIST),
                  "it shares a page with memory that is mapped already; align it to pages"};
    if (::rte_extmem_register(pages.data(), pages.size(), nullptr, 0, page_size()) == 0) return;
    if (rte_errno == ENOSPC)
      throw Error{system_code(ENOSPC), "DPDK can map only about a hundred buffers; use a Pool"};
    throw Eal::failure("DPDK cannot take the buffer's pages", rte_errno);
  }

  DmaMapping(const DmaMapping&) = delete;
  DmaMapping& operator=(const DmaMapping&) = delete;

  ~DmaMapping() {
    const Eal::Lock lock = Eal::lock();
    for (rte_device* const device : devices_)
      ::rte_dev_dma_unmap(device, pages_.data(), address(), pages_.size());
    ::rte_extmem_unregister(pages_.data(), pages_.size());
  }

 private:
  /// The EAL's lock guards this. The key's version covers `DmaMapping` too.
  struct Table {
    static constexpr const char* process_key = "dpdk::DmaMapping 1";

    std::map<std::uint64_t, std::weak_ptr<DmaMapping>> by_region;
  };

  [[nodiscard]] std::uint64_t address() const noexcept {
    return reinterpret_cast<std::uintptr_t>(pages_.data());
  }

  static int overlaps(const rte_memseg_list* list, void* mapping) noexcept {
    const auto& self = *static_cast<const DmaMapping*>(mapping);
    const auto start = reinterpret_cast<std::uintptr_t>(list->base_va);
    return start < self.address() + self.pages_.size() && self.address() < start + list->len ? 1 : 0;
  }

  void map_for(rte_device* device) {
    if (std::find(devices_.begin(), devices_.end(), device) != devices_.end()) return;
    if (::rte_dev_dma_map(device, pages_.data(), address(), pages_.size()) != 0) {
      throw Eal::failure(
          "cannot map " + format_size(pages_.size()) + " for DMA, which `ulimit -l` must allow",
          rte_errno != 0 ? rte_errno : ENOMEM);
    }
    devices_.push_back(device);
  }

  Bytes pages_;
  std::vector<rte_device*> devices_;
};

/// Remembers the regions that one node has sent from, and maps each at its first use.
class DmaCache {
 public:
  explicit DmaCache(const Port& port) noexcept : device_{port.info.device} {}

  /// Returns null if the NIC can read the piece, and otherwise the reason.
  const char* why_unreadable(const Piece& piece) {
    Region* const region = piece.region();
    if (region == nullptr) return raw_span_reason;
    Entry& entry = entries_.obtain(*region, [] { return std::make_unique<Entry>(); });
    entry.ensure([&] { return DmaMapping::obtain(*region, device_); });
    return entry.handle ? nullptr : entry.reason.c_str();
  }

 private:
  using Entry = Registration<std::shared_ptr<DmaMapping>>;

  rte_device* device_;
  RegionCache<Entry> entries_;
};

}  // namespace headrace::detail::dpdk

#pragma GCC diagnostic pop
