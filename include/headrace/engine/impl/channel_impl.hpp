#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "headrace/channel/progress/message_splitter.hpp"
#include "headrace/engine/impl/channel_group.hpp"

namespace headrace::detail {

/// Runs the ops of an engine's channel: it cuts the large ones into parts, keeps flushes and closes behind
/// those, and times the grace of those that are cancelled. Every call is for the main channel's thread.
class EngineChannelImpl final : public ChannelGroup, private MessageSplitter, private Review {
 public:
  EngineChannelImpl(std::shared_ptr<EngineImpl> engine, unsigned main_thread)
      : ChannelGroup{std::move(engine), main_thread} {}

  /// Call this once the main channel is there, and before it has any request of a caller's.
  void split_messages() noexcept {
    if (engine()->thread_count() > 1) split_messages_by(main().channel, *this);
  }

  void start(EngineOp& op) {
    if (!main().thread.has_node()) return publish(op, Errc::invalid_handle);
    // What is held may depend on the peer's sends, so receiving must neither wait nor go on past a close.
    if (op.post.kind == Kind::recv || (held_.empty() && !must_wait(op))) return begin(op);
    hold(held_, op);
    if (op.post.kind == Kind::close && main().is_running()) stop_receiving(main().channel);
  }

  void cancel(EngineOp& op) {
    if (op.stage == Stage::ended) return;
    if (!has_begun(op)) return withdraw(op);
    op.grace_end = after(std::chrono::steady_clock::now(), engine()->options.cancel_grace);
    cancelling_.push_back(op);
    main().thread.add(*this);
  }

  [[nodiscard]] RequestState state_of(const EngineOp& op) {
    if (op.stage == Stage::ended) return RequestState::ended;
    const bool moving = op.stage == Stage::spread ||
                        (op.ticket && main().thread.requests().state(*op.ticket) != RequestState::waiting);
    return moving ? RequestState::moving : RequestState::waiting;
  }

  /// Takes the result of the op's request on the main channel.
  void on_main_ended(EngineOp& op, Result result) {
    // The parts of a message may be waiting for a peer that will never hear of them.
    if (result.error && op.stage == Stage::spread)
      engine()->attempt([&] { abort_for(result.error, main().failure()); });
    if (!op.result.error) op.result = std::move(result);
    advance(op);
  }

  void on_part_returned(EngineOp& part) {
    EngineOp& op = *part.parent;
    part.Hook<>::unlink();
    --parts_away_;
    if (!part.withdrawn && op.stage != Stage::ended) take_result(op, part);
    if (op.stage != Stage::ended) advance(op);
    if (parts_away_ == 0) resume_awaiting();
  }

 private:
  using Kind = Post::Kind;
  using Stage = EngineOp::Stage;

  // Beginning.

  /// A notice must be on the main channel before a flush or a close is. A close must also know its members.
  [[nodiscard]] bool must_wait(const EngineOp& op) noexcept {
    if (op.post.kind == Kind::follow) return main().is_running() && op.post.mark->is_pending();
    if (op.post.kind == Kind::close) return notices_owed_ != 0 || is_dialling();
    return op.post.kind == Kind::flush && notices_owed_ != 0;
  }

  /// A review lets the op go if the engine stops, when what it waits for may never be reported.
  void hold(List<EngineOp>& list, EngineOp& op) noexcept {
    list.push_back(op);
    main().thread.add(*this);
  }

  void release_held() {
    while (!held_.empty() && !must_wait(*held_.front())) begin(*held_.pop_front());
  }

  [[nodiscard]] bool awaits_stream() const noexcept {
    return !held_.empty() && held_.front()->post.kind == Kind::follow;
  }

  void end_follow(EngineOp& op) {
    if (main().is_running()) {
      if (const Failure failure = op.post.mark->failure()) abort(failure.code, failure.reason);
    }
    publish(op, success);
  }

  void begin(EngineOp& op) {
    if (op.post.kind == Kind::follow) return end_follow(op);
    closing_ |= op.post.kind == Kind::close;
    if (op.post.is_one_sided() && is_worth_cutting(op.post)) return cut(op);
    start_on_main(op);
  }

  void start_on_main(EngineOp& op) {
    op.stage = Stage::whole;
    starting_ = &op;
    main().start(op);
  }

  /// A request that must fail goes to the main channel whole, so that it fails before any byte moves.
  [[nodiscard]] bool is_worth_cutting(const Post& post) {
    // The peer may ask for a long notice in parts, and only a send of the engine's own can give those.
    const bool splits_notice = post.notice && count_parts(post.notice->size(), engine()->thread_count()) > 1;
    if (count_parts(post.size(), usable()) == 1 && !splits_notice) return false;
    if (closing_ || !main().is_running()) return false;
    if (post.list) return !check_list(*post.list, post.window, post.kind == Kind::read);
    return ListRange{post.offset, post.size()}.fits(post.window.size());
  }

  void cut(EngineOp& op) {
    const Post& whole = op.post;
    const unsigned count = count_parts(whole.size(), usable());
    op.stage = Stage::spread;
    op.spread_size = whole.size();
    if (whole.notice) ++notices_owed_;
    lend_parts(op, whole.kind, 0, count, [&](EngineOp& part) {
      part.range = part_range(whole.size(), count, part.member);
      part.post.window = whole.window;
      part.post.offset = whole.offset + part.range.first_byte;
      part.post.list = whole.list;
      if (!whole.list) whole.memory.append_to(part.post.memory, part.range.first_byte, part.range.length);
    });
    if (op.parts.empty()) advance(op);
  }

  /// Makes a part for each member from `first` to before `end`, has `fill` complete it, and sends it there.
  template <class Fill>
  void lend_parts(EngineOp& op, Kind kind, unsigned first, unsigned end, Fill fill) noexcept {
    // The main channel's part is last, since this thread starts it, ahead of any later post.
    for (unsigned index = end; index-- > first;) {
      EngineOp* part = nullptr;
      try {
        part = &engine()->ops.acquire(op.channel, kind);
        part->member = index;
        part->post.priority = op.post.priority;
        fill(*part);
      } catch (...) {
        if (part != nullptr) part->release();
        op.result.error = current_error();
        return engine()->request_stop();
      }
      op.retain();
      part->parent = &op;
      op.parts.push_back(*part);
      ++parts_away_;
      if (index == 0) return main().start(*part);
      member(index).thread.post<&EngineOp::start_part>(*part);
    }
  }

  // Messages. The main channel matches each, and carries its first part. Each further part is a message on
  // its member, whose tag is the number of the transfer.

  EngineOp& owner_of(const Op& transfer) noexcept {
    // A receive may match before its request has been added to the queue.
    if (transfer.watcher == nullptr) return *starting_;
    return static_cast<EngineOp&>(*QueuedRequests<RequestOwner*>::value_of(*transfer.watcher));
  }

  unsigned on_matched(Op& transfer) noexcept override {
    const unsigned count = count_parts(transfer.size, usable());
    if (count > 1) split(transfer, Kind::recv, count);
    return count;
  }

  bool on_granted(Op& transfer, unsigned count) override {
    if (count > count_parts(transfer.size, engine()->thread_count()) || !on_peer_uses(count)) return false;
    split(transfer, Kind::send, count);
    return true;
  }

  void on_withdrawn(Op& transfer) noexcept override {
    EngineOp& op = owner_of(transfer);
    op.stage = Stage::whole;
    op.spread_size.reset();
    op.parts.for_each([&](EngineOp& part) {
      part.withdrawn = true;
      part.retain();
      member(part.member).thread.post<&EngineOp::cancel_part>(part);
    });
  }

  void split(Op& transfer, Kind kind, unsigned count) noexcept {
    EngineOp& op = owner_of(transfer);
    op.stage = Stage::spread;
    // The size of a write with a notice is that of the write.
    if (!op.spread_size) op.spread_size = transfer.size;
    lend_parts(op, kind, 1, count, [&](EngineOp& part) {
      part.range = part_range(transfer.size, count, part.member);
      part.post.tag = Tag{transfer.id};
      transfer.memory.append_to(part.post.memory, part.range.first_byte, part.range.length);
    });
    transfer.size = part_range(transfer.size, count, 0).length;
  }

  // Ending.

  void take_result(EngineOp& op, const EngineOp& part) {
    std::error_code error = part.result.error;
    const bool is_message = part.post.kind == Kind::send || part.post.kind == Kind::recv;
    if (is_message && (error == Errc::short_buffer || (!error && part.result.size != part.range.length)))
      error = Errc::protocol_violation;
    if (!error) return;
    if (!op.result.error) op.result.error = error;
    // A window's refusal leaves the channel whole, but a message cannot be matched again.
    if (is_message || part.member_failure) abort_for(error, part.member_failure);
  }

  /// Ends all members, since one has ended or a part of a message was lost.
  void abort_for(std::error_code error, const Failure& of_member) {
    // A peer that closes one member closes them all, and each may still have something to deliver.
    if (of_member.code == Errc::closed) return;
    if (of_member) return abort(of_member.code, of_member.reason);
    abort(error, "a part of a message failed");
  }

  /// Takes an op to its next stage, once nothing of this one is running.
  void advance(EngineOp& op) {
    if (op.ticket || !op.parts.empty()) return;
    if (op.post.notice && op.stage == Stage::spread && op.post.kind == Kind::write) return send_notice(op);
    if (op.stage == Stage::whole && involves_members(op)) return pass_to_members(op);
    finish(op);
  }

  void send_notice(EngineOp& op) {
    --notices_owed_;
    if (op.result.error) {
      finish(op);
    } else {
      op.post.kind = Kind::send;
      op.post.list.reset();
      op.post.memory.assign({op.post.notice->data(), op.post.notice->size()});
      start_on_main(op);
    }
    release_held();
  }

  [[nodiscard]] bool involves_members(const EngineOp& op) const noexcept {
    const Kind kind = op.post.kind;
    return kind == Kind::close || (!op.result.error && (kind == Kind::ready || kind == Kind::flush));
  }

  /// The main channel goes first, since a message has further parts only once it has been matched.
  void pass_to_members(EngineOp& op) {
    if (is_destroyed()) return publish(op, Errc::aborted);
    const Kind kind = op.post.kind;
    // A close would cancel the parts that receive.
    if (kind == Kind::ready ? is_dialling() : kind == Kind::close && parts_away_ != 0) {
      op.stage = Stage::awaiting_members;
      return hold(awaiting_, op);
    }
    op.stage = Stage::on_members;
    if (kind != Kind::ready) lend_parts(op, kind, 1, usable(), [](EngineOp& /*part*/) {});
    if (kind == Kind::close) abort(Errc::closed, "the channel was closed", usable());
    if (op.parts.empty()) finish(op);
  }

  void resume_awaiting() {
    List<EngineOp> due;
    while (EngineOp* const op = awaiting_.pop_front()) due.push_back(*op);
    while (EngineOp* const op = due.pop_front()) pass_to_members(*op);
  }

  void on_settled() override {
    resume_awaiting();
    release_held();
  }

  void finish(EngineOp& op) noexcept {
    std::error_code error = op.result.error;
    // The channel or the engine was destroyed while the op was between two of its requests.
    if (error == Errc::invalid_handle) error = Errc::aborted;
    if (error && op.outlasted_grace) error = Errc::cancelled;
    if (op.spread_size) op.result.size = error ? 0 : *op.spread_size;
    publish(op, error);
  }

  void publish(EngineOp& op, std::error_code error) noexcept {
    op.stage = Stage::ended;
    op.Hook<>::unlink();
    op.Hook<Cancelling>::unlink();
    // The op may hold the last reference to this channel.
    if (!needs_review()) Review::unlink();
    op.result.error = error;
    if (error) op.result.buffer = {};
    op.post.clear();
    op.publish(main().thread);
  }

  // Cancelling.

  [[nodiscard]] bool has_begun(const EngineOp& op) {
    return op.post.kind == Kind::close || state_of(op) == RequestState::moving;
  }

  /// Cancels an op that has not begun. The parts of a flush have no memory, and so may outlast it.
  void withdraw(EngineOp& op) {
    if (op.ticket) return main().thread.requests().cancel(*op.ticket);
    if (op.stage == Stage::whole) return;
    publish(op, Errc::cancelled);
    release_held();
  }

  [[nodiscard]] bool needs_review() const noexcept {
    return !cancelling_.empty() || !held_.empty() || !awaiting_.empty();
  }

  Instant review(Instant now) override {
    if (!main().thread.has_node()) on_settled();
    while (!cancelling_.empty() && cancelling_.front()->grace_end <= now) {
      EngineOp& op = *cancelling_.pop_front();
      if (has_begun(op)) {
        op.outlasted_grace = true;
        abort(Errc::aborted, "a request was cancelled after its transfer had begun");
      } else {
        withdraw(op);
      }
    }
    if (awaits_stream()) release_held();
    if (!needs_review()) Review::unlink();
    const Instant next_look = awaits_stream() ? now + StreamMark::poll_interval : never;
    return cancelling_.empty() ? next_look : std::min(next_look, cancelling_.front()->grace_end);
  }

  /// This holds a flush, a close or a `follow` that must wait, and all that was posted after it but receives.
  List<EngineOp> held_;
  /// This holds the ops at `Stage::awaiting_members`.
  List<EngineOp> awaiting_;
  /// The ops are in the order in which their graces end.
  List<EngineOp, Cancelling> cancelling_;
  /// This is the latest op to have been passed to the main channel.
  EngineOp* starting_ = nullptr;
  std::size_t parts_away_ = 0;
  /// This counts the writes in parts whose notice has yet to be sent.
  std::size_t notices_owed_ = 0;
  bool closing_ = false;
};

inline void EngineOp::start() { channel->start(*this); }

inline void EngineOp::cancel() {
  const EngineOpRef held{*this};
  channel->cancel(*this);
}

inline void EngineOp::start_part() { channel->member(member).start(*this); }

inline void EngineOp::cancel_part() {
  const EngineOpRef held{*this};
  if (ticket) channel->member(member).thread.requests().cancel(*ticket);
}

inline void EngineOp::on_part_returned() {
  const EngineOpRef held_parent{*parent};
  const EngineOpRef held{*this};
  channel->on_part_returned(*this);
}

inline void EngineOp::on_request_ended(Result outcome) {
  ticket.reset();
  if (parent == nullptr) return channel->on_main_ended(*this, std::move(outcome));
  result = std::move(outcome);
  post.clear();
  member_failure = {};
  if (result.error) channel->engine()->attempt([&] { member_failure = channel->member(member).failure(); });
  channel->main().thread.post<&EngineOp::on_part_returned>(*this);
}

}  // namespace headrace::detail
