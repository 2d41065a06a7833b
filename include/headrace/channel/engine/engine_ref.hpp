#pragma once

#include <memory>
#include <utility>

#include "headrace/channel/engine/engine.hpp"

namespace headrace::detail {

/// Keeps an engine in being. The count is not atomic: all handles belong to the node's thread.
class EngineRef {
 public:
  EngineRef() = default;
  explicit EngineRef(Engine& engine) noexcept : engine_{&engine} { ++engine.references_; }
  EngineRef(EngineRef&& other) noexcept : engine_{std::exchange(other.engine_, nullptr)} {}
  EngineRef& operator=(EngineRef other) noexcept {
    std::swap(engine_, other.engine_);
    return *this;
  }
  ~EngineRef() {
    // A forked child leaves everything be: the engine's memory is shared with the parent's peers.
    if (engine_ != nullptr && !engine_->forked() && --engine_->references_ == 0) destroy();
  }

  Engine* operator->() const noexcept { return engine_; }
  Engine& operator*() const noexcept { return *engine_; }
  explicit operator bool() const noexcept { return engine_ != nullptr; }

  [[nodiscard]] bool usable() const noexcept { return engine_ != nullptr && engine_->usable(); }
  [[nodiscard]] bool forked() const noexcept { return engine_ != nullptr && engine_->forked(); }
  [[nodiscard]] Errc why_unusable() const noexcept { return forked() ? Errc::forked : Errc::invalid_handle; }

  [[nodiscard]] Engine& require() const {
    if (!usable()) throw Error{why_unusable()};
    return *engine_;
  }

 private:
  [[gnu::noinline]] void destroy() noexcept { delete engine_; }

  Engine* engine_ = nullptr;
};

/// Owns part of an engine on behalf of a handle, and keeps the engine until that part is gone.
template <class T>
class Owned {
 public:
  Owned() = default;
  Owned(Engine& engine, std::unique_ptr<T> part) noexcept : engine_{engine}, part_{std::move(part)} {}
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
  [[nodiscard]] T* get() const noexcept { return engine_.forked() ? nullptr : part_.get(); }

 private:
  EngineRef engine_;
  std::unique_ptr<T> part_;
};

}  // namespace headrace::detail
