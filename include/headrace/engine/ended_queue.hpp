#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "headrace/core/list.hpp"
#include "headrace/engine/request.hpp"
#include "headrace/thread/ready_signal.hpp"

namespace headrace::detail {

/// Holds one request of a queue. `EngineQueue` derives from it, to add the caller's value.
struct QueueEntry : Hook<> {
  /// An owner cancels its request when the queue is destroyed, and takes the lease of its result.
  enum class Role : std::uint8_t { owner, watcher };

  virtual ~QueueEntry() = default;
  /// Destroys the value.
  virtual void clear() noexcept = 0;
  /// The request must have ended.
  Result collect() noexcept;

  EngineOpRef request;
  Role role = Role::owner;
  EndedQueue* queue = nullptr;
};

/// Implements `EngineQueue`, whatever its values are. It owns its entries, and reuses them. Its calls are
/// defined in engine/impl/queue_calls.hpp.
class EndedQueue {
 public:
  /// Ends the queue's requests before it deletes the queue. A forked child leaks it.
  struct Deleter {
    void operator()(EndedQueue* queue) const noexcept;
  };

  struct Recycler {
    void operator()(QueueEntry* entry) const noexcept;
  };

  /// Holds an entry that is in no list, and gives it back for reuse.
  using Lease = std::unique_ptr<QueueEntry, Recycler>;

  /// It is null if no entry is spare. Throws `Errc::forked`.
  Lease take_spare();

  /// Takes a new entry.
  Lease lease(QueueEntry& added) noexcept {
    added.queue = this;
    return Lease{&added};
  }

  void add(Lease entry, const EngineOpRef& request, QueueEntry::Role role);
  /// Gives an entry whose request has ended, or null on timeout.
  Lease take(Timeout timeout);
  /// A progress thread calls this.
  void on_ended(QueueEntry& entry) noexcept;
  [[nodiscard]] std::size_t size() noexcept;
  [[nodiscard]] int fd();

 private:
  void move_to_ended(QueueEntry& entry) noexcept;
  void end_all() noexcept;

  ForkDetector fork_detector_;
  /// It guards all that follows, and is never held for long.
  std::mutex mutex_;
  std::condition_variable changed_;
  List<QueueEntry> running_;
  List<QueueEntry> ended_;
  List<QueueEntry> spare_;
  std::size_t size_ = 0;
  ReadySignal signal_;
};

}  // namespace headrace::detail
