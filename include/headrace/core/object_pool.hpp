#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "headrace/core/assert.hpp"

namespace headrace::detail {

/// Owns objects at stable addresses and hands them out again, as they were left.
template <class T>
class ObjectPool {
 public:
  T& acquire() {
    if (free_count_ == 0) [[unlikely]] {
      grow();
    }
    --free_count_;
    return *free_[free_count_];
  }

  void release(T& item) noexcept {
    HEADRACE_ASSERT(free_count_ < free_.size(), "no more objects come back than were taken");
    free_[free_count_] = &item;
    ++free_count_;
  }

  /// Visits every object, whether or not it is in use.
  template <class Visit>
  void for_each(Visit visit) {
    for (const std::unique_ptr<T[]>& slab : slabs_) {
      for (std::size_t index = 0; index < slab_size; ++index) visit(slab[index]);
    }
  }

 private:
  static constexpr std::size_t slab_size = 32;

  [[gnu::noinline]] void grow() {
    // The free list has a place for every object, so that `release` cannot fail.
    free_.resize((slabs_.size() + 1) * slab_size);
    slabs_.push_back(std::make_unique<T[]>(slab_size));
    for (std::size_t index = slab_size; index > 0; --index) release(slabs_.back()[index - 1]);
  }

  std::vector<std::unique_ptr<T[]>> slabs_;
  std::vector<T*> free_;
  std::size_t free_count_ = 0;
};

}  // namespace headrace::detail
