#pragma once

#include <cstddef>
#include <cstdint>
#include <system_error>
#include <utility>

#include "headrace/channel/progress/node_base.hpp"
#include "headrace/core/time.hpp"
#include "headrace/memory/buffer.hpp"

namespace headrace {

class AnyNode;
class Channel;

namespace detail {

template <class Value>
class QueuedRequests;

}  // namespace detail

/// How far a request has got.
enum class RequestState : std::uint8_t {
  /// It is default-constructed or moved from.
  empty,
  /// It waits for the peer or for its turn.
  waiting,
  /// Its transfer has begun, so cancelling it may abort the channel.
  moving,
  ended,
};

/// How a request ended.
struct Result {
  std::error_code error;
  /// The bytes moved. After `short_buffer` or `pool_exhausted`, the size needed. See also `piece`.
  std::size_t size = 0;
  Tag tag;
  /// A receive into a pool: the lease that holds the message. Only the first result of a request has it.
  Buffer buffer;

  /// After a list was refused: the index of its first piece at fault. That is 0 if the fault is the window's.
  [[nodiscard]] std::size_t piece() const noexcept { return error ? size : 0; }
};

/// One operation on a channel. It ends exactly once, and after that nothing touches its memory. It
/// belongs to the node's thread, and may outlive its channel and its node. Failures come in its result.
class [[nodiscard]] Request {
 public:
  /// An empty request, whose result is `Errc::invalid_handle`.
  Request() = default;

  Request(Request&& other) noexcept { take(other); }

  /// Cancels the request that is replaced.
  [[gnu::always_inline]] Request& operator=(Request&& other) noexcept {
    if (this != &other) {
      if (op_ != nullptr) cancel_and_discard();
      take(other);
    }
    return *this;
  }

  /// Cancels.
  [[gnu::always_inline]] ~Request() {
    if (op_ != nullptr) cancel_and_discard();
  }

  /// False when default-constructed or moved from.
  explicit operator bool() const noexcept { return state_ != State::empty; }

  /// Whether its result is ready, as that of an empty request is. It never polls.
  [[nodiscard]] bool done() const noexcept { return !running(); }

  /// It never polls.
  [[nodiscard]] RequestState state() const noexcept {
    if (state_ == State::empty) return RequestState::empty;
    if (!running()) return RequestState::ended;
    return op_->state < detail::Op::State::moving ? RequestState::waiting : RequestState::moving;
  }

  /// Whether it has ended. Polls the node once if need be, and never blocks.
  bool test();

  /// Progresses the whole node until the request ends. After `Errc::timed_out` or `Errc::interrupted`
  /// it is still running.
  [[gnu::always_inline]] Result wait(Timeout timeout = forever) & {
    const Errc interruption = wait_if_running(timeout);
    return interruption == Errc{} ? collect() : Result{interruption, 0, {}, {}};
  }

  /// The same, but a temporary is cancelled when the wait ends early. It may succeed in that moment.
  [[gnu::always_inline]] Result wait(Timeout timeout = forever) && {
    const Errc interruption = wait_if_running(timeout);
    return interruption == Errc{} ? collect() : cancel_after(interruption);
  }

  /// Ends the request without the peer's help, and gives its final result, which may be success. One
  /// that has begun gets `Options::cancel_grace` to finish, and then its channel aborts. Requests that are
  /// cancelled one after another share one grace, in which the whole node progresses.
  Result cancel();

 private:
  friend AnyNode;
  friend Channel;
  friend detail::Internals;
  template <class>
  friend class detail::QueuedRequests;

  enum class State : std::uint8_t { empty, uncollected, collected };

  Request(detail::NodeBase& node, detail::Op& op) noexcept
      : node_{node}, op_{&op}, state_{State::uncollected} {}

  /// Makes the request of a send that was complete when it was posted.
  Request(detail::NodeBase& node, Tag tag, std::size_t size) noexcept
      : node_{node}, size_{size}, tag_{tag}, state_{State::uncollected} {}

  explicit Request(Errc error) noexcept : error_{error}, state_{State::uncollected} {}

  [[nodiscard]] bool running() const noexcept {
    return op_ != nullptr && !op_->ended() && !node_.base()->forked();
  }

  [[gnu::always_inline]] void take(Request& other) noexcept {
    node_ = std::move(other.node_);
    op_ = std::exchange(other.op_, nullptr);
    size_ = other.size_;
    tag_ = other.tag_;
    error_ = other.error_;
    state_ = std::exchange(other.state_, State::empty);
  }

  /// Gives why the wait ended early, if it did.
  [[gnu::always_inline]] Errc wait_if_running(Timeout timeout) {
    detail::NodeBase* const node = node_.base();
    HEADRACE_ASSERT_EXCLUSIVE(node);
    if (running()) return wait_for(*node, *op_, timeout);
    if (node != nullptr && node->unflushed()) flush_posted(*node);
    return {};
  }

  [[gnu::always_inline]] Result collect() noexcept {
    detail::NodeBase* const node = node_.base();
    HEADRACE_ASSERT_EXCLUSIVE(node);
    if (node == nullptr || node->forked() || (op_ != nullptr ? op_->error : error_)) [[unlikely]] {
      const std::error_code error = collect_failure();
      return {error, size_, tag_, {}};
    }
    state_ = State::collected;
    if (op_ == nullptr) return {detail::success, size_, tag_, {}};
    detail::Op& op = *std::exchange(op_, nullptr);
    size_ = op.size;
    tag_ = {op.tag};
    node->recycle(op);
    return {detail::success, size_, tag_,
            op.tail_is_clean ? Buffer{} : detail::Internals::make<Buffer>(std::move(op.lease))};
  }

  static Errc wait_for(detail::NodeBase& node, const detail::Op& op, Timeout timeout);
  static void flush_posted(detail::NodeBase& node);
  /// Cancels, and leaves the result to be collected.
  void end_early();
  std::error_code collect_failure() noexcept;
  Result cancel_after(Errc interruption);
  void cancel_and_discard() noexcept;

  detail::NodeRef node_;
  /// It is null once its outcome has been copied here.
  detail::Op* op_ = nullptr;
  std::size_t size_ = 0;
  Tag tag_;
  detail::ShortCode error_;
  State state_ = State::empty;
};

}  // namespace headrace
