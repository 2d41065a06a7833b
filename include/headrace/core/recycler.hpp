#pragma once

#include <memory>
#include <vector>

namespace headrace::detail {

/// Owns objects at stable addresses and hands them out again, as they were left.
template <class T>
class Recycler {
 public:
  T& take() {
    if (spare_.empty()) [[unlikely]] {
      grow();
    }
    T* const item = spare_.back();
    spare_.pop_back();
    return *item;
  }

  void give_back(T& item) noexcept { spare_.push_back(&item); }

 private:
  static constexpr std::size_t batch = 32;

  void grow() {
    // Reserved here, so that `give_back` cannot fail.
    const std::size_t total = (batches_.size() + 1) * batch;
    if (spare_.capacity() < total) spare_.reserve(2 * total);
    batches_.push_back(std::make_unique<T[]>(batch));
    for (std::size_t index = batch; index > 0; --index) spare_.push_back(&batches_.back()[index - 1]);
  }

  std::vector<std::unique_ptr<T[]>> batches_;
  std::vector<T*> spare_;
};

}  // namespace headrace::detail
