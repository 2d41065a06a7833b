#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "headrace/channel/node.hpp"
#include "headrace/channel/queued_requests.hpp"

namespace headrace {

/// Gives the requests that were added to it as they end, each with a value of the caller's, in constant time
/// however many are running. It belongs to its node's thread, and may outlive the node. `Value` is any
/// movable type. Destroying the queue cancels its requests, and only then destroys their values.
template <class Value = std::uint64_t>
class CompletionQueue {
 public:
  /// Throws `Errc::invalid_handle` for an empty node, and `Errc::forked` for an inherited one.
  explicit CompletionQueue(AnyNode& node)
      : impl_{std::make_unique<detail::QueuedRequests<Value>>(detail::Internals::of(node))} {}

  /// Takes the request, which gives exactly one completion, even if it is empty or has ended already. Throws
  /// `Errc::invalid_handle` if the request is another node's or the queue is moved from, and the caller then
  /// keeps the request.
  Ticket add(Request&& request, Value value) {
    if (!impl_) throw Error{Errc::invalid_handle, "the completion queue is moved from"};
    return impl_->add(std::move(request), std::move(value));
  }

  /// Ends the request as `Request::cancel` does. Its completion is still to be popped. A ticket whose
  /// completion has been popped, or which is another queue's, has no effect.
  void cancel(Ticket ticket) {
    if (impl_) impl_->cancel(ticket);
  }

  /// It is `empty` once the completion has been popped. It never polls.
  [[nodiscard]] RequestState state(Ticket ticket) const noexcept {
    return impl_ ? impl_->state(ticket) : RequestState::empty;
  }

  /// Counts the requests that were added and not yet popped, whether or not they have ended.
  [[nodiscard]] std::size_t size() const noexcept { return impl_ ? impl_->size() : 0; }

  /// The next completion. Polls the node once if none is waiting, and never blocks.
  [[nodiscard]] std::optional<Completion<Value>> try_pop() {
    if (!impl_) return std::nullopt;
    impl_->poll();
    return impl_->take();
  }

  /// Progresses the whole node until a request has ended. Gives nothing on timeout, after `AnyNode::wake`, or
  /// when the queue is empty.
  [[nodiscard]] std::optional<Completion<Value>> pop(Timeout timeout = forever) {
    if (!impl_) return std::nullopt;
    impl_->wait(timeout);
    return impl_->take();
  }

  /// Works like `AnyNode::arm`, and is also false while a completion is waiting. True: sleep until `fd` is
  /// readable, then `try_pop`. False: `try_pop` first.
  [[nodiscard]] bool arm() { return impl_ && impl_->arm(); }

  /// The node's descriptor, or -1 once the node is gone.
  [[nodiscard]] int fd() const noexcept { return impl_ ? impl_->fd() : -1; }

 private:
  friend detail::Internals;

  std::unique_ptr<detail::QueuedRequests<Value>> impl_;
};

}  // namespace headrace
