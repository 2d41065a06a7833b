#pragma once

#include <utility>

#include "headrace/channel/request.hpp"

namespace headrace {

namespace detail {

struct EngineOp;
class EndedQueue;

/// Holds a counted reference to an engine's op, or else the error of a request that never had one.
class EngineOpRef {
 public:
  EngineOpRef() = default;
  /// Takes over a reference that has been counted.
  explicit EngineOpRef(EngineOp& counted) noexcept : op_{&counted} {}
  explicit EngineOpRef(Errc error) noexcept : error_{error} {}
  EngineOpRef(EngineOpRef&& other) noexcept
      : op_{std::exchange(other.op_, nullptr)}, error_{std::exchange(other.error_, {})} {}

  EngineOpRef& operator=(EngineOpRef other) noexcept {
    std::swap(op_, other.op_);
    std::swap(error_, other.error_);
    return *this;
  }

  ~EngineOpRef() {
    if (op_ != nullptr) release();
  }

  explicit operator bool() const noexcept { return op_ != nullptr || error_ != Errc{}; }
  [[nodiscard]] EngineOpRef share() const noexcept;
  /// It is null if there is no op, and in a forked child.
  [[nodiscard]] EngineOp* get() const noexcept;
  /// Says why `get` gives null.
  [[nodiscard]] Errc why_unusable() const noexcept;

 private:
  void release() noexcept;

  EngineOp* op_ = nullptr;
  Errc error_{};
};

}  // namespace detail

/// One operation on an `EngineChannel`. It ends exactly once, and after that nothing touches its memory. Any
/// threads may make its calls, also at once. It may outlive its channel and its engine.
class [[nodiscard]] EngineRequest {
 public:
  /// An empty request, whose result is `Errc::invalid_handle`.
  EngineRequest() = default;
  EngineRequest(EngineRequest&&) noexcept = default;

  /// Cancels the request that is replaced.
  EngineRequest& operator=(EngineRequest&& other) noexcept {
    if (this != &other) {
      end_early();
      impl_ = std::move(other.impl_);
    }
    return *this;
  }

  /// Cancels.
  ~EngineRequest() { end_early(); }

  /// False when default-constructed or moved from.
  explicit operator bool() const noexcept { return static_cast<bool>(impl_); }

  /// Whether its result is ready, as that of an empty request is. It never blocks.
  [[nodiscard]] bool done() const noexcept;

  /// While the request runs, this waits for an answer from its progress thread. `done` is much cheaper.
  [[nodiscard]] RequestState state() const noexcept;

  /// Blocks until the request ends. After `Errc::timed_out` it is still running.
  Result wait(Timeout timeout = forever) &;

  /// The same, but a temporary is cancelled when the time is up. It may succeed in that moment.
  Result wait(Timeout timeout = forever) &&;

  /// Ends the request without the peer's help, and gives its final result, which may be success. One that has
  /// begun gets `Options::cancel_grace` to finish, and then its channel aborts.
  Result cancel();

 private:
  friend detail::Internals;

  explicit EngineRequest(detail::EngineOpRef impl) noexcept : impl_{std::move(impl)} {}

  /// Cancels, and leaves the result to be collected.
  void end_early() noexcept;

  detail::EngineOpRef impl_;
};

}  // namespace headrace
