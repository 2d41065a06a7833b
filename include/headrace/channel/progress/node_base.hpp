#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "headrace/channel/progress/op.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/object_pool.hpp"

// Asserts that no other thread uses this node, which may be null, until the end of the enclosing scope.
#ifdef HEADRACE_ASSERTIONS
#define HEADRACE_ASSERT_EXCLUSIVE(node) const ::headrace::detail::ExclusiveUse exclusive_use(node)
#else
#define HEADRACE_ASSERT_EXCLUSIVE(node) static_cast<void>(0)
#endif

// This is all that the public handles know of the node, so a file that only uses them need not read the
// rest.
namespace headrace::detail {

class NodeImpl;
class ListenerImpl;
struct WindowImpl;

/// Holds the part of a node that the handles use inline.
class NodeBase {
 public:
  [[nodiscard]] bool forked() const noexcept { return fork_detector_.forked(); }
  /// It is open until the `AnyNode` is destroyed.
  [[nodiscard]] bool open() const noexcept { return open_; }
  [[nodiscard]] bool usable() const noexcept { return open_ && !forked(); }
  /// Tells whether work has been posted that is not yet on its way.
  [[nodiscard]] bool unflushed() const noexcept { return unflushed_; }

  void recycle(Op& op) noexcept {
    HEADRACE_ASSERT(op.ended(), "only an op that has ended is reused");
    ops_.release(op);
  }

 private:
  friend NodeImpl;
  friend class NodeOps;
  friend class NodeRef;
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
  explicit ExclusiveUse(NodeBase* node) noexcept {
    // A forked child lacks the thread that may have been inside.
    if (node == nullptr || node->forked()) return;
    const pthread_t self = ::pthread_self();
    const pthread_t before = node->user_.exchange(self, std::memory_order_relaxed);
    if (before == pthread_t{}) {
      entered_ = node;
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
  NodeBase* entered_ = nullptr;
};

/// Deletes the classes that are only declared here. It is defined in channel/calls.hpp.
struct ImplDeleter {
  void operator()(NodeBase* node) const noexcept;
  void operator()(ChannelImpl* channel) const noexcept;
  void operator()(ListenerImpl* listener) const noexcept;
  void operator()(WindowImpl* window) const noexcept;
};

/// Keeps a node alive. The count is not atomic, because all handles belong to the node's thread.
class NodeRef {
 public:
  NodeRef() = default;

  explicit NodeRef(NodeBase& node) noexcept : base_{&node} {
    HEADRACE_ASSERT_EXCLUSIVE(base_);
    ++node.references_;
  }

  NodeRef(NodeRef&& other) noexcept : base_{std::exchange(other.base_, nullptr)} {}

  [[gnu::always_inline]] NodeRef& operator=(NodeRef other) noexcept {
    std::swap(base_, other.base_);
    return *this;
  }

  [[gnu::always_inline]] ~NodeRef() {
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
  [[nodiscard]] NodeBase* base() const noexcept { return base_; }
  [[nodiscard]] bool usable() const noexcept { return base_ != nullptr && base_->usable(); }
  [[nodiscard]] bool forked() const noexcept { return base_ != nullptr && base_->forked(); }
  [[nodiscard]] Errc why_unusable() const noexcept { return forked() ? Errc::forked : Errc::invalid_handle; }

  // These are templates only so that the node need not be defined here.
  template <class Derived = NodeImpl>
  Derived* operator->() const noexcept {
    return static_cast<Derived*>(base_);
  }

  template <class Derived = NodeImpl>
  [[nodiscard]] Derived& require() const {
    if (!usable()) throw Error{why_unusable()};
    return static_cast<Derived&>(*base_);
  }

 private:
  NodeBase* base_ = nullptr;
};

/// Owns a handle's implementation, and keeps the node alive until that is gone.
template <class T>
class ImplPtr {
 public:
  ImplPtr() = default;
  ImplPtr(NodeBase& node, std::unique_ptr<T> impl) noexcept : node_{node}, impl_{impl.release()} {}
  ImplPtr(ImplPtr&&) noexcept = default;

  ImplPtr& operator=(ImplPtr other) noexcept {
    std::swap(node_, other.node_);
    std::swap(impl_, other.impl_);
    return *this;
  }

  ~ImplPtr() {
    HEADRACE_ASSERT_EXCLUSIVE(node_.base());
    // A forked child leaks it, since its memory is shared with the parent's peers.
    if (node_.forked()) static_cast<void>(impl_.release());
    impl_.reset();
  }

  [[nodiscard]] const NodeRef& node() const noexcept { return node_; }

  /// It is null when this is empty or moved from, and in a forked child.
  [[nodiscard]] T* get() const noexcept { return impl_ && !node_.base()->forked() ? impl_.get() : nullptr; }

 private:
  NodeRef node_;
  std::unique_ptr<T, ImplDeleter> impl_;
};

}  // namespace headrace::detail
