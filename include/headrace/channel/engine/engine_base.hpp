#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "headrace/channel/engine/op.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/object_pool.hpp"

// What the public handles know of the engine, so that a file which only uses them need not read the rest.
namespace headrace::detail {

class Engine;
class ListenerImpl;
struct Exposure;

/// The part of an engine that handles reach inline.
class EngineBase {
 public:
  [[nodiscard]] bool forked() const noexcept { return fork_detector_.forked(); }
  /// Its node has not been destroyed.
  [[nodiscard]] bool open() const noexcept { return open_; }
  [[nodiscard]] bool usable() const noexcept { return open_ && !forked(); }
  /// Work has been posted, and is not yet on its way.
  [[nodiscard]] bool unflushed() const noexcept { return unflushed_; }
  void recycle(Op& op) noexcept { ops_.give_back(op); }

 private:
  friend Engine;
  friend class EngineRef;

  std::size_t references_ = 0;
  ForkDetector fork_detector_;
  bool open_ = true;
  bool unflushed_ = false;
  ObjectPool<Op> ops_;
};

/// Defined in channel/calls.hpp.
struct Disposer {
  void operator()(EngineBase* engine) const noexcept;
  void operator()(ChannelImpl* link) const noexcept;
  void operator()(ListenerImpl* gate) const noexcept;
  void operator()(Exposure* exposure) const noexcept;
};

/// Keeps an engine in being. The count is not atomic: all handles belong to the node's thread.
class EngineRef {
 public:
  EngineRef() = default;
  explicit EngineRef(EngineBase& engine) noexcept : anchor_{&engine} { ++engine.references_; }
  EngineRef(EngineRef&& other) noexcept : anchor_{std::exchange(other.anchor_, nullptr)} {}

  [[gnu::always_inline]] EngineRef& operator=(EngineRef other) noexcept {
    std::swap(anchor_, other.anchor_);
    return *this;
  }

  [[gnu::always_inline]] ~EngineRef() {
    if (anchor_ != nullptr && --anchor_->references_ == 0) [[unlikely]] {
      Disposer{}(anchor_);
    }
  }

  /// Null when moved from.
  [[nodiscard]] EngineBase* anchor() const noexcept { return anchor_; }
  [[nodiscard]] bool usable() const noexcept { return anchor_ != nullptr && anchor_->usable(); }
  [[nodiscard]] bool forked() const noexcept { return anchor_ != nullptr && anchor_->forked(); }
  [[nodiscard]] Errc why_unusable() const noexcept { return forked() ? Errc::forked : Errc::invalid_handle; }

  // These are templates only so that the engine need not be known here.
  template <class Whole = Engine>
  Whole* operator->() const noexcept {
    return static_cast<Whole*>(anchor_);
  }

  template <class Whole = Engine>
  [[nodiscard]] Whole& require() const {
    if (!usable()) throw Error{why_unusable()};
    return static_cast<Whole&>(*anchor_);
  }

 private:
  EngineBase* anchor_ = nullptr;
};

/// Owns part of an engine on behalf of a handle, and keeps the engine until that part is gone.
template <class T>
class Owned {
 public:
  Owned() = default;
  Owned(EngineBase& engine, std::unique_ptr<T> part) noexcept : engine_{engine}, part_{part.release()} {}
  Owned(Owned&&) noexcept = default;

  Owned& operator=(Owned other) noexcept {
    std::swap(engine_, other.engine_);
    std::swap(part_, other.part_);
    return *this;
  }

  ~Owned() {
    if (engine_.forked()) static_cast<void>(part_.release());
  }

  [[nodiscard]] const EngineRef& engine() const noexcept { return engine_; }

  /// Null when moved from, or in a forked child.
  [[nodiscard]] T* get() const noexcept {
    return part_ && !engine_.anchor()->forked() ? part_.get() : nullptr;
  }

 private:
  EngineRef engine_;
  std::unique_ptr<T, Disposer> part_;
};

}  // namespace headrace::detail
