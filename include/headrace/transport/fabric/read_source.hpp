#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "headrace/seam/staging_ring.hpp"
#include "headrace/transport/fabric/endpoint.hpp"

namespace headrace::detail::fabric {

inline constexpr std::size_t max_exposed_chunks = 256;

using Staging = std::optional<StagingRing<Mr>>;

/// Only a NIC needs memory registered beforehand, and so only there is anything staged. It may throw.
inline Staging make_staging(const Domain& domain, Access access) {
  if (domain.medium() != Medium::nic) return std::nullopt;
  return Staging{std::in_place,
                 [&domain, access](Bytes bytes) { return domain.register_memory(bytes, access); }};
}

/// Exposes a rail's outgoing chunks to the peer's reads. With a NIC, whose registrations are slow and which
/// has no memory windows, a chunk's whole region is exposed for as long as that lives. Otherwise each chunk
/// is registered by itself, until it is released.
class ReadSource {
 public:
  explicit ReadSource(Domain& domain) : domain_{domain}, staging_{make_staging(domain, Access::source)} {}

  [[nodiscard]] const Staging& staging() const noexcept { return staging_; }

  /// Exposes a prefix of the source, or returns nothing if that must wait. It may throw.
  std::optional<RemoteRange> expose(const Piece& source) {
    if (exposed_ - released_ == slots_.size() || exposed_bytes_ >= max_exposed_bytes) return std::nullopt;
    Slot& slot = slots_[exposed_ % slots_.size()];
    Bytes bytes{source.data, std::min(source.size, max_chunk)};
    const Mr* mr = &slot.mr;
    if (staging_) {
      mr = domain_.find_mr(source, Access::source, staging_->reason);
    } else {
      slot.mr = domain_.register_memory(bytes, Access::source);
    }
    if (mr == nullptr) {
      bytes = staging_->allocate(bytes.size());
      if (bytes.empty()) return std::nullopt;
      copy_bytes(bytes.data(), source.data, bytes.size());
      slot.staged_bytes = bytes.size();
      mr = &staging_->mr();
    }
    slot.length = bytes.size();
    ++exposed_;
    exposed_bytes_ += bytes.size();
    return RemoteRange{mr->remote_address(bytes.data()), mr->key(), bytes.size()};
  }

  /// Releases the oldest chunk. Returns false if there is none.
  bool release() noexcept {
    if (released_ == exposed_) return false;
    Slot& slot = slots_[released_ % slots_.size()];
    if (staging_) staging_->free_oldest(slot.staged_bytes);
    exposed_bytes_ -= slot.length;
    released_bytes_ += slot.length;
    slot = {};
    ++released_;
    return true;
  }

  [[nodiscard]] std::uint64_t released_bytes() const noexcept { return released_bytes_; }

 private:
  /// A chunk that is exposed can go on no other rail, and an urgent one waits behind it.
  static constexpr std::size_t max_exposed_bytes = 8 * mib;

  struct Slot {
    Mr mr;
    std::size_t length = 0;
    std::size_t staged_bytes = 0;
  };

  Domain& domain_;
  Staging staging_;
  std::array<Slot, max_exposed_chunks> slots_;
  std::uint64_t exposed_ = 0;
  std::uint64_t released_ = 0;
  std::size_t exposed_bytes_ = 0;
  std::uint64_t released_bytes_ = 0;
};

/// The `shm` provider lets a reader copy from this process with no regard to keys, even after the endpoint
/// has closed. So there the reader follows its reads with one of this word, which holds the tag only while
/// the rail is open. It then knows that the sources had not been given back to their owner.
class OpenMark {
 public:
  /// It may throw.
  OpenMark(const Domain& domain, std::uint64_t tag)
      : word_{tag},
        mr_{domain.register_memory(std::as_writable_bytes(std::span{&word_, 1}), Access::source)} {}
  OpenMark(const OpenMark&) = delete;
  OpenMark& operator=(const OpenMark&) = delete;

  /// An atomic change keeps the owner's later writes to a source behind it.
  ~OpenMark() { std::atomic_ref{word_}.fetch_xor(~std::uint64_t{0}); }

  [[nodiscard]] RemoteRange range() const noexcept {
    return {mr_.remote_address(reinterpret_cast<const std::byte*>(&word_)), mr_.key(), sizeof word_};
  }

 private:
  std::uint64_t word_;
  Mr mr_;
};

}  // namespace headrace::detail::fabric
