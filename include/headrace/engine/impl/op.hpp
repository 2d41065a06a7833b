#pragma once

#include <atomic>
#include <boost/lockfree/stack.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/extension.hpp"
#include "headrace/engine/ended_queue.hpp"
#include "headrace/engine/impl/cut.hpp"
#include "headrace/engine/impl/progress_thread.hpp"

namespace headrace::detail {

class EngineChannelImpl;
class OpPool;

/// Tags the list of the ops that are within their grace.
struct Cancelling;

inline std::vector<Slice> slices_of(const Segments& memory) {
  std::vector<Slice> slices;
  slices.reserve(memory.count());
  memory.all_of(0, memory.size(), [&](const Piece& piece) {
    slices.push_back(Internals::make<Slice>(piece));
    return true;
  });
  return slices;
}

/// Holds what a caller asked for, until a progress thread passes it to a `Channel`.
struct Post {
  enum class Kind : std::uint8_t { ready, send, recv, write, read, flush, close, follow };

  [[nodiscard]] bool is_one_sided() const noexcept { return kind == Kind::write || kind == Kind::read; }
  [[nodiscard]] std::uint64_t size() const noexcept { return list ? list->bytes() : memory.size(); }

  Request start(Channel& channel) {
    switch (kind) {
      case Kind::ready: return channel.ready();
      case Kind::flush: return channel.flush();
      case Kind::close: return channel.close();
      default: break;
    }
    if (pool) return channel.recv(tag, *pool);
    if (list) return start_list(channel);
    if (memory.size() == 0) return start_transfer(channel, Slice{});
    if (memory.count() == 1) return start_transfer(channel, Internals::make<Slice>(memory.first()));
    return start_transfer(channel, slices_of(memory));
  }

  /// Lets go of the caller's buffers.
  void clear() noexcept {
    memory.clear();
    list.reset();
    pool.reset();
    notice.reset();
    mark.reset();
  }

  Kind kind = Kind::ready;
  Priority priority = Priority::bulk;
  /// This is the tag of a send or of a notice, or what a receive accepts.
  TagFilter tag;
  WindowToken window;
  std::uint64_t offset = 0;
  /// A transfer has one of these three.
  Segments memory;
  std::optional<PieceList> list;
  std::optional<Pool> pool;
  /// Only a write of a list has this.
  std::optional<std::vector<std::byte>> notice;
  /// Only a `follow` has this. It never reaches a `Channel`, since it must hold back the parts of every
  /// thread.
  std::unique_ptr<StreamMark> mark;

 private:
  Request start_list(Channel& channel) const {
    if (kind == Kind::read) return channel.read(window, *list, priority);
    if (notice) return channel.write(window, *list, Notice{{tag.tag}, *notice}, priority);
    return channel.write(window, *list, priority);
  }

  template <class Data>
  Request start_transfer(Channel& channel, const Data& data) const {
    switch (kind) {
      case Kind::send: return channel.send({tag.tag}, data, priority);
      case Kind::recv: return channel.recv(tag, data);
      case Kind::write: return channel.write(window, offset, data, priority);
      default: return channel.read(window, offset, data, priority);
    }
  }
};

/// Holds one request of an engine's, or one part of such a request. The engine reuses ops.
///
/// The caller fills in a request, and from then on it belongs to its channel's main thread until it has
/// ended. The main thread lends a part to the thread of the part's member, which gives it back when it ends.
struct alignas(cache_line) EngineOp final : RequestOwner, Hook<>, Hook<Cancelling> {
  enum class Stage : std::uint8_t {
    /// It waits behind a flush, a close or a `follow`, or is one that waits to begin.
    held,
    /// It is one request of the main channel.
    whole,
    /// Its payload moves in parts.
    spread,
    /// It is a `ready` or a `close` that the main channel has finished, and that waits for the others.
    awaiting_members,
    /// It is a flush or a close that has been passed on to the further channels.
    on_members,
    ended,
  };

  explicit EngineOp(OpPool& owner) : pool{owner} {}

  void retain() noexcept { references.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept;

  // These are the commands about an op. They are defined in channel_impl.hpp, and each but `start_part` and
  // `on_request_ended` takes over a reference.

  void start();
  void cancel();
  void start_part();
  void cancel_part();
  void on_part_returned();
  void on_request_ended(Result outcome) override;

  /// Lets callers see the result.
  void publish(ProgressThread& thread) noexcept {
    has_sleepers = ended.set_without_waking();
    thread.defer<&EngineOp::notify>(*this);
  }

  /// Gives the result of an op that has ended. Only the first caller to ask gets the lease.
  Result collect(bool with_lease) noexcept {
    const bool first = with_lease && !lease_taken.exchange(true, std::memory_order_relaxed);
    return {result.error, result.size, result.tag, first ? std::move(result.buffer) : Buffer{}};
  }

  // Any thread may use these.

  OpPool& pool;
  const ForkDetector fork_detector;
  std::shared_ptr<EngineChannelImpl> channel;
  std::atomic<unsigned> references{0};
  Event ended;
  std::atomic<bool> cancel_posted{false};
  std::atomic<bool> lease_taken{false};
  /// This is null, or the `QueueEntry` that waits for the op, or the op itself once it is too late for one.
  std::atomic<void*> watcher{nullptr};

  // These belong to the thread that has the op.

  Post post;
  Result result;
  /// It names the node's request, while the op has one.
  std::optional<Ticket> ticket;
  /// A part runs on the member with this index, and moves this range of its parent.
  unsigned member = 0;
  PartRange range;
  /// A part that failed says here why its channel has ended, if it has.
  Failure member_failure;

  // These belong to the main thread, in a part too.

  Stage stage = Stage::held;
  /// It is null unless this is a part.
  EngineOp* parent = nullptr;
  /// This holds the parts that have yet to come back.
  List<EngineOp> parts;
  /// The result has this size once the payload has been cut, since the main channel moves only some of it.
  std::optional<std::uint64_t> spread_size;
  /// The peer took back the message that this part was to receive, so its result does not count.
  bool withdrawn = false;
  /// The op's grace ends then.
  Instant grace_end;
  /// The op was still running then, and so its channel was aborted.
  bool outlasted_grace = false;
  bool has_sleepers = false;

 private:
  void notify() noexcept {
    if (has_sleepers) ended.wake();
    if (auto* const entry = static_cast<QueueEntry*>(watcher.exchange(this, std::memory_order_acq_rel)))
      entry->queue->on_ended(*entry);
    release();
  }
};

/// Keeps the ops that are not in use. Any thread may use it.
class OpPool {
 public:
  OpPool() = default;
  OpPool(const OpPool&) = delete;
  OpPool& operator=(const OpPool&) = delete;

  ~OpPool() {
    spare_.consume_all([](EngineOp* op) { delete op; });
  }

  /// The op has one reference. Its channel keeps the pool alive.
  EngineOp& acquire(std::shared_ptr<EngineChannelImpl> channel, Post::Kind kind) {
    EngineOp* op = nullptr;
    if (!spare_.pop(op)) {
      // The stack has a place for every op, so that giving one back cannot fail.
      spare_.reserve(1);
      op = new EngineOp{*this};
    }
    op->channel = std::move(channel);
    op->references.store(1, std::memory_order_relaxed);
    op->ended.reset();
    op->cancel_posted.store(false, std::memory_order_relaxed);
    op->lease_taken.store(false, std::memory_order_relaxed);
    op->watcher.store(nullptr, std::memory_order_relaxed);
    op->post.kind = kind;
    op->stage = EngineOp::Stage::held;
    op->parent = nullptr;
    op->spread_size.reset();
    op->withdrawn = false;
    op->outlasted_grace = false;
    return *op;
  }

  void give_back(EngineOp& op) noexcept {
    // This may be the last reference to the engine, and so goes last.
    const std::shared_ptr<EngineChannelImpl> channel = std::move(op.channel);
    op.post.clear();
    op.result = {};
    if (!spare_.bounded_push(&op)) delete &op;
  }

 private:
  boost::lockfree::stack<EngineOp*> spare_{0};
};

inline void EngineOp::release() noexcept {
  if (references.fetch_sub(1, std::memory_order_acq_rel) == 1) pool.give_back(*this);
}

}  // namespace headrace::detail
