#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "headrace/channel/completion_queue.hpp"
#include "headrace/engine/ended_queue.hpp"

namespace headrace {

/// Gives the requests of any engines as they end, each with a value of the caller's, in constant time. Any
/// threads may make its calls, also at once. `Value` is any movable type. Destroying the queue cancels the
/// requests that it owns, and only then destroys their values.
template <class Value = std::uint64_t>
class EngineQueue {
 public:
  /// Takes the request, which gives exactly one completion, even if it is empty or has ended already. Throws
  /// `Errc::invalid_handle` if the request is running and a queue watches it, and the caller then keeps it.
  void add(EngineRequest&& request, Value value) {
    insert(request, std::move(value), detail::QueueEntry::Role::owner);
    detail::Internals::of(request) = {};
  }

  /// Does the same, but the caller keeps the request, and may wait for it, cancel it or destroy it. The
  /// completion never has `Result::buffer`.
  void watch(const EngineRequest& request, Value value) {
    insert(request, std::move(value), detail::QueueEntry::Role::watcher);
  }

  /// Counts the requests that have not been popped, whether or not they have ended.
  [[nodiscard]] std::size_t size() const noexcept { return impl_ ? impl_->size() : 0; }

  /// The next completion, if one is waiting.
  [[nodiscard]] std::optional<Completion<Value>> try_pop() { return pop(std::chrono::seconds{0}); }

  /// Blocks until a request has ended, and gives nothing on timeout. It waits on an empty queue too, since
  /// another thread may add to it.
  [[nodiscard]] std::optional<Completion<Value>> pop(Timeout timeout = forever) {
    detail::EndedQueue::Lease taken = impl_ ? impl_->take(timeout) : nullptr;
    if (!taken) return std::nullopt;
    auto& entry = static_cast<Entry&>(*taken);
    return Completion<Value>{std::move(*entry.value), entry.collect()};
  }

  /// It is readable while a completion is waiting. The queue keeps it. -1 if the queue is moved from or
  /// inherited through fork. The first call throws if the process has no descriptor left.
  [[nodiscard]] int fd() { return impl_ ? impl_->fd() : -1; }

 private:
  struct Entry final : detail::QueueEntry {
    void clear() noexcept override { value.reset(); }

    std::optional<Value> value;
  };

  void insert(const EngineRequest& request, Value&& value, detail::QueueEntry::Role role) {
    if (!impl_) throw Error{Errc::invalid_handle, "the queue is moved from"};
    detail::EndedQueue::Lease entry = impl_->take_spare();
    if (!entry) entry = impl_->lease(*new Entry);
    static_cast<Entry&>(*entry).value.emplace(std::move(value));
    impl_->add(std::move(entry), detail::Internals::of(request), role);
  }

  std::unique_ptr<detail::EndedQueue, detail::EndedQueue::Deleter> impl_{new detail::EndedQueue};
};

}  // namespace headrace
