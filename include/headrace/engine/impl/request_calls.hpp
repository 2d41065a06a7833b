#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/core/linkage.hpp"
#include "headrace/engine/impl/channel_impl.hpp"

// This file has the calls of an engine's requests.
namespace headrace {
namespace detail {

/// Asks the op's thread to cancel it, and does not wait.
inline void begin_cancel(EngineOp& op) noexcept {
  if (op.ended.is_set() || op.cancel_posted.exchange(true, std::memory_order_relaxed)) return;
  op.retain();
  op.channel->main().thread.post<&EngineOp::cancel>(op);
}

/// Spins before it sleeps, but only while that pays, since a progress thread may need this core.
inline bool await_end(EngineOp& op, Timeout timeout) noexcept {
  if (op.ended.is_set()) return true;
  static thread_local AdaptiveSpin spin{std::chrono::microseconds{20}};
  const Duration spin_time =
      std::min({spin.time(), timeout.duration(), op.channel->engine()->options.max_spin});
  const Instant start = std::chrono::steady_clock::now();
  for (Duration spent{}; spent < spin_time; spent = std::chrono::steady_clock::now() - start) {
    relax();
    if (!op.ended.is_set()) continue;
    spin.on_hit(spent);
    return true;
  }
  spin.on_miss();
  return op.ended.wait(after(start, timeout.duration()));
}

/// The request must have ended.
inline Result result_of(const EngineOpRef& request, bool with_lease) noexcept {
  if (EngineOp* const op = request.get()) return op->collect(with_lease);
  return {request.why_unusable(), 0, {}, {}};
}

HEADRACE_CALL EngineOp* EngineOpRef::get() const noexcept {
  return op_ != nullptr && !op_->fork_detector.forked() ? op_ : nullptr;
}

HEADRACE_CALL Errc EngineOpRef::why_unusable() const noexcept {
  if (op_ != nullptr) return Errc::forked;
  return error_ != Errc{} ? error_ : Errc::invalid_handle;
}

HEADRACE_CALL EngineOpRef EngineOpRef::share() const noexcept {
  if (get() == nullptr) return EngineOpRef{why_unusable()};
  op_->retain();
  return EngineOpRef{*op_};
}

HEADRACE_CALL void EngineOpRef::release() noexcept {
  if (get() != nullptr) op_->release();
}

}  // namespace detail

HEADRACE_CALL bool EngineRequest::done() const noexcept {
  const detail::EngineOp* const op = impl_.get();
  return op == nullptr || op->ended.is_set();
}

HEADRACE_CALL RequestState EngineRequest::state() const noexcept {
  if (!impl_) return RequestState::empty;
  RequestState state = RequestState::ended;
  if (done()) return state;
  const detail::EngineOp& op = *impl_.get();
  op.channel->main().thread.call([&] { state = op.channel->state_of(op); });
  return state;
}

HEADRACE_CALL Result EngineRequest::wait(Timeout timeout) & {
  detail::EngineOp* const op = impl_.get();
  if (op != nullptr && !detail::await_end(*op, timeout)) return {Errc::timed_out, 0, {}, {}};
  return detail::result_of(impl_, true);
}

HEADRACE_CALL Result EngineRequest::wait(Timeout timeout) && {
  detail::EngineOp* const op = impl_.get();
  const bool in_time = op == nullptr || detail::await_end(*op, timeout);
  Result result = cancel();
  if (!in_time && result.error == Errc::cancelled) result.error = Errc::timed_out;
  return result;
}

HEADRACE_CALL Result EngineRequest::cancel() {
  end_early();
  return detail::result_of(impl_, true);
}

HEADRACE_CALL void EngineRequest::end_early() noexcept {
  if (done()) return;
  detail::begin_cancel(*impl_.get());
  detail::await_end(*impl_.get(), forever);
}

}  // namespace headrace
