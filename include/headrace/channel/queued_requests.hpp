#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "headrace/channel/request.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/object_pool.hpp"
#include "headrace/core/random.hpp"

namespace headrace {

/// A request that has ended: the value that it was added with, and its result.
template <class Value = std::uint64_t>
struct Completion {
  Value value;
  Result result;
};

/// Names a request in a `CompletionQueue`. It may be copied, and kept for any time. A default one names none.
class Ticket {
 public:
  Ticket() = default;

 private:
  template <class>
  friend class detail::QueuedRequests;

  Ticket(detail::OpWatcher& entry, std::uint64_t serial) noexcept : entry_{&entry}, serial_{serial} {}

  detail::OpWatcher* entry_ = nullptr;
  std::uint64_t serial_ = 0;
};

namespace detail {

/// Holds the part of a completion queue that does not depend on its values. The calls that run the node are
/// defined in channel/calls.hpp.
class EndedRequests {
 public:
  /// Polls the node unless a request has ended. Either way, posted work is put on its way.
  void poll();
  /// Runs the node until a request has ended, if any is running.
  void wait(Timeout timeout);
  [[nodiscard]] bool arm();
  [[nodiscard]] int fd() const noexcept;
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 protected:
  explicit EndedRequests(const NodeRef& node) : node_{node.require<NodeBase>()} {}

  NodeRef node_;
  /// The entries are in the order in which their requests ended.
  List<OpWatcher> ended_;
  std::size_t size_ = 0;
};

/// Implements a completion queue. Each request has an entry, which its op puts in `ended_` as it ends.
template <class Value>
class QueuedRequests : public EndedRequests {
 public:
  explicit QueuedRequests(const NodeRef& node) : EndedRequests{node} {}
  QueuedRequests(const QueuedRequests&) = delete;
  QueuedRequests& operator=(const QueuedRequests&) = delete;

  ~QueuedRequests() {
    // A value may own memory that another entry's request uses, so every request ends first.
    entries_.for_each([](Entry& entry) { entry.request = {}; });
  }

  Ticket add(Request&& request, Value&& value) {
    HEADRACE_ASSERT_EXCLUSIVE(node_.base());
    const NodeBase* const owner = request.node_.base();
    if (owner != nullptr && owner != node_.base()) {
      throw Error{Errc::invalid_handle, "the request and the completion queue belong to different nodes"};
    }
    Entry& entry = entries_.acquire();
    entry.value.emplace(std::move(value));
    entry.request = std::move(request);
    entry.serial = next_serial_;
    ++next_serial_;
    ++size_;
    if (entry.request.running()) {
      entry.watch(*entry.request.op_, ended_);
    } else {
      ended_.push_back(entry);
    }
    return {entry, entry.serial};
  }

  void cancel(Ticket ticket) {
    HEADRACE_ASSERT_EXCLUSIVE(node_.base());
    if (Entry* const entry = find(ticket)) entry->request.end_early();
  }

  [[nodiscard]] RequestState state(Ticket ticket) const noexcept {
    HEADRACE_ASSERT_EXCLUSIVE(node_.base());
    const Entry* const entry = find(ticket);
    if (entry == nullptr) return RequestState::empty;
    return entry->request.done() ? RequestState::ended : entry->request.state();
  }

  /// Gives the next completion. It neither polls nor rings a doorbell.
  std::optional<Completion<Value>> take() {
    HEADRACE_ASSERT_EXCLUSIVE(node_.base());
    if (ended_.empty() && size_ != 0 && node_.forked()) [[unlikely]] {
      end_inherited();
    }
    if (ended_.empty()) return std::nullopt;
    Entry& entry = static_cast<Entry&>(*ended_.front());
    std::optional completion{Completion<Value>{std::move(*entry.value), entry.request.collect()}};
    entry.unlink();
    entry.request = {};
    entry.serial = 0;
    entry.value.reset();
    entries_.release(entry);
    --size_;
    return completion;
  }

  /// Gives the value of the running request whose op has this watcher, which must be of such a queue.
  static Value& value_of(OpWatcher& watcher) noexcept { return *static_cast<Entry&>(watcher).value; }

 private:
  struct Entry : OpWatcher {
    /// It is zero while the entry is free.
    std::uint64_t serial = 0;
    Request request;
    std::optional<Value> value;
  };

  [[nodiscard]] Entry* find(Ticket ticket) const noexcept {
    // Another queue's entry may have been freed, so the serial is checked before the pointer is followed.
    if (ticket.serial_ < first_serial_ || ticket.serial_ >= next_serial_) return nullptr;
    auto* const entry = static_cast<Entry*>(ticket.entry_);
    return entry->serial == ticket.serial_ ? entry : nullptr;
  }

  /// No op ends in a forked child, where every request is done, with `Errc::forked`.
  [[gnu::noinline]] void end_inherited() noexcept {
    entries_.for_each([&](Entry& entry) {
      if (entry.serial != 0) ended_.push_back(entry);
    });
  }

  ObjectPool<Entry> entries_;
  /// Serials start at a random place, so that no two queues share any.
  const std::uint64_t first_serial_ = make_secret()[0] / 2 + 1;
  std::uint64_t next_serial_ = first_serial_;
};

}  // namespace detail
}  // namespace headrace
