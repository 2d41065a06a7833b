#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <system_error>
#include <vector>

#include "headrace/channel/protocol/matcher.hpp"
#include "headrace/channel/protocol/transfers.hpp"
#include "headrace/memory/arena.hpp"

namespace headrace::detail {

/// Matches the peer's messages with this end's receives. It holds unexpected messages, grants announced ones,
/// and returns credit.
class Receiver {
 public:
  enum class Delivery : std::uint8_t {
    taken,
    /// The message stays on its rail until the next round.
    deferred,
    /// The peer had no credit for the message.
    over_credit,
  };

  Receiver(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, Transfers& transfers) noexcept
      : node_{node},
        rails_{rails},
        transfers_{transfers},
        credit_limit_{node.options.max_unread_bytes},
        tasks_{tasks} {
    node.at_shutdown(on_node_shutdown_);
  }
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  ~Receiver() {
    abort_stalled();
    matcher_.for_each_unexpected([&](UnexpectedMessage& message) { discard(message); });
  }

  /// Tells whether an announced message may yet be granted.
  [[nodiscard]] bool holds_announcements() const noexcept {
    return !refuses_announcements_ && !announced_.empty();
  }

  void submit(Op& op) {
    if (matcher_.has_unexpected() || !stalled_.empty() || stopped_) [[unlikely]] {
      return post(op);
    }
    matcher_.add(op);
  }

  /// Ends a receive that has not matched.
  void end_waiting(Op& op, std::error_code error) noexcept {
    HEADRACE_ASSERT(op.state == Op::State::waiting, "a receive that has matched ends with its transfer");
    matcher_.remove(op);
    node_.end(op, error);
  }

  /// Records that no more messages will come. Waiting receives end with `now`, and later ones that find no
  /// message with `later`.
  void stop(std::error_code now, std::error_code later) {
    stopped_ = later;
    matcher_.drain_receives([&](Op& op) { end_waiting(op, now); });
    if (now == Errc::cancelled) stalled_.for_each([&](Op& op) { node_.end(op, now); });
  }

  /// Call this after `stop`, so that no announced message is granted, now or later. Each keeps its place and
  /// fails the receive that it matches, which would otherwise get a later message as if none were missing.
  void refuse_announcements() noexcept { refuses_announcements_ = true; }
  [[nodiscard]] bool refuses_announcements() const noexcept { return refuses_announcements_; }

  /// This is the fast path: a receive is waiting, with room in one run of host memory. False leaves all as it
  /// was.
  bool try_deliver(std::uint64_t tag, ConstBytes payload) {
    Op* const op = matcher_.receive_for(tag);
    if (op == nullptr || !op->memory.is_one_host_run(payload.size())) return false;
    matcher_.remove(*op);
    op->tag = tag;
    op->size = payload.size();
    copy_bytes(op->memory.first().data, payload.data(), payload.size());
    node_.end_received(*op);
    matched_in_round_ = node_.round_number();
    ++messages_seen_;
    last_matched_ = messages_seen_;
    ++transfers_.messages_received;
    release_credit(credit_cost(payload.size()));
    return true;
  }

  Delivery on_message(std::uint64_t tag, ConstBytes payload) {
    const std::size_t cost = credit_cost(payload.size());
    if (credit_held_ + credit_to_return_ + cost > credit_limit_) return Delivery::over_credit;
    if (Op* const op = match(tag, payload.size())) {
      matched_in_round_ = node_.round_number();
      ++messages_seen_;
      deliver(*op, payload, messages_seen_);
    } else {
      // The caller has results to act on, and may post the receive that spares this message a copy.
      if (matched_in_round_ == node_.round_number()) return Delivery::deferred;
      credit_held_ += cost;
      UnexpectedMessage& message = add_unexpected(tag, payload.size(), 0);
      copy_bytes(message.payload().data(), payload.data(), payload.size());
      transfers_.bytes_staged += payload.size();
    }
    ++transfers_.messages_received;
    return Delivery::taken;
  }

  // The next two give false for an invalid frame.

  bool on_announce(std::uint64_t id, const Announcement& announced) {
    if (!transfers_.accept_peer_id(id) || announced_.size() >= node_.options.max_announcements) return false;
    if (Op* const op = refuses_announcements_ ? nullptr : match(announced.tag, announced.size)) {
      ++messages_seen_;
      grant(*op, id, messages_seen_);
    } else {
      announced_.insert(id, &add_unexpected(announced.tag, announced.size, id));
    }
    return true;
  }

  bool on_withdraw(std::uint64_t id) {
    if (UnexpectedMessage* const message = announced_.find(id)) discard(*message);
    Op* const op = transfers_.find(id);
    if (op == nullptr) return true;
    if (transfers_.is_ours(id) || !op->receives() || op->started != 0) return false;
    if (op->kind == Op::Kind::recv && transfers_.splitter != nullptr) transfers_.splitter->on_withdrawn(*op);
    if (op->kind == Op::Kind::recv && op->message == last_matched_) {
      unmatch(*op);
    } else {
      // If it waited again, it would get a later message than a receive that was posted after it.
      transfers_.end(*op, Errc::withdrawn);
    }
    return true;
  }

 private:
  static constexpr Duration retry_delay = std::chrono::microseconds{50};

  [[gnu::noinline]] void post(Op& op) {
    if (follows_stalled(op)) return stall(op);
    if (!take_unexpected(op)) matcher_.add(op);
  }

  /// Makes a receive whose message was withdrawn wait again, in the place that it had.
  void unmatch(Op& op) {
    transfers_.remove(op);
    node_.enter(op, Op::State::waiting);
    op.tag = 0;
    op.size = 0;
    if (op.pool) op.memory.clear();
    op.lease = {};
    if (!stalled_.empty() || !take_unexpected(op)) matcher_.restore(op);
    if (!stalled_.empty()) stall_all();
  }

  /// Tells whether the receive found a message, or ended for want of one.
  bool take_unexpected(Op& op) {
    UnexpectedMessage* const message = matcher_.unexpected_for(op.filter);
    if (message == nullptr) {
      if (stopped_) node_.end(op, stopped_);
      return op.ended();
    }
    if (message->transfer != 0 && refuses_announcements_) {
      discard(*message);
      node_.end(op, stopped_);
      return true;
    }
    if (!make_room(op, message->tag, message->size)) {
      if (!op.ended()) stall(op);
      return true;
    }
    if (message->transfer == 0) {
      HEADRACE_ASSERT(credit_cost(message->size) <= credit_held_, "a held message holds its credit");
      credit_held_ -= credit_cost(message->size);
      deliver(op, message->payload(), message->number);
    } else {
      grant(op, message->transfer, message->number);
    }
    discard(*message);
    return true;
  }

  /// Finds the earliest receive that fits the tag and can hold the message. Those that cannot hold it fail.
  Op* match(std::uint64_t tag, std::uint64_t size) {
    while (Op* const op = matcher_.receive_for(tag)) {
      matcher_.remove(*op);
      if (make_room(*op, tag, size)) return op;
      if (op->ended()) continue;
      matcher_.restore(*op);
      stall_all();
    }
    return nullptr;
  }

  /// Takes every waiting receive out of the matcher, to be posted again in the same order.
  [[gnu::noinline]] void stall_all() {
    const auto take = [&](Op& op) {
      matcher_.remove(op);
      in_order_.push_back(&op);
    };
    matcher_.drain_receives(take);
    stalled_.for_each(take);
    std::sort(in_order_.begin(), in_order_.end(),
              [](const Op* left, const Op* right) { return left->sequence < right->sequence; });
    for (Op* const op : in_order_) stall(*op);
    in_order_.clear();
    retry_->set_in(retry_delay);
  }

  [[gnu::noinline]] void stall(Op& op) {
    stalled_.push_back(op);
    stalled_any_tag_ |= op.filter.any;
    if (!op.filter.any && stalled_tags_.find(op.filter.tag) == nullptr)
      stalled_tags_.insert(op.filter.tag, &op);
  }

  /// Tells whether the receive could take a message that a stalled one should have.
  [[nodiscard]] bool follows_stalled(const Op& op) const noexcept {
    return !stalled_.empty() &&
           (op.filter.any || stalled_any_tag_ || stalled_tags_.find(op.filter.tag) != nullptr);
  }

  void retry_stalled() {
    stalled_tags_.clear();
    stalled_any_tag_ = false;
    List<Op, Queued> due;
    while (Op* const op = stalled_.pop_front()) due.push_back(*op);
    while (Op* const op = due.pop_front()) post(*op);
  }

  /// A stalled receive outlasts the channel, since its message is here already. It does not outlast the node
  /// or the channel's handle.
  void abort_stalled() noexcept {
    retry_.reset();
    stalled_.for_each([&](Op& op) { node_.end(op, Errc::aborted); });
  }

  /// If this gives false, the op has failed, or else its pool is waiting for a GPU stream.
  bool make_room(Op& op, std::uint64_t tag, std::uint64_t size) {
    op.tag = tag;
    op.size = size;
    if (op.pool) [[unlikely]] {
      return lease_room(op);
    }
    if (size <= op.memory.size()) return true;
    node_.end(op, Errc::short_buffer);
    return false;
  }

  [[gnu::noinline]] bool lease_room(Op& op) {
    auto& arena = static_cast<Arena&>(*op.pool.get());
    op.lease = arena.lease(op.size);
    if (op.lease) {
      op.memory.assign({op.lease.get()->bytes.data(), op.size, op.lease.get()});
      return true;
    }
    if (arena.may_find_room(op.size)) {
      retry_->set_in(retry_delay);
    } else {
      node_.end(op, op.size > arena.capacity() ? Errc::short_buffer : Errc::pool_exhausted);
    }
    return false;
  }

  void deliver(Op& op, ConstBytes payload, std::uint64_t number) {
    if (op.memory.on_device() && !payload.empty()) [[unlikely]] {
      node_.enter(op, Op::State::moving);
      transfers_.upload(op, payload);
    } else {
      op.memory.scatter(payload);
      node_.end(op, success);
    }
    last_matched_ = std::max(last_matched_, number);
    release_credit(credit_cost(payload.size()));
  }

  /// Credit goes back in batches.
  void release_credit(std::size_t cost) {
    credit_to_return_ += cost;
    if (credit_to_return_ >= credit_limit_ / 4) return_credit();
  }

  [[gnu::noinline]] void return_credit() {
    if (stopped_) return;
    const FrameHeader header = frame_header(FrameType::credit, credit_to_return_);
    credit_to_return_ = 0;
    rails_.post(header);
  }

  [[gnu::noinline]] void grant(Op& op, std::uint64_t id, std::uint64_t number) {
    op.message = number;
    last_matched_ = std::max(last_matched_, number);
    transfers_.add(op, id, Op::State::moving);
    const unsigned parts = transfers_.splitter != nullptr ? transfers_.splitter->on_matched(op) : 1;
    rails_.post(with_further_parts(rails_.ask_for_payload(FrameType::grant, id, op.memory), parts - 1));
  }

  [[gnu::noinline]] UnexpectedMessage& add_unexpected(std::uint64_t tag, std::uint64_t size,
                                                      std::uint64_t transfer) {
    UnexpectedMessage& message = node_.unexpected_pool.acquire(transfer == 0 ? size : 0);
    ++messages_seen_;
    message.tag = tag;
    message.size = size;
    message.number = messages_seen_;
    message.transfer = transfer;
    matcher_.add(message);
    if (TraceTrack& trace = tasks_.trace())
      trace.instant("unexpected message", {{"tag", tag}, {"bytes", size}});
    return message;
  }

  [[gnu::noinline]] void discard(UnexpectedMessage& message) noexcept {
    if (message.transfer != 0) announced_.erase(message.transfer);
    matcher_.remove(message);
    node_.unexpected_pool.release(message);
  }

  NodeImpl& node_;
  RailSet& rails_;
  Transfers& transfers_;
  Matcher matcher_;
  const std::uint64_t credit_limit_;
  /// The peer has spent this much credit on messages that wait here, and this much on those that were
  /// delivered.
  std::uint64_t credit_held_ = 0;
  std::uint64_t credit_to_return_ = 0;
  std::uint64_t messages_seen_ = 0;
  /// This is the number of the latest message to have matched.
  std::uint64_t last_matched_ = 0;
  std::uint64_t matched_in_round_ = 0;
  /// This finds an unexpected announcement by its transfer.
  IdMap<UnexpectedMessage> announced_;
  /// Once this is set, a receive that finds no message ends with it.
  std::error_code stopped_;
  bool refuses_announcements_ = false;
  /// This holds a receive whose pool waits for a GPU stream, and the later ones that must not overtake it.
  List<Op, Queued> stalled_;
  /// These say what the stalled receives accept. One that is cancelled counts until the next retry.
  IdMap<Op> stalled_tags_;
  bool stalled_any_tag_ = false;
  std::vector<Op*> in_order_;
  ChannelTasks& tasks_;
  Task on_node_shutdown_{Callback<>::to<&Receiver::abort_stalled>(this)};
  std::optional<Timer> retry_{std::in_place, node_.timers(), Callback<>::to<&Receiver::retry_stalled>(this)};
};

}  // namespace headrace::detail
