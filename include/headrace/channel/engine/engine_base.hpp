#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "headrace/channel/engine/op.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/object_pool.hpp"

// Asserts that no other thread uses this engine, which may be null, until the end of the enclosing scope.
#ifdef HEADRACE_ASSERTIONS
#define HEADRACE_ASSERT_EXCLUSIVE(engine) const ::headrace::detail::ExclusiveUse exclusive_use(engine)
#else
#define HEADRACE_ASSERT_EXCLUSIVE(engine) static_cast<void>(0)
#endif

// This is all that the public handles know of the engine, so a file that only uses them need not read the
// rest.
namespace headrace::detail {

class Engine;
class ListenerImpl;
struct WindowImpl;

/// Holds the part of an engine that the handles use inline.
class EngineBase {
 public:
  [[nodiscard]] bool forked() const noexcept { return fork_detector_.forked(); }
  /// An engine is open until its node is destroyed.
  [[nodiscard]] bool open() const noexcept { return open_; }
  [[nodiscard]] bool usable() const noexcept { return open_ && !forked(); }
  /// Tells whether work has been posted that is not yet on its way.
  [[nodiscard]] bool unflushed() const noexcept { return unflushed_; }

  void recycle(Op& op) noexcept {
    HEADRACE_ASSERT(op.ended(), "only an op that has ended is reused");
    ops_.release(op);
  }

 private:
  friend Engine;
  friend class EngineRef;
  friend class ExclusiveUse;

  std::size_t references_ = 0;
  ForkDetector fork_detector_;
  bool open_ = true;
  bool unflushed_ = false;
  ObjectPool<Op> ops_;
  /// With assertions on, this names the thread that is inside a call.
  std::atomic<pthread_t> user_{};
};

/// Implements HEADRACE_ASSERT_EXCLUSIVE. Its accesses are relaxed, so it hides no race from ThreadSanitizer.
class ExclusiveUse {
 public:
  explicit ExclusiveUse(EngineBase* engine) noexcept {
    // A forked child lacks the thread that may have been inside.
    if (engine == nullptr || engine->forked()) return;
    const pthread_t self = ::pthread_self();
    const pthread_t before = engine->user_.exchange(self, std::memory_order_relaxed);
    if (before == pthread_t{}) {
      entered_ = engine;
    } else if (before != self) {
      assertion_failed(
          "two threads are using one node at once; a node, with its listeners, channels, requests and "
          "windows, belongs to one thread at a time",
          "before == self", __FILE__, __LINE__);
    }
  }

  ExclusiveUse(const ExclusiveUse&) = delete;
  ExclusiveUse& operator=(const ExclusiveUse&) = delete;

  ~ExclusiveUse() {
    if (entered_ != nullptr) entered_->user_.store({}, std::memory_order_relaxed);
  }

 private:
  /// It is null in a nested call, which leaves the mark to the outermost one.
  EngineBase* entered_ = nullptr;
};

/// Deletes the classes that are only declared here. It is defined in channel/calls.hpp.
struct ImplDeleter {
  void operator()(EngineBase* engine) const noexcept;
  void operator()(ChannelImpl* channel) const noexcept;
  void operator()(ListenerImpl* listener) const noexcept;
  void operator()(WindowImpl* window) const noexcept;
};

/// Keeps an engine alive. The count is not atomic, because all handles belong to the node's thread.
class EngineRef {
 public:
  EngineRef() = default;

  explicit EngineRef(EngineBase& engine) noexcept : base_{&engine} {
    HEADRACE_ASSERT_EXCLUSIVE(base_);
    ++engine.references_;
  }

  EngineRef(EngineRef&& other) noexcept : base_{std::exchange(other.base_, nullptr)} {}

  [[gnu::always_inline]] EngineRef& operator=(EngineRef other) noexcept {
    std::swap(base_, other.base_);
    return *this;
  }

  [[gnu::always_inline]] ~EngineRef() {
    if (base_ == nullptr) return;
    {
      HEADRACE_ASSERT_EXCLUSIVE(base_);
      --base_->references_;
    }
    if (base_->references_ == 0) [[unlikely]] {
      ImplDeleter{}(base_);
    }
  }

  /// It is null when this is empty or moved from.
  [[nodiscard]] EngineBase* base() const noexcept { return base_; }
  [[nodiscard]] bool usable() const noexcept { return base_ != nullptr && base_->usable(); }
  [[nodiscard]] bool forked() const noexcept { return base_ != nullptr && base_->forked(); }
  [[nodiscard]] Errc why_unusable() const noexcept { return forked() ? Errc::forked : Errc::invalid_handle; }

  // These are templates only so that the engine need not be defined here.
  template <class Derived = Engine>
  Derived* operator->() const noexcept {
    return static_cast<Derived*>(base_);
  }

  template <class Derived = Engine>
  [[nodiscard]] Derived& require() const {
    if (!usable()) throw Error{why_unusable()};
    return static_cast<Derived&>(*base_);
  }

 private:
  EngineBase* base_ = nullptr;
};

/// Owns a handle's implementation, and keeps the engine alive until that is gone.
template <class T>
class ImplPtr {
 public:
  ImplPtr() = default;
  ImplPtr(EngineBase& engine, std::unique_ptr<T> impl) noexcept : engine_{engine}, impl_{impl.release()} {}
  ImplPtr(ImplPtr&&) noexcept = default;

  ImplPtr& operator=(ImplPtr other) noexcept {
    std::swap(engine_, other.engine_);
    std::swap(impl_, other.impl_);
    return *this;
  }

  ~ImplPtr() {
    HEADRACE_ASSERT_EXCLUSIVE(engine_.base());
    // A forked child leaks it, since its memory is shared with the parent's peers.
    if (engine_.forked()) static_cast<void>(impl_.release());
    impl_.reset();
  }

  [[nodiscard]] const EngineRef& engine() const noexcept { return engine_; }

  /// It is null when this is empty or moved from, and in a forked child.
  [[nodiscard]] T* get() const noexcept { return impl_ && !engine_.base()->forked() ? impl_.get() : nullptr; }

 private:
  EngineRef engine_;
  std::unique_ptr<T, ImplDeleter> impl_;
};

}  // namespace headrace::detail
