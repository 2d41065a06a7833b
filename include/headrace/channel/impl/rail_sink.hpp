#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "headrace/channel/impl/channel_parts.hpp"

namespace headrace::detail {

/// Takes what one lane's rail delivers, checks it, and routes it to the part of the channel that it is for.
/// Rails call it statically, as the seam's `Sink`. Nothing here destroys a rail or ends the channel: a fault
/// is recorded, and the control pass acts on it.
class RailSink {
 public:
  RailSink(ChannelParts& channel, Lane& lane) noexcept : channel_{channel}, lane_{lane} {}

  [[nodiscard]] const Lane& lane() const noexcept { return lane_; }

  void on_answer_ready() { channel_.tasks.request_control("a rail has its answer"); }
  void on_up() { lane_.on_up(); }
  void on_down(Failure why) { lane_.fail(std::move(why)); }
  void on_released() { lane_.on_released(); }
  void on_batch_done(DirectBatch& batch) { channel_.direct.on_batch_done(batch); }
  void on_writable() { channel_.tasks.request_transmit("a rail has room"); }
  bool peer_has_polled() { return channel_.control_plane->ping(lane_.address_index); }
  [[nodiscard]] bool can_replace_rail() const noexcept { return channel_.rails.striped(); }
  [[nodiscard]] bool expects_chunks() const noexcept { return channel_.transfers.receiving() != 0; }

  [[nodiscard]] bool expects_next_chunk() noexcept {
    const Op* const op = lane_.last_claimed_op();
    return op != nullptr && (channel_.transfers.receiving() > 1 || op->started < op->size);
  }

  bool on_frame(FrameHeader header, ConstBytes body) {
    if (fast_path_ && type_of(header) == FrameType::message &&
        channel_.receiver.try_deliver(header.word, body)) [[likely]] {
      lane_.count_frame_received(body.size());
      return true;
    }
    return on_other_frame(header, body);
  }

  ChunkTarget claim(ChunkHeader header, std::size_t length) {
    if (is_unverified()) {
      reject_stranger();
      return {};
    }
    const bool may_claim = length != 0 && !channel_.failures->violation();
    Op* const op = may_claim ? channel_.transfers.claim(header, length) : nullptr;
    if (op == nullptr) {
      reject("a chunk that has no place");
      return {};
    }
    const std::optional<ChunkTarget> target = lane_.claim({op, header.offset, length});
    if (!target) reject("a chunk that is too long");
    return target.value_or(ChunkTarget{});
  }

  void on_placed() {
    const Chunk chunk = lane_.take_placed();
    channel_.monitor->on_chunk_placed(lane_, chunk.length);
    // The caller may never poll again once its request has ended, and the transmit pass can be put off.
    if (chunk.op->finished + chunk.length == chunk.op->size) channel_.monitor->send_due();
    channel_.pacer.on_received(chunk.length);
    if (chunk.staged) return lane_.start_upload(chunk);
    channel_.transfers.on_placed(*chunk.op, chunk.length);
  }

 private:
  // Each of the private calls that gives a `bool` gives false to leave the frame on its rail.

  [[gnu::noinline, gnu::cold]] bool reject(const char* what) {
    fast_path_ = false;
    channel_.failures->on_violation(what);
    return false;
  }

  /// The peer sends nothing on a rail until the dialler has put it into service. Whoever answered the dial is
  /// known to be the peer only then.
  [[nodiscard]] bool is_unverified() const noexcept {
    return lane_.in_setup() && channel_.role == Role::dialler;
  }

  [[gnu::noinline, gnu::cold]] bool reject_stranger() {
    lane_.fail({Errc::protocol_violation, "what answered at " + lane_.address() + " is not the peer"});
    return false;
  }

  [[gnu::noinline]] bool on_other_frame(FrameHeader header, ConstBytes body) {
    if (is_unverified()) return reject_stranger();
    if (!channel_.control_plane->started() || channel_.failures->violation()) [[unlikely]] {
      // The peer's `start` may still be on its way, on a set-up socket.
      channel_.node.poller().request_dispatch();
      return false;
    }
    if (is_rail_frame(type_of(header))) [[unlikely]] {
      return on_rail_frame(header, body);
    }
    if (lane_.extra()) return reject("a frame on an extra connection");
    if (channel_.rails.striped()) return on_numbered_frame(header, body);
    fast_path_ = channel_.shutdown.peer() == Shutdown::Peer::open && !channel_.node.tracer();
    return deliver(header, body);
  }

  [[gnu::noinline]] bool on_rail_frame(FrameHeader header, ConstBytes body) {
    if (type_of(header) == FrameType::probe) {
      channel_.monitor->on_probe(lane_);
      return true;
    }
    const auto ack = body_as<Acknowledgement>(body);
    if (!ack || !channel_.monitor->on_ack(lane_, header, *ack)) return reject("an invalid acknowledgement");
    return true;
  }

  [[gnu::noinline]] bool on_numbered_frame(FrameHeader header, ConstBytes body) {
    const RailSet::FrameOrder order = channel_.rails.order_of(header);
    if (order == RailSet::FrameOrder::invalid) return reject("a frame out of order");
    if (order == RailSet::FrameOrder::next) {
      if (!deliver(header, body)) {
        lane_.acks.silence.on_input_unread();
        return false;
      }
      channel_.rails.on_frame_taken();
    }
    channel_.monitor->on_numbered_frame(lane_, body.size());
    return true;
  }

  bool deliver(FrameHeader header, ConstBytes body) {
    if (channel_.transfers.uploads.is_full()) return false;
    if (type_of(header) != FrameType::message) return on_protocol_frame(header, body);
    if (body.size() > UnexpectedPool::max_payload || channel_.shutdown.peer() != Shutdown::Peer::open)
      return reject("a message that it must not");
    const Receiver::Delivery delivery = channel_.receiver.on_message(header.word, body);
    if (delivery == Receiver::Delivery::over_credit) return reject("more than its credit");
    if (delivery == Receiver::Delivery::deferred) return false;
    lane_.count_frame_received(body.size());
    return true;
  }

  [[gnu::noinline]] bool on_protocol_frame(FrameHeader header, ConstBytes body) {
    if (channel_.rails.backlog_bytes() > max_backlog()) return reject("requests without reading the replies");
    if (!route(header, body)) return reject("an invalid frame");
    if ((header.control & device_flag) != 0) offer_ipc(header);
    if (type_of(header) == FrameType::payload) lane_.count_frame_received(body.size());
    if (type_of(header) == FrameType::write_inline)
      lane_.count_frame_received(body.size() - sizeof(WindowRange));
    channel_.failures->on_protocol_frame();
    if (channel_.shutdown.has_begun()) channel_.tasks.request_transmit("the close may go on");
    return true;
  }

  /// The replies that the peer does not read must not pile up without bound.
  [[nodiscard]] std::uint64_t max_backlog() const noexcept {
    const std::uint64_t transfers =
        std::uint64_t{channel_.node.options.max_announcements} + channel_.transfers.announced();
    return 256 * transfers + 16 * mib + channel_.rails.widest_frame_window();
  }

  /// It gives false for an invalid frame.
  bool route(FrameHeader header, ConstBytes body) {
    switch (type_of(header)) {
      case FrameType::announce: return on_announce(header.word, body);
      case FrameType::grant: return channel_.sender.on_grant(header.word, further_parts_of(header));
      case FrameType::payload: return channel_.transfers.on_payload(header.word, body);
      case FrameType::withdraw: return channel_.receiver.on_withdraw(header.word);
      case FrameType::write:
      case FrameType::write_inline:
      case FrameType::read: return channel_.windows.on_frame(header, body);
      case FrameType::ranges: return channel_.windows.on_ranges(header.word, body);
      case FrameType::write_list:
      case FrameType::read_list: return channel_.windows.on_list(header, body);
      case FrameType::done: return channel_.sender.on_done(header.word, code_of(header), body);
      case FrameType::credit: return channel_.sender.on_credit(header.word);
      case FrameType::flush:
        channel_.rails.post(frame_header(FrameType::done, header.word));
        return channel_.transfers.accept_peer_id(header.word);
      case FrameType::closing: on_closing(); return true;
      case FrameType::stopped_receiving: channel_.sender.on_peer_closing(); return true;
      case FrameType::drained: return channel_.shutdown.on_drained_received();
      case FrameType::request_acks: on_request_acks(header.word); return true;
      case FrameType::destination: channel_.rails.steering().on_destination({header.word}); return true;
      case FrameType::pace: return on_pace(header.word, body);
      case FrameType::control: return channel_.control_plane->on_control_frame(header.word, body);
      case FrameType::direct_keys: return channel_.direct.windows.on_keys(header.word, body);
      case FrameType::direct_withdraw: return channel_.direct.on_withdraw(header.word);
      case FrameType::direct_withdrawn: return channel_.grants.on_withdrawn(header.word);
      case FrameType::direct_settled: channel_.direct.windows.on_settled(header.word); return true;
      case FrameType::direct_written: channel_.grants.on_written(header.word); return true;
      case FrameType::direct_report: return channel_.grants.on_report(body);
      case FrameType::direct_counted: return channel_.direct.reports.on_counted();
      case FrameType::ipc_offer:
      case FrameType::ipc_allocation:
      case FrameType::ipc_ranges:
        return find_ipc_transfer(header.word) != nullptr && channel_.require_ipc().on_frame(header, body);
      // The other frames of IPC follow an offer, one way or the other.
      default: return channel_.ipc && channel_.ipc->on_frame(header, body);
    }
  }

  bool on_announce(std::uint64_t id, ConstBytes body) {
    const auto announcement = body_as<Announcement>(body);
    if (!announcement || channel_.shutdown.peer() != Shutdown::Peer::open) return false;
    return channel_.receiver.on_announce(id, *announcement);
  }

  void on_request_acks(std::uint64_t limit) {
    if (limit != 0) return channel_.monitor->start_acknowledging(limit);
    channel_.monitor->start_acknowledging();
    channel_.pacer.on_acks_requested();
  }

  bool on_pace(std::uint64_t limit, ConstBytes body) {
    const auto boost = body_as<std::uint64_t>(body);
    if (!boost) return false;
    const bool was_shaping = channel_.pacer.shapes_traffic();
    channel_.pacer.on_pace(limit, *boost);
    if (channel_.pacer.shapes_traffic() != was_shaping) channel_.grants.review_all();
    return true;
  }

  void on_closing() {
    fast_path_ = false;
    channel_.shutdown.on_closing_received();
    if (channel_.ipc) channel_.ipc->stop_caching();
    channel_.sender.on_peer_closing();
    channel_.receiver.stop(Errc::closed, Errc::closed);
  }

  /// It gives null unless the transfer could go from GPU to GPU.
  [[nodiscard]] Op* find_ipc_transfer(std::uint64_t id) const noexcept {
    Op* const op = channel_.transfers.find(id);
    return op != nullptr && op->memory.on_device() && channel_.rails.shares_memory() ? op : nullptr;
  }

  /// The frame says that the peer wants its payload in device memory.
  void offer_ipc(FrameHeader header) {
    const FrameType type = type_of(header);
    if (type != FrameType::grant && type != FrameType::read && type != FrameType::read_list) return;
    Op* const op = find_ipc_transfer(header.word);
    if (op != nullptr && op->state == Op::State::granted) channel_.require_ipc().offer(*op);
  }

  ChannelParts& channel_;
  Lane& lane_;
  /// This caches that a message may go straight to the receiver: the channel runs untraced on this one rail,
  /// and has no cause to refuse messages. Every such cause arrives through this sink, which then clears it.
  bool fast_path_ = false;
};

static_assert(Sink<RailSink>);

}  // namespace headrace::detail
