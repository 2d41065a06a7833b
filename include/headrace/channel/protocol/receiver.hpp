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

/// Brings the peer's messages and this end's receives together.
class Receiver {
 public:
  enum class Verdict : std::uint8_t { taken, later, invalid };

  Receiver(Engine& engine, Bundle& bundle, Transfers& transfers) noexcept
      : engine_{engine}, bundle_{bundle}, transfers_{transfers}, budget_{engine.options.max_unread_bytes} {
    engine.at_shutdown(eviction_);
  }
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  ~Receiver() {
    end_stall();
    matcher_.for_each_arrival([&](UnexpectedMessage& arrival) { discard(arrival); });
  }

  [[nodiscard]] bool holds_announcements() const noexcept {
    return !refuses_announcements_ && !announced_.empty();
  }

  void submit(Op& op) {
    op.sequence = ++receives_seen_;
    if (matcher_.holds_arrivals() || !stalled_.empty() || stopped_) [[unlikely]] {
      return place(op);
    }
    matcher_.add(op);
  }

  /// Ends a receive that has not matched.
  void end_waiting(Op& op, std::error_code error) noexcept {
    matcher_.remove(op);
    engine_.end(op, error);
  }

  /// No more messages will come. Waiting receives end with `now`, and later ones that find no message
  /// with `later`.
  void stop(std::error_code now, std::error_code later) {
    stopped_ = later;
    matcher_.drain_receives([&](Op& op) { end_waiting(op, now); });
    if (now == Errc::cancelled) stalled_.for_each([&](Op& op) { engine_.end(op, now); });
  }

  /// After `stop`: no announced message will be granted, now or later. Each keeps its place and fails the
  /// receive that it matches, which would otherwise get a later message as if none were missing.
  void refuse_announcements() noexcept { refuses_announcements_ = true; }

  /// The fast path: a receive is waiting, with room in one run of host memory. False leaves all as it was.
  bool try_deliver(std::uint64_t tag, ConstBytes payload) {
    Op* const op = matcher_.receive_for(tag);
    if (op == nullptr || !op->memory.is_one_host_run(payload.size())) return false;
    matcher_.remove(*op);
    op->tag = tag;
    op->size = payload.size();
    copy_bytes(op->memory.first().data, payload.data(), payload.size());
    engine_.end_received(*op);
    matched_in_round_ = engine_.round_number();
    last_matched_ = ++messages_seen_;
    ++transfers_.messages_received;
    owe(footprint(payload.size()));
    return true;
  }

  Verdict on_message(std::uint64_t tag, ConstBytes payload) {
    const std::size_t price = footprint(payload.size());
    if (held_ + owed_ + price > budget_) return Verdict::invalid;
    if (Op* const op = match(tag, payload.size())) {
      matched_in_round_ = engine_.round_number();
      deliver(*op, payload, ++messages_seen_);
    } else {
      // The caller has results to act on, and may post the receive that spares this message a copy.
      if (matched_in_round_ == engine_.round_number()) return Verdict::later;
      held_ += price;
      copy_bytes(hold(tag, payload.size(), 0).payload().data(), payload.data(), payload.size());
      transfers_.bytes_staged += payload.size();
    }
    ++transfers_.messages_received;
    return Verdict::taken;
  }

  // These give false for an invalid frame.

  bool on_announce(std::uint64_t id, const Announcement& message) {
    if (!transfers_.admit(id) || announced_.size() >= engine_.options.max_announcements) return false;
    if (Op* const op = refuses_announcements_ ? nullptr : match(message.tag, message.size)) {
      grant(*op, id, ++messages_seen_);
    } else {
      announced_.insert(id, &hold(message.tag, message.size, id));
    }
    return true;
  }

  bool on_withdraw(std::uint64_t id) {
    if (UnexpectedMessage* const arrival = announced_.find(id)) discard(*arrival);
    Op* const op = transfers_.find(id);
    if (op == nullptr) return true;
    if (transfers_.ours(id) || !op->receives() || op->started != 0) return false;
    if (op->kind == Op::Kind::serve_write || op->message != last_matched_) {
      // Waiting again, it would get a later message than a receive that was posted after it.
      transfers_.end(*op, Errc::withdrawn);
      return true;
    }
    transfers_.remove(*op);
    op->stage = Op::Stage::waiting;
    op->tag = op->size = 0;
    if (op->pool) op->memory.clear();
    op->lease = {};
    if (!stalled_.empty() || !take_arrival(*op)) matcher_.restore(*op);
    if (!stalled_.empty()) stall_all();
    return true;
  }

 private:
  static constexpr Duration retry_delay = std::chrono::microseconds{50};

  [[gnu::noinline]] void place(Op& op) {
    if (follows_stalled(op)) return stall(op);
    if (!take_arrival(op)) matcher_.add(op);
  }

  /// Tells whether the receive found a message, or ended for want of one.
  bool take_arrival(Op& op) {
    UnexpectedMessage* const arrival = matcher_.arrival_for(op.filter);
    if (arrival == nullptr) {
      if (stopped_) engine_.end(op, stopped_);
      return op.ended();
    }
    if (arrival->transfer != 0 && refuses_announcements_) {
      discard(*arrival);
      engine_.end(op, stopped_);
      return true;
    }
    if (!make_room(op, arrival->tag, arrival->size)) {
      if (!op.ended()) stall(op);
      return true;
    }
    if (arrival->transfer == 0) {
      held_ -= footprint(arrival->size);
      deliver(op, arrival->payload(), arrival->number);
    } else {
      grant(op, arrival->transfer, arrival->number);
    }
    discard(*arrival);
    return true;
  }

  /// The earliest receive that fits the tag and can hold the message. Those that cannot, fail.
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
    stalled_any_ |= op.filter.any;
    if (!op.filter.any && stalled_tags_.find(op.filter.tag) == nullptr)
      stalled_tags_.insert(op.filter.tag, &op);
  }

  /// Whether it could take a message that a stalled receive should have.
  [[nodiscard]] bool follows_stalled(const Op& op) const noexcept {
    return !stalled_.empty() &&
           (op.filter.any || stalled_any_ || stalled_tags_.find(op.filter.tag) != nullptr);
  }

  void resume() {
    stalled_tags_.clear();
    stalled_any_ = false;
    List<Op, Queued> due;
    while (Op* const op = stalled_.pop_front()) due.push_back(*op);
    while (Op* const op = due.pop_front()) place(*op);
  }

  /// A stall outlasts the channel, since its message is here already, but not the node or the channel's
  /// handle.
  void end_stall() noexcept {
    retry_.reset();
    stalled_.for_each([&](Op& op) { engine_.end(op, Errc::aborted); });
  }

  /// False with the op still running: its pool waits for a GPU stream.
  bool make_room(Op& op, std::uint64_t tag, std::uint64_t size) {
    op.tag = tag;
    op.size = size;
    if (op.pool) [[unlikely]] {
      return lease_room(op);
    }
    if (size <= op.memory.size()) return true;
    engine_.end(op, Errc::short_buffer);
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
      engine_.end(op, op.size > arena.capacity() ? Errc::short_buffer : Errc::pool_exhausted);
    }
    return false;
  }

  void deliver(Op& op, ConstBytes payload, std::uint64_t number) {
    engine_.end(op, transfers_.copy_in(op.memory, payload) ? success : make_error_code(Errc::gpu_failure));
    last_matched_ = std::max(last_matched_, number);
    owe(footprint(payload.size()));
  }

  /// Credit goes back in batches.
  void owe(std::size_t price) {
    owed_ += price;
    if (owed_ >= budget_ / 4) return_credit();
  }

  [[gnu::noinline]] void return_credit() {
    if (!stopped_) bundle_.post(frame_header(FrameType::credit, std::exchange(owed_, 0)));
  }

  [[gnu::noinline]] void grant(Op& op, std::uint64_t id, std::uint64_t number) {
    op.message = number;
    last_matched_ = std::max(last_matched_, number);
    transfers_.add(op, id, Op::Stage::moving);
    bundle_.post(marked_for(op.memory, frame_header(FrameType::grant, id)));
  }

  [[gnu::noinline]] UnexpectedMessage& hold(std::uint64_t tag, std::uint64_t size, std::uint64_t transfer) {
    UnexpectedMessage& arrival = engine_.arrivals.take(transfer == 0 ? size : 0);
    arrival.tag = tag;
    arrival.size = size;
    arrival.number = ++messages_seen_;
    arrival.transfer = transfer;
    matcher_.add(arrival);
    return arrival;
  }

  [[gnu::noinline]] void discard(UnexpectedMessage& arrival) noexcept {
    if (arrival.transfer != 0) announced_.erase(arrival.transfer);
    matcher_.remove(arrival);
    engine_.arrivals.give_back(arrival);
  }

  Engine& engine_;
  Bundle& bundle_;
  Transfers& transfers_;
  Matcher matcher_;
  const std::uint64_t budget_;
  /// Credit that the peer has spent: on messages that wait here, and on those that were delivered.
  std::uint64_t held_ = 0;
  std::uint64_t owed_ = 0;
  std::uint64_t receives_seen_ = 0;
  std::uint64_t messages_seen_ = 0;
  std::uint64_t last_matched_ = 0;
  std::uint64_t matched_in_round_ = 0;
  IdMap<UnexpectedMessage> announced_;
  std::error_code stopped_;
  bool refuses_announcements_ = false;
  /// A receive whose pool waits for a GPU stream, and the later ones that must not overtake it.
  List<Op, Queued> stalled_;
  /// What they accept. One that is cancelled counts until the next retry.
  IdMap<Op> stalled_tags_;
  bool stalled_any_ = false;
  std::vector<Op*> in_order_;
  Task eviction_{Callback<>::to<&Receiver::end_stall>(this)};
  std::optional<Timer> retry_{std::in_place, engine_.timers(), Callback<>::to<&Receiver::resume>(this)};
};

}  // namespace headrace::detail
