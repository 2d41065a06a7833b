#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <mutex>
#include <utility>

#include "headrace/core/linkage.hpp"
#include "headrace/engine/impl/channel_impl.hpp"

// This file has the calls of an engine's requests, and of the queues that hold them.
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

HEADRACE_CALL Result QueueEntry::collect() noexcept { return result_of(request, role == Role::owner); }

HEADRACE_CALL void EndedQueue::Deleter::operator()(EndedQueue* queue) const noexcept {
  if (queue->fork_detector_.forked()) return;
  queue->end_all();
  for (List<QueueEntry>* const list : {&queue->ended_, &queue->spare_}) {
    while (QueueEntry* const entry = list->pop_front()) delete entry;
  }
  delete queue;
}

HEADRACE_CALL void EndedQueue::Recycler::operator()(QueueEntry* entry) const noexcept {
  entry->request = {};
  entry->clear();
  const std::lock_guard lock{entry->queue->mutex_};
  entry->queue->spare_.push_front(*entry);
}

HEADRACE_CALL EndedQueue::Lease EndedQueue::take_spare() {
  if (fork_detector_.forked()) throw Error{Errc::forked};
  const std::lock_guard lock{mutex_};
  return Lease{spare_.pop_front()};
}

HEADRACE_CALL void EndedQueue::add(Lease entry, const EngineOpRef& request, QueueEntry::Role role) {
  entry->request = request.share();
  entry->role = role;
  EngineOp* const op = request.get();
  const std::lock_guard lock{mutex_};
  void* watcher = nullptr;
  if (op != nullptr && !op->ended.is_set() && op->watcher.compare_exchange_strong(watcher, entry.get())) {
    running_.push_back(*entry.release());
  } else if (op == nullptr || op->ended.is_set()) {
    move_to_ended(*entry.release());
  } else {
    throw Error{Errc::invalid_handle, "a queue is watching the request already"};
  }
  ++size_;
}

HEADRACE_CALL EndedQueue::Lease EndedQueue::take(Timeout timeout) {
  if (fork_detector_.forked()) return nullptr;
  std::unique_lock lock{mutex_};
  if (ended_.empty()) {
    const Instant deadline = after(std::chrono::steady_clock::now(), timeout.duration());
    if (!wait_until(changed_, lock, deadline, [&] { return !ended_.empty(); })) return nullptr;
  }
  QueueEntry* const entry = ended_.pop_front();
  --size_;
  signal_.set(!ended_.empty());
  return Lease{entry};
}

HEADRACE_CALL void EndedQueue::on_ended(QueueEntry& entry) noexcept {
  // The queue may be destroyed as soon as the mutex is free.
  const std::lock_guard lock{mutex_};
  move_to_ended(entry);
}

HEADRACE_CALL std::size_t EndedQueue::size() noexcept {
  if (fork_detector_.forked()) return 0;
  const std::lock_guard lock{mutex_};
  return size_;
}

HEADRACE_CALL int EndedQueue::fd() {
  if (fork_detector_.forked()) return -1;
  const std::lock_guard lock{mutex_};
  signal_.open();
  return signal_.fd();
}

inline void EndedQueue::move_to_ended(QueueEntry& entry) noexcept {
  entry.unlink();
  ended_.push_back(entry);
  signal_.set(true);
  changed_.notify_one();
}

/// All cancels begin before any is waited for, so that they share one grace.
inline void EndedQueue::end_all() noexcept {
  List<QueueEntry> awaited;
  std::unique_lock lock{mutex_};
  while (QueueEntry* const entry = running_.pop_front()) {
    awaited.push_back(*entry);
    EngineOp& op = *entry->request.get();
    if (entry->role == QueueEntry::Role::owner) {
      // If the op's thread has stopped, the cancel runs here, and takes the mutex.
      lock.unlock();
      begin_cancel(op);
      lock.lock();
    } else if (void* own = entry; op.watcher.compare_exchange_strong(own, nullptr)) {
      move_to_ended(*entry);
    }
  }
  changed_.wait(lock, [&] { return awaited.empty(); });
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
