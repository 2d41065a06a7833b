#pragma once

#include <chrono>
#include <cstddef>
#include <mutex>

#include "headrace/core/linkage.hpp"
#include "headrace/engine/impl/request_calls.hpp"

// This file has the calls of the queues that hold an engine's requests.
namespace headrace::detail {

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

}  // namespace headrace::detail
