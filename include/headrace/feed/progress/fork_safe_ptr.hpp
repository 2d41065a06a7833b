#pragma once

#include <memory>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"

namespace headrace::detail::feed {

/// Owns an object that has a thread. A forked child lacks the thread, and so neither uses nor destroys the
/// object. Only the constructor needs the definition of `T`.
template <class T>
class ForkSafePtr {
 public:
  explicit ForkSafePtr(std::unique_ptr<T> object)
      : object_{object.release(), [](T* owned) { delete owned; }} {}
  ForkSafePtr(ForkSafePtr&&) noexcept = default;
  ForkSafePtr& operator=(ForkSafePtr other) noexcept {
    std::swap(object_, other.object_);
    std::swap(fork_detector_, other.fork_detector_);
    return *this;
  }
  ~ForkSafePtr() {
    if (fork_detector_.forked()) static_cast<void>(object_.release());
  }

  /// Gives null when it is moved from, or in a forked child.
  [[nodiscard]] T* get() const noexcept { return fork_detector_.forked() ? nullptr : object_.get(); }

  T& operator*() const {
    if (get() == nullptr) throw Error{fork_detector_.forked() ? Errc::forked : Errc::invalid_handle};
    return *get();
  }

  T* operator->() const { return &**this; }

 private:
  std::unique_ptr<T, void (*)(T*)> object_;
  ForkDetector fork_detector_;
};

}  // namespace headrace::detail::feed
