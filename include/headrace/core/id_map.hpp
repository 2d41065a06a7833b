#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/random.hpp"

namespace headrace::detail {

/// Maps 64-bit keys to pointers. Unlike `std::unordered_map`, it allocates only when it grows.
template <class T>
class IdMap {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }

  [[nodiscard]] T* find(std::uint64_t key) const noexcept {
    return size_ == 0 ? nullptr : slots_[probe(key)].value;
  }

  /// The key must be absent.
  void insert(std::uint64_t key, T* value) {
    if (2 * (size_ + 1) > slots_.size()) grow();
    Slot& slot = slots_[probe(key)];
    HEADRACE_ASSERT(slot.value == nullptr, "a key is inserted only once");
    HEADRACE_ASSERT(value != nullptr, "null marks an empty slot, and is never a value");
    slot = {key, value};
    ++size_;
  }

  /// Returns what was removed, or null.
  T* erase(std::uint64_t key) noexcept {
    if (size_ == 0) return nullptr;
    std::size_t hole = probe(key);
    T* const removed = slots_[hole].value;
    if (removed == nullptr) return nullptr;
    // Later entries of the run move up, so that there are no tombstones to sweep.
    const std::size_t mask = slots_.size() - 1;
    for (std::size_t at = (hole + 1) & mask; slots_[at].value != nullptr; at = (at + 1) & mask) {
      if (((at - home_slot(slots_[at].key)) & mask) >= ((at - hole) & mask)) {
        slots_[hole] = slots_[at];
        hole = at;
      }
    }
    slots_[hole] = {};
    --size_;
    return removed;
  }

  void clear() noexcept {
    if (size_ == 0) return;
    std::fill(slots_.begin(), slots_.end(), Slot{});
    size_ = 0;
  }

  /// Returns a snapshot, in no particular order.
  [[nodiscard]] std::vector<T*> values() const {
    std::vector<T*> all;
    list_values(all);
    return all;
  }

  void list_values(std::vector<T*>& all) const {
    all.clear();
    for (const Slot& slot : slots_) {
      if (slot.value != nullptr) all.push_back(slot.value);
    }
  }

 private:
  struct Slot {
    std::uint64_t key = 0;
    T* value = nullptr;
  };

  [[nodiscard]] std::size_t home_slot(std::uint64_t key) const noexcept {
    const std::uint64_t mixed = (key ^ seed_) * 0x9e3779b97f4a7c15U;
    return ((mixed ^ (mixed >> 32)) * 0xd6e8feb86659fd93U) >> shift_;
  }

  /// Returns the slot that holds the key, or the empty one where it belongs.
  [[nodiscard]] std::size_t probe(std::uint64_t key) const noexcept {
    std::size_t at = home_slot(key);
    while (slots_[at].value != nullptr && slots_[at].key != key) at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  void grow() {
    // Peers choose keys, and must not be able to make them collide.
    static const std::uint64_t random_seed = make_secret()[0];
    seed_ = random_seed;
    const std::vector<Slot> old =
        std::exchange(slots_, std::vector<Slot>(std::max<std::size_t>(16, 2 * slots_.size())));
    shift_ = 64 - std::countr_zero(slots_.size());
    for (const Slot& slot : old) {
      if (slot.value != nullptr) slots_[probe(slot.key)] = slot;
    }
  }

  std::vector<Slot> slots_;
  std::size_t size_ = 0;
  std::uint64_t seed_ = 0;
  int shift_ = 0;
};

}  // namespace headrace::detail
