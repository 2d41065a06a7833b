#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "headrace/channel/progress/node_base.hpp"
#include "headrace/channel/progress/op_state.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/memory/block_ref_cache.hpp"
#include "headrace/trace/tracer.hpp"

namespace headrace::detail {

/// Holds the part of a node that starts its ops, changes their states and ends them. It does no I/O but
/// tracing.
class NodeOps : public NodeBase {
 public:
  /// It is null unless the node is open and traced.
  [[nodiscard]] const std::shared_ptr<Tracer>& tracer() const noexcept { return tracer_; }
  /// Counts the requests that have ended.
  [[nodiscard]] std::uint64_t completions() const noexcept { return completions_; }

  /// Gives a waiting op. The caller fills it in, and then passes it to `trace_start`.
  Op& new_op(Op::Kind kind, ChannelImpl* channel) {
    Op& op = ops_.acquire();
    set_state(op, Op::State::waiting);
    op.kind = kind;
    op.channel = channel;
    op.tag = 0;
    op.size = 0;
    ++ops_posted_;
    op.sequence = ops_posted_;
    if (op.tail_is_clean) return op;
    op.awaits_done = false;
    op.needs_flush = false;
    op.priority = Priority::bulk;
    op.ipc = Op::IpcState::none;
    op.path = Op::Path::undecided;
    op.failed_piece = 0;
    op.id = 0;
    op.started = 0;
    op.finished = 0;
    return op;
  }

  void trace_start(Op& op, const std::string& peer) noexcept {
    if (tracer_) [[unlikely]] {
      detail::trace_start(*tracer_, op, peer);
    }
  }

  /// Gives a new receive its one piece of memory.
  void set_destination(Op& op, const Piece& piece) noexcept {
    op.uses_cached_ref = true;
    op.memory.assign_unowned(piece);
    block_refs_.acquire(piece.block);
  }

  /// Moves a running op to its next state. Only `end` may pass `ended`.
  void enter(Op& op, Op::State next) noexcept {
    if (tracer_) [[unlikely]] {
      trace_transition(*tracer_, op, next);
    }
    set_state(op, next);
  }

  /// Every op ends here or in `end_received`. No open rail refers to it by now. One that a closed rail holds
  /// comes here again when that has drained.
  void end(Op& op, std::error_code error) noexcept {
    op.Hook<Queued>::unlink();
    if (op.holds != 0) [[unlikely]] {
      return end_after_drain(op, error);
    }
    op.Hook<Tracked>::unlink();
    op.tail_is_clean = false;
    release_memory(op);
    if (op.list) release_list(op);
    op.pool = {};
    if (error) op.lease = {};
    op.error = ShortCode{error};
    enter(op, Op::State::ended);
    // No request will collect an op that served the peer.
    if (op.serves()) return recycle(op);
    complete(op);
  }

  /// Does the same in less time, for an untraced receive that is in no list and has filled its one piece.
  void end_received(Op& op) noexcept {
    HEADRACE_ASSERT(!tracer_, "a traced receive ends by the general path");
    set_state(op, Op::State::ended);
    op.error = {};
    op.tail_is_clean = true;
    complete(op);
    release_memory(op);
  }

 protected:
  [[nodiscard]] std::uint64_t ops_posted() const noexcept { return ops_posted_; }

  /// The progress loop opens, flushes and closes it.
  std::shared_ptr<Tracer> tracer_;

 private:
  static void set_state(Op& op, Op::State next) noexcept {
    HEADRACE_ASSERT(is_legal(op, next), "an op makes only legal transitions");
    op.state = next;
  }

  /// Tells those who wait that a request's op has ended.
  void complete(Op& op) noexcept {
    ++completions_;
    if (op.watcher != nullptr) op.watcher->on_ended(op);
  }

  void release_memory(Op& op) noexcept {
    if (!op.uses_cached_ref) return op.memory.clear();
    op.uses_cached_ref = false;
    op.memory.reset_unowned();
    block_refs_.release(op.memory.first().block);
  }

  /// A write that has become the send of its notice ends as the write that it was.
  [[gnu::noinline]] static void release_list(Op& op) noexcept {
    if (op.notice == Op::NoticeState::sending) {
      op.kind = Op::Kind::write;
      op.size = op.list->local().size();
    }
    op.notice = Op::NoticeState::none;
    op.notice_bytes = std::vector<std::byte>{};
    op.ranges_sent = 0;
    op.list.reset();
  }

  /// A window keeps track of its users until they end.
  [[gnu::noinline, gnu::cold]] void end_after_drain(Op& op, std::error_code error) noexcept {
    if (!op.serves()) op.Hook<Tracked>::unlink();
    op.error = ShortCode{error};
    enter(op, Op::State::draining);
  }

  BlockRefCache block_refs_;
  std::uint64_t ops_posted_ = 0;
  std::uint64_t completions_ = 0;
};

}  // namespace headrace::detail
