#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/peer_region.hpp"
#include "headrace/transport/shm/socket_message.hpp"

// The two ends of a rail let each other map their buffers' regions. These classes keep track of them.
namespace headrace::detail::shm {

/// This is well under the kernel's default limit on a process's mappings.
inline constexpr std::size_t max_exported_regions = 16384;

/// Remembers the regions whose memfds have been sent to the peer.
class ExportedRegions {
 public:
  /// Returns why the latest refused region could not be exported, or null if none was refused.
  [[nodiscard]] const char* last_refusal() const noexcept { return last_refusal_; }
  [[nodiscard]] bool any_freed() const noexcept { return regions_.has_released(); }

  /// Makes sure that the peer can map the region, or returns false. `region` is null for a raw span.
  bool add(Region* region, const Fd& socket) {
    if (region == nullptr) return refuse("it is a raw span; send from a node's Buffer");
    if (!region->shared()) return refuse(region->unshared_reason());
    if (regions_.find(*region) != nullptr) return true;
    if (!region->file().intact()) return refuse("the program closed a buffer's descriptor");
    const std::uint64_t writable = region->peer_access() == PeerAccess::write ? 1 : 0;
    const SocketMessage message{SocketMessage::Kind::region, {region->id(), writable}};
    if (count_ >= max_exported_regions || !send_with_fd(socket, message, region->file().get()))
      return refuse("too many buffers were passed to the peer; use a Pool");
    regions_.insert(*region, std::make_unique<Entry>());
    ++count_;
    return true;
  }

  /// Passes the id of each freed region to `unmap`, and stops at the first for which that returns false.
  template <class Unmap>
  void remove_freed(Unmap unmap) {
    regions_.sweep([&](std::uint64_t region_id) {
      if (!unmap(region_id)) return false;
      HEADRACE_ASSERT(count_ != 0, "only an exported region is removed");
      --count_;
      return true;
    });
  }

 private:
  struct Entry {};

  bool refuse(const char* why) noexcept {
    last_refusal_ = why;
    return false;
  }

  RegionCache<Entry> regions_;
  std::size_t count_ = 0;
  const char* last_refusal_ = nullptr;
};

/// Holds the peer's regions.
class ImportedRegions {
 public:
  [[nodiscard]] const PeerRegion* find(std::uint64_t region_id) const noexcept {
    const auto found = regions_.find(region_id);
    return found != regions_.end() ? &found->second : nullptr;
  }

  Failure add(std::uint64_t region_id, Fd file, PeerAccess access) {
    // The limit has a margin, since the socket can run ahead of the records that unmap older regions.
    if (regions_.size() >= 2 * max_exported_regions) return protocol_error("too many buffers");
    if (!file) return Failure{system_failure("cannot take a buffer's memfd", EMFILE)};
    const std::size_t size = SealedMemory::sealed_size(file, access);
    if (size == 0) return protocol_error("a buffer that is not a sealed memfd");
    PeerRegion region{std::move(file), size, access};
    any_unmapped_ |= region.block() == nullptr;
    regions_.insert_or_assign(region_id, std::move(region));
    return {};
  }

  void remove(std::uint64_t region_id) noexcept { regions_.erase(region_id); }

  /// Returns whether any region, present or past, went without a mapping.
  [[nodiscard]] bool any_unmapped() const noexcept { return any_unmapped_; }

 private:
  std::map<std::uint64_t, PeerRegion> regions_;
  bool any_unmapped_ = false;
};

}  // namespace headrace::detail::shm
