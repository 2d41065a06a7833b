#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"

namespace headrace::detail {

/// Queues plain values. It keeps its storage, so that it stops allocating once it is warm.
template <class T>
class Fifo {
 public:
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  T& operator[](std::size_t index) noexcept {
    HEADRACE_ASSERT(index < size_, "an index lies within the queue");
    return slots_[(first_ + index) & (slots_.size() - 1)];
  }

  T& front() noexcept {
    HEADRACE_ASSERT(!empty(), "an empty queue has no front");
    return slots_[first_];
  }

  T& back() noexcept { return (*this)[size_ - 1]; }

  void push(const T& value) {
    if (size_ == slots_.size()) grow();
    ++size_;
    back() = value;
  }

  T pop() noexcept {
    T value = front();
    first_ = (first_ + 1) & (slots_.size() - 1);
    --size_;
    return value;
  }

  void clear() noexcept { size_ = 0; }

 private:
  [[gnu::noinline]] void grow() {
    std::vector<T> larger(std::max<std::size_t>(16, 2 * size_));
    for (std::size_t index = 0; index < size_; ++index) larger[index] = (*this)[index];
    slots_ = std::move(larger);
    first_ = 0;
  }

  std::vector<T> slots_;
  std::size_t first_ = 0;
  std::size_t size_ = 0;
};

/// Queues bytes, and keeps them contiguous.
class ByteQueue {
 public:
  [[nodiscard]] bool empty() const noexcept { return first_ == end_; }
  [[nodiscard]] std::size_t size() const noexcept { return end_ - first_; }
  [[nodiscard]] std::span<std::byte> content() const noexcept { return {storage_.get() + first_, size()}; }

  /// Returns room for `size` more bytes, which the caller fills and then commits. It may move the content.
  std::byte* reserve(std::size_t size) {
    if (capacity_ - end_ < size) [[unlikely]] {
      make_room(size);
    }
    return storage_.get() + end_;
  }

  void commit(std::size_t size) noexcept {
    HEADRACE_ASSERT(size <= capacity_ - end_, "only reserved bytes are committed");
    end_ += size;
  }

  void append(std::span<const std::byte> bytes) {
    if (bytes.empty()) return;
    std::memcpy(reserve(bytes.size()), bytes.data(), bytes.size());
    commit(bytes.size());
  }

  void consume(std::size_t size) noexcept {
    HEADRACE_ASSERT(size <= end_ - first_, "only queued bytes are consumed");
    first_ += size;
    if (first_ == end_) clear();
  }

  void clear() noexcept {
    first_ = 0;
    end_ = 0;
  }

 private:
  /// The kernel's copies can be many times slower at the alignment that `malloc` gives.
  static constexpr std::align_val_t alignment{64};

  struct Free {
    void operator()(std::byte* storage) const noexcept { ::operator delete(storage, alignment); }
  };
  using Storage = std::unique_ptr<std::byte, Free>;

  [[gnu::noinline]] void make_room(std::size_t wanted) {
    const std::size_t held = size();
    // Sliding only when it frees as much as it moves keeps the cost per byte constant.
    if (held + wanted <= capacity_ && held <= first_) {
      std::memmove(storage_.get(), storage_.get() + first_, held);
    } else {
      capacity_ = std::max(capacity_, 2 * (held + wanted));
      Storage larger{static_cast<std::byte*>(::operator new(capacity_, alignment))};
      if (held != 0) std::memcpy(larger.get(), storage_.get() + first_, held);
      storage_ = std::move(larger);
    }
    first_ = 0;
    end_ = held;
  }

  Storage storage_;
  std::size_t capacity_ = 0;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
};

}  // namespace headrace::detail
