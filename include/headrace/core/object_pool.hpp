#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace headrace::detail {

/// Owns objects at stable addresses and hands them out again, as they were left.
template <class T>
class ObjectPool {
 public:
  T& take() {
    if (spare_count_ == 0) [[unlikely]] {
      grow();
    }
    return *spare_[--spare_count_];
  }

  void give_back(T& item) noexcept { spare_[spare_count_++] = &item; }

 private:
  static constexpr std::size_t batch = 32;

  [[gnu::noinline]] void grow() {
    // A place for every object, so that `give_back` cannot fail.
    spare_.resize((batches_.size() + 1) * batch);
    batches_.push_back(std::make_unique<T[]>(batch));
    for (std::size_t index = batch; index > 0; --index) give_back(batches_.back()[index - 1]);
  }

  std::vector<std::unique_ptr<T[]>> batches_;
  std::vector<T*> spare_;
  std::size_t spare_count_ = 0;
};

}  // namespace headrace::detail
