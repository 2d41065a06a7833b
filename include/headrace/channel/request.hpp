#pragma once

#include <cstddef>
#include <cstdint>
#include <system_error>
#include <utility>

#include "headrace/channel/engine/engine_ref.hpp"
#include "headrace/channel/link.hpp"
#include "headrace/memory/buffer.hpp"

namespace headrace {

class AnyNode;
class Channel;

/// How a request ended.
struct Result {
  std::error_code error;
  /// The bytes moved. After `short_buffer` or `pool_exhausted`, the size needed.
  std::size_t size = 0;
  Tag tag;
  /// A receive into a pool: the lease that holds the message.
  Buffer buffer;
};

/// One operation on a channel. It ends exactly once, and after that nothing touches its memory. It
/// belongs to the node's thread, and may outlive its channel and its node.
class [[nodiscard]] Request {
 public:
  Request() = default;

  Request(Request&& other) noexcept { take(other); }

  /// Cancels the request that is replaced.
  Request& operator=(Request&& other) noexcept {
    if (this != &other) {
      drop();
      take(other);
    }
    return *this;
  }

  /// Cancels.
  ~Request() { drop(); }

  /// False when default-constructed or moved from.
  explicit operator bool() const noexcept { return state_ != State::empty; }

  /// Whether it has ended. Polls the node once if need be.
  bool test() {
    if (engine_.usable()) running() ? static_cast<void>(engine_->poll()) : engine_->send_off();
    return !running();
  }

  /// Progresses the whole node until the request ends. After `Errc::timed_out` or `Errc::interrupted`
  /// it is still running.
  Result wait(Timeout timeout = forever) & {
    const Errc early = run(timeout);
    return early == Errc{} ? collect() : Result{early, 0, {}, {}};
  }

  /// The same, but a temporary is cancelled when the wait ends early. It may succeed in that moment.
  Result wait(Timeout timeout = forever) && {
    const Errc early = run(timeout);
    if (early == Errc{}) return collect();
    Result result = cancel();
    if (result.error == Errc::cancelled) result.error = early;
    return result;
  }

  /// Ends the request without the peer's help, and gives its final result, which may be success. One
  /// that has begun gets `Options::cancel_grace` to finish, and then its channel aborts.
  Result cancel() {
    if (running()) op_->link->cancel(*op_);
    return collect();
  }

 private:
  friend AnyNode;
  friend Channel;
  friend detail::Inside;

  enum class State : std::uint8_t { empty, uncollected, collected };

  Request(detail::Engine& engine, detail::Op& op) noexcept
      : engine_{engine}, op_{&op}, state_{State::uncollected} {}

  /// A send that is born complete.
  Request(detail::Engine& engine, Tag tag, std::size_t size) noexcept
      : engine_{engine}, size_{size}, tag_{tag}, state_{State::uncollected} {}

  explicit Request(Errc error) noexcept : error_{error}, state_{State::uncollected} {}

  [[nodiscard]] bool running() const noexcept {
    return op_ != nullptr && !op_->ended() && !engine_->forked();
  }

  void take(Request& other) noexcept {
    engine_ = std::move(other.engine_);
    op_ = std::exchange(other.op_, nullptr);
    error_ = other.error_;
    size_ = other.size_;
    tag_ = other.tag_;
    state_ = std::exchange(other.state_, State::empty);
  }

  void drop() noexcept {
    if (op_ != nullptr) static_cast<void>(cancel());
  }

  /// Gives why the wait ended early, if it did.
  Errc run(Timeout timeout) {
    if (running()) return block(timeout);
    if (engine_.usable()) engine_->send_off();
    return {};
  }

  Errc block(Timeout timeout) {
    switch (engine_->wait([op = op_](bool) { return op->ended(); }, timeout)) {
      case detail::Engine::Outcome::timed_out: return Errc::timed_out;
      case detail::Engine::Outcome::interrupted: return Errc::interrupted;
      default: return {};
    }
  }

  [[gnu::flatten]] Result collect() noexcept {
    if (state_ == State::empty) return {Errc::invalid_handle, 0, {}, {}};
    state_ = State::collected;
    if (engine_.forked()) return {Errc::forked, 0, {}, {}};
    if (op_ == nullptr) return {error_, size_, tag_, {}};
    detail::Op& op = *std::exchange(op_, nullptr);
    error_ = op.error;
    size_ = !error_ || error_ == Errc::short_buffer || error_ == Errc::pool_exhausted ? op.size : 0;
    tag_ = {op.tag};
    engine_->recycle(op);
    return {error_, size_, tag_, detail::Inside::make<Buffer>(std::move(op.lease))};
  }

  detail::EngineRef engine_;
  /// Null once its outcome has been copied here.
  detail::Op* op_ = nullptr;
  std::error_code error_ = detail::no_error();
  std::size_t size_ = 0;
  Tag tag_;
  State state_ = State::empty;
};

}  // namespace headrace
