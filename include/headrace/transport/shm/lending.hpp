#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "headrace/memory/region_cache.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/letter.hpp"

// The buffers that the two ends of a rail let each other map.
namespace headrace::detail::shm {

/// Well under the kernel's default limit on a process's mappings.
inline constexpr std::size_t max_views = 16384;

/// The regions whose memfds the peer has been sent.
class LentRegions {
 public:
  /// Why the last source that could not be lent was not, or null.
  [[nodiscard]] const char* refusal() const noexcept { return refusal_; }
  [[nodiscard]] bool has_gone() const noexcept { return regions_.has_gone(); }

  /// Makes sure that the peer can map the region, which is null for a raw span.
  bool lend(Region* region, const Fd& socket) {
    if (region == nullptr) return refuse("it is a raw span; send from a node's Buffer");
    if (!region->shared()) return refuse(region->unshared_because());
    if (regions_.find(*region) != nullptr) return true;
    if (count_ >= max_views ||
        !send_letter(socket, Letter{Letter::Kind::region, {region->id()}}, region->file().get()))
      return refuse("too many buffers were passed to the peer; use a Pool");
    regions_.insert(*region, std::make_unique<Lent>());
    ++count_;
    return true;
  }

  /// Offers the id of each that has been freed, until `forget` returns false.
  template <class Forget>
  void sweep(Forget forget) {
    regions_.sweep([&](std::uint64_t region) {
      if (!forget(region)) return false;
      --count_;
      return true;
    });
  }

 private:
  struct Lent {};

  bool refuse(const char* why) noexcept {
    refusal_ = why;
    return false;
  }

  RegionCache<Lent> regions_;
  std::size_t count_ = 0;
  const char* refusal_ = nullptr;
};

/// The peer's regions, mapped here to be read.
class Views {
 public:
  [[nodiscard]] Block* find(std::uint64_t region) const noexcept {
    const auto found = blocks_.find(region);
    return found != blocks_.end() ? found->second.get() : nullptr;
  }

  Failure add(std::uint64_t region, const Fd& file) {
    // Letters can run ahead of the records that forget older regions, hence the margin.
    if (blocks_.size() >= 2 * max_views) return bad_record("too many buffers");
    if (!file) return Failure{system_failure("cannot take a buffer's memfd", EMFILE)};
    Mapping view = SealedMemory::view(file);
    if (!view) return Failure{system_failure("cannot map the peer's buffer")};
    blocks_[region] = whole_block(Region::view(std::move(view)));
    return {};
  }

  void forget(std::uint64_t region) noexcept { blocks_.erase(region); }

 private:
  std::map<std::uint64_t, BlockRef> blocks_;
};

}  // namespace headrace::detail::shm
