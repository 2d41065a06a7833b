#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "headrace/transport/rdma/domain.hpp"

namespace headrace::detail::rdma {

/// Memory that payload passes through when its own memory cannot be registered. Space is given back in the
/// order that it was taken. It is often a full memlock limit that makes it needed, so a little is registered
/// beforehand, and it grows at its first use if it can.
class Staging {
 public:
  /// With no domain, the caller registers what it takes. Throws.
  explicit Staging(const Domain* domain) : domain_{domain} { allocate(least); }

  /// Up to `size` bytes, or none for now.
  Bytes take(std::size_t size) {
    if (taken_ == 0) grow();
    const std::size_t capacity = mapping_.bytes().size();
    const std::size_t offset = taken_ % capacity;
    size = std::min({size, capacity / 4, capacity - offset});
    if (taken_ + size - returned_ > capacity) return {};
    taken_ += size;
    return mapping_.bytes().subspan(offset, size);
  }

  /// Takes back the end of the latest `take`.
  void undo(std::size_t size) noexcept { taken_ -= size; }
  void give_back(std::size_t size) noexcept { returned_ += size; }

  [[nodiscard]] ibv_mr* mr() const noexcept { return mr_.get(); }
  /// All the payload that has passed through.
  [[nodiscard]] std::uint64_t bytes() const noexcept { return taken_; }

  /// Why the latest piece came this way.
  std::string reason;

 private:
  static constexpr std::size_t least = 16 * kib;

  void allocate(std::size_t size) {
    Mapping mapping = Mapping::anonymous(round_up(size, page_size()));
    if (domain_ != nullptr) mr_ = domain_->register_memory(mapping.bytes());
    mapping_ = std::move(mapping);
  }

  void grow() {
    for (std::size_t size = 512 * kib; size > mapping_.bytes().size(); size /= 2) {
      try {
        allocate(size);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): less will do
      }
    }
  }

  const Domain* domain_;
  Mapping mapping_;
  Mr mr_;
  std::uint64_t taken_ = 0;
  std::uint64_t returned_ = 0;
};

}  // namespace headrace::detail::rdma
