#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "headrace/transport/rdma/domain.hpp"

namespace headrace::detail::rdma {

/// Registered memory that payload passes through when its own memory cannot be registered. Space is
/// given back in the order that it was taken. It costs nothing until it is first needed.
class Staging {
 public:
  explicit Staging(const Domain& domain) noexcept : domain_{domain} {}

  /// Up to `size` bytes, or none for now. Throws when the memory cannot be registered.
  Bytes take(std::size_t size) {
    if (!memory_) allocate();
    const std::size_t offset = taken_ % capacity_;
    size = std::min({size, capacity_ / 4, capacity_ - offset});
    if (taken_ + size - returned_ > capacity_) return {};
    taken_ += size;
    return memory_->mapping.bytes().subspan(offset, size);
  }

  /// Takes back the latest `take`.
  void undo(std::size_t size) noexcept { taken_ -= size; }
  void give_back(std::size_t size) noexcept { returned_ += size; }

  [[nodiscard]] ibv_mr* mr() const noexcept { return memory_->mr.get(); }
  /// All the payload that has passed through.
  [[nodiscard]] std::uint64_t bytes() const noexcept { return taken_; }

  /// Why the latest piece came this way.
  std::string reason;

 private:
  /// It is often a short memlock limit that makes it needed, so it makes do with less.
  void allocate() {
    for (; !memory_; capacity_ /= 2) {
      try {
        return static_cast<void>(memory_.emplace(domain_, capacity_));
      } catch (const Error&) {
        if (capacity_ <= 16 * kib) throw;
      }
    }
  }

  const Domain& domain_;
  std::optional<OwnMemory> memory_;
  std::size_t capacity_ = 512 * kib;
  std::uint64_t taken_ = 0;
  std::uint64_t returned_ = 0;
};

}  // namespace headrace::detail::rdma
