#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/channel/gpu/staging.hpp"
#include "headrace/channel/link.hpp"

// The way in: what a rail delivers is checked here, and passed to the part of the channel that it is for.
namespace headrace::detail {

/// Notes a fault seen inside a rail's callback, where the rail cannot be destroyed.
[[gnu::noinline, gnu::cold]] inline bool ChannelImpl::violate(const char* what) {
  if (!fault_) fault_ = bad_record(what);
  direct_ = false;
  engine_.schedule(setup_);
  return false;
}

inline bool ChannelImpl::on_frame(Lane& lane, FrameHeader head, ConstBytes body) {
  if (!started_ || fault_) [[unlikely]] {
    // The peer's `start` note is still on its way.
    engine_.poller().check_soon();
    return false;
  }
  if (type_of(head) >= FrameType::ack) [[unlikely]] {
    return on_rail_frame(lane, head, body) || violate("an invalid acknowledgement");
  }
  return bundle_.striped() ? on_numbered_frame(lane, head, body) : deliver(lane, head, body);
}

[[gnu::noinline]] inline bool ChannelImpl::on_rail_frame(Lane& lane, FrameHeader head, ConstBytes body) {
  if (type_of(head) == FrameType::probe) {
    monitor_->on_probe(lane);
    return true;
  }
  const auto ack = type_of(head) == FrameType::ack ? body_as<Acknowledgement>(body) : std::nullopt;
  return ack && monitor_->on_ack(lane, head, *ack);
}

[[gnu::noinline]] inline bool ChannelImpl::on_numbered_frame(Lane& lane, FrameHeader head, ConstBytes body) {
  const Bundle::Order order = bundle_.order_of(head);
  if (order == Bundle::Order::invalid) return violate("a frame out of order");
  if (order == Bundle::Order::next) {
    if (!deliver(lane, head, body)) {
      lane.run.silence.excuse();
      return false;
    }
    bundle_.on_frame_taken();
  }
  monitor_->on_numbered_frame(lane, body.size());
  return true;
}

/// False leaves the frame on its rail.
inline bool ChannelImpl::deliver(Lane& lane, FrameHeader head, ConstBytes body) {
  if (type_of(head) != FrameType::message) return on_control(lane, head, body);
  if (body.size() > UnexpectedPool::max_payload || peer_closing_)
    return violate("a message that it must not");
  const Receiver::Verdict verdict = receiver_.on_message(head.word, body);
  if (verdict != Receiver::Verdict::taken)
    return verdict == Receiver::Verdict::invalid && violate("more than its credit");
  lane.frame_bytes_received += body.size();
  return true;
}

[[gnu::noinline]] inline bool ChannelImpl::on_control(Lane& lane, FrameHeader head, ConstBytes body) {
  // The replies that the peer does not read must not pile up without bound.
  const std::uint64_t transfers = std::uint64_t{engine_.options.max_announcements} + transfers_.announced();
  if (bundle_.backlog_bytes() > 256 * transfers + 16 * mib + bundle_.frame_window())
    return violate("requests without reading the replies");
  if (!dispatch(head, body)) return violate("an invalid frame");
  if ((head.control & device_mark) != 0) offer_ipc(head);
  if (type_of(head) == FrameType::payload) lane.frame_bytes_received += body.size();
  if (type_of(head) == FrameType::write_inline)
    lane.frame_bytes_received += body.size() - sizeof(WindowRange);
  ++controls_received_;
  if (state_ == ChannelState::closing) engine_.schedule(service_);
  return true;
}

inline bool ChannelImpl::dispatch(FrameHeader head, ConstBytes body) {
  switch (type_of(head)) {
    case FrameType::announce: {
      const auto message = body_as<Announcement>(body);
      return message && !peer_closing_ && receiver_.on_announce(head.word, *message);
    }
    case FrameType::grant: return sender_.on_grant(head.word);
    case FrameType::payload: return transfers_.on_payload(head.word, body);
    case FrameType::withdraw: return receiver_.on_withdraw(head.word);
    case FrameType::write:
    case FrameType::write_inline:
    case FrameType::read: return windows_.on_frame(head, body);
    case FrameType::done: return sender_.on_done(head.word, code_of(head));
    case FrameType::credit: return sender_.on_credit(head.word);
    case FrameType::flush:
      bundle_.post(frame_header(FrameType::done, head.word));
      return transfers_.admit(head.word);
    case FrameType::closing:
      peer_closing_ = true;
      direct_ = false;
      state_ = ChannelState::closing;
      if (ipc_) ipc_->stop_caching();
      sender_.on_closing();
      receiver_.stop(Errc::closed, Errc::closed);
      return true;
    case FrameType::drained: return peer_drained_ = said_closing_;
    case FrameType::meter:
      monitor_->start_acknowledging();
      pacer_.on_metered();
      return true;
    case FrameType::pace: {
      const auto boost = body_as<std::uint64_t>(body);
      if (boost) pacer_.on_pace(head.word, *boost);
      return boost.has_value();
    }
    case FrameType::note: return session_->queue_note(body);
    case FrameType::ipc_offer: {
      const Op* const op = transfers_.find(head.word);
      return shares_memory() && op != nullptr && op->memory.on_device() && ipc().on_frame(head, body);
    }
    // The other frames of IPC follow an offer, one way or the other.
    default: return ipc_ && ipc_->on_frame(head, body);
  }
}

inline void Lane::on_up() {
  state = State::up;
  link.engine_.schedule(link.setup_);
}

inline void Lane::on_down(Failure why) {
  if (!run.failure) run.failure = std::move(why);
  link.engine_.schedule(link.setup_);
}

/// The peer says nothing on a rail until the dialler has put it into service.
[[gnu::noinline, gnu::cold]] inline bool Lane::refuses_stranger() {
  if (run.dialled) on_down({Errc::protocol_violation, "what answered at " + address + " is not the peer"});
  return run.dialled;
}

inline bool Lane::on_frame(FrameHeader head, ConstBytes body) {
  if (link.direct_ && type_of(head) == FrameType::message && link.receiver_.try_deliver(head.word, body))
      [[likely]] {
    frame_bytes_received += body.size();
    return true;
  }
  return on_other_frame(head, body);
}

[[gnu::noinline]] inline bool Lane::on_other_frame(FrameHeader head, ConstBytes body) {
  if (state < State::in_service && refuses_stranger()) return false;
  return link.on_frame(*this, head, body);
}

inline ChunkTarget Lane::claim(ChunkHeader place, std::size_t length) {
  if (state < State::in_service && refuses_stranger()) return {};
  Op* const op = length != 0 && !link.fault_ ? link.transfers_.claim(place, length) : nullptr;
  if (op == nullptr) {
    link.violate("a chunk that has no place");
    return {};
  }
  if (op->memory.on_device()) return claim_on_device({op, place.offset, length});
  claimed.push({op, place.offset, length});
  return {op->memory, place.offset};
}

inline void Lane::on_placed() {
  const Chunk chunk = claimed.pop();
  chunk_bytes_received += chunk.length;
  link.monitor_->on_chunk_placed(*this, chunk.length);
  link.pacer_.on_received(chunk.length);
  if (!chunk.staged) return link.transfers_.placed(*chunk.op, chunk.length);
  link.gpu_.guard([&] { inflow->upload(chunk); });
  on_writable();
}

inline void Lane::on_released() {
  if (outflow && outflow->on_released(run.released)) on_writable();
  ++run.released;
  settle();
}

/// A chunk that might have to be sent again holds its source until the peer has it.
inline void Lane::settle() {
  while (run.settled < (link.bundle_.striped() ? std::min(run.released, run.acknowledged) : run.released)) {
    const Chunk chunk = posted.pop();
    ++run.settled;
    chunk_bytes_sent += chunk.length;
    link.pacer_.on_sent(chunk.length);
    link.transfers_.sent(*chunk.op, chunk.length);
  }
}

inline void Lane::on_writable() { link.engine_.schedule(link.service_); }

inline bool Lane::peer_has_polled() { return link.session_->peer_has_polled(path); }

inline bool Lane::expects_chunks() const noexcept { return link.transfers_.expects_chunks(); }

inline bool Lane::expects_more() noexcept {
  return !claimed.empty() &&
         (link.transfers_.receiving() > 1 || claimed.back().op->started < claimed.back().op->size);
}

}  // namespace headrace::detail
