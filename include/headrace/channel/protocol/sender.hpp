#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <system_error>
#include <utility>

#include "headrace/channel/gpu/stream_gates.hpp"
#include "headrace/channel/protocol/direct_grants.hpp"
#include "headrace/channel/protocol/direct_transfers.hpp"
#include "headrace/channel/protocol/frame_payloads.hpp"
#include "headrace/channel/protocol/transfers.hpp"
#include "headrace/channel/wire/control.hpp"
#include "headrace/seam/work_budget.hpp"

namespace headrace::detail {

/// Runs the requests that this end starts: sends, writes, reads and flushes. A small message goes eagerly,
/// against credit. Any other is announced, and its payload follows the peer's grant. A list's ranges go
/// ahead of it in frames, and a write's notice follows it as a message.
class Sender {
 public:
  Sender(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, Transfers& transfers, GpuAccess& gpu,
         DirectTransfers& direct, const DirectGrants& grants) noexcept
      : node_{node},
        tasks_{tasks},
        rails_{rails},
        transfers_{transfers},
        direct_{direct},
        grants_{grants},
        gpu_{gpu} {}

  void start(const Terms& peers_terms) noexcept {
    terms_ = peers_terms;
    credit_ = peers_terms.max_unread_bytes;
  }

  void wait_at_max_announcements() noexcept { waits_at_max_announcements_ = true; }

  /// Tells whether some request has yet to send its first frame or its notice, or may have to.
  [[nodiscard]] bool has_backlog() const noexcept {
    return !backlog_.empty() || !notices_.empty() || transfers_.pending_notices() != 0 || direct_.busy();
  }
  /// Tells whether a list has failed because the peer is of a release without them.
  [[nodiscard]] bool peer_lacked_lists() const noexcept { return peer_lacked_lists_; }
  /// Counts the messages that the peer should have in the end.
  [[nodiscard]] std::uint64_t messages_posted() const noexcept { return messages_posted_; }
  /// Tells whether something that was sent is known not to have arrived.
  [[nodiscard]] bool lost_any() const noexcept { return lost_any_; }

  /// This is the fast path: a small message goes at once, and needs no op. False leaves all as it was.
  bool try_send(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    if (!backlog_.empty()) return false;
    return is_eager(bytes.size()) ? send_eagerly(tag, bytes, priority) : try_send_lone(tag, bytes, priority);
  }

  void submit(Op& op) noexcept {
    if (!peer_receives_ && !is_flush(op)) return node_.end(op, Errc::closed);
    if (op.kind != Op::Kind::read) unfinished_.push_back(op);
    if (!is_flush(op)) backlog_.push_back(op);
    tasks_.request_transmit("a request was posted");
  }

  /// Holds back the requests that are submitted from now on, until the mark is reached.
  void follow(std::unique_ptr<StreamMark> mark) {
    if (!peer_receives_) return;
    if (!gates_) gates_ = std::make_unique<StreamGates>(node_, tasks_, gpu_);
    gates_->add(std::move(mark), backlog_);
  }

  /// Call this only after `start`.
  void send_backlog() {
    for (WorkBudget budget; !notices_.empty() || !backlog_.empty();) {
      if (budget.spent()) {
        tasks_.request_transmit("more requests wait");
        break;
      }
      Op& op = *(notices_.empty() ? backlog_ : notices_).front();
      budget.spend(cost_of_next_frame(op));
      const bool has_moved_on = is_gate(op) ? gates_->open_first() : send_next_frame(op);
      if (!has_moved_on) break;
    }
    if (direct_.in_use()) progress_direct();
    // A flush goes when all that it follows has ended.
    for (Op* op = unfinished_.front(); op != nullptr && is_flush(*op); op = unfinished_.front())
      start_flush(*op);
  }

  /// Takes back a read or a write that cannot be direct after all. It keeps its place before flushes.
  void resubmit(Op& op) noexcept {
    if (!peer_receives_) return fail(op, Errc::closed);
    if (gates_) {
      gates_->put_back(op, backlog_);
    } else {
      backlog_.push_back(op);
    }
    tasks_.request_transmit("a direct transfer must be served");
  }

  /// Turns a write whose bytes are in place into the send of its notice. It keeps its place before flushes.
  void send_notice(Op& op) noexcept {
    if (!peer_receives_) return fail(op, Errc::closed);
    transfers_.remove(op);
    op.kind = Op::Kind::send;
    op.notice = Op::NoticeState::sending;
    op.memory.clear();
    op.memory.assign({op.notice_bytes.data(), op.notice_bytes.size()});
    op.size = op.memory.size();
    op.started = 0;
    op.finished = 0;
    node_.enter(op, Op::State::waiting);
    notices_.push_back(op);
  }

  /// Call this while a close waits. If it waits for the backlog, and the peer's close for its own in the same
  /// way, neither would end.
  void report_stopped_receiving() {
    if (told_stopped_receiving_ || !terms_.takes_lists) return;
    if (!has_backlog() || !is_at_max_announcements()) return;
    told_stopped_receiving_ = true;
    rails_.post(frame_header(FrameType::stopped_receiving, 0));
  }

  /// Ends an op none of whose payload has moved.
  void cancel(Op& op) {
    HEADRACE_ASSERT(op.state != Op::State::moving, "a moving op cannot be withdrawn");
    if (op.state != Op::State::waiting && !is_flush(op)) {
      rails_.post(frame_header(FrameType::withdraw, op.id));
      if (op.kind == Op::Kind::send) --messages_posted_;
    }
    payloads_.release(op);
    transfers_.end(op, Errc::cancelled);
  }

  // The next three give false for an invalid frame. A transfer of ours that is not found was cancelled here.

  bool on_grant(std::uint64_t id, unsigned further_parts) {
    Op* const op = transfers_.find(id);
    if (op == nullptr) return transfers_.is_ours(id);
    if (op->state != Op::State::announced || is_flush(*op)) return false;
    if (further_parts != 0 && !split(*op, further_parts + 1)) return false;
    transfers_.send_payload(*op);
    return true;
  }

  bool on_done(std::uint64_t id, Errc code, ConstBytes body) {
    if (!transfers_.is_ours(id)) return false;
    Op* const op = transfers_.find(id);
    if (op == nullptr) return true;
    if (code != Errc{}) return on_refused(*op, code, body_as<std::uint64_t>(body).value_or(0));
    if (!is_flush(*op)) return on_written(*op);
    confirmed_ = op->message;
    end_flush(*op);
    return true;
  }

  bool on_credit(std::uint64_t bytes) noexcept {
    HEADRACE_ASSERT(credit_ <= terms_.max_unread_bytes, "credit never passes what the peer allowed");
    if (bytes > terms_.max_unread_bytes - credit_) return false;
    credit_ += bytes;
    polled_for_credit_ = false;
    // A small send that waits at `max_announcements` can now go without an announcement.
    if (!backlog_.empty()) tasks_.request_transmit("credit came");
    return true;
  }

  /// Fails the requests that the peer, which is closing, will never match.
  void on_peer_closing() noexcept {
    peer_receives_ = false;
    // A peer that is closing returns no credit, so this shuts `try_send` at no cost to that path.
    credit_ = 0;
    gates_.reset();
    notices_.for_each([&](Op& op) { fail(op, Errc::closed); });
    backlog_.for_each([&](Op& op) { fail(op, Errc::closed); });
    unfinished_.for_each([&](Op& op) {
      if (op.kind != Op::Kind::send || op.state != Op::State::announced) return;
      --messages_posted_;
      fail(op, Errc::closed);
    });
  }

  /// Call this once the rails are closed. With `all_arrived`, the peer said that it has every posted message.
  void end_all(std::error_code error, bool all_arrived) {
    gates_.reset();
    payloads_.close();
    const auto end = [&](Op& op) {
      const bool posted =
          is_flush(op) ? !lost_any_ : op.kind == Op::Kind::send && op.state != Op::State::waiting;
      // The peer said `done`, and only a rail's acknowledgement or release was missing.
      const bool written = op.kind == Op::Kind::write && op.state == Op::State::moving && !op.awaits_done &&
                           op.notice == Op::NoticeState::none;
      if (written || (all_arrived && posted)) return transfers_.end(op, success);
      fail(op, error);
    };
    direct_.end_all([&](Op& op) { fail(op, error); });
    // The flushes that went out are older than all that is unfinished.
    for (Op* const op : transfers_.all()) {
      if (is_flush(*op)) end(*op);
    }
    unfinished_.for_each(end);
    backlog_.for_each(end);
  }

 private:
  /// Posting a frame takes about as long as copying this many bytes.
  static constexpr std::size_t first_frame_cost = 256;

  static bool is_flush(const Op& op) noexcept { return op.kind == Op::Kind::flush; }

  static bool is_window_refusal(std::error_code error) noexcept {
    return error == Errc::stale_window || error == Errc::out_of_range || error == Errc::access_denied ||
           error == Errc::too_many_announcements;
  }

  [[nodiscard]] bool is_eager(std::uint64_t size) const noexcept {
    return size <= rails_.eager_limit() && credit_cost(size) <= credit_;
  }

  [[nodiscard]] bool is_at_max_announcements() const noexcept {
    return transfers_.announced() >= terms_.max_announcements;
  }

  [[nodiscard]] std::size_t cost_of_next_frame(const Op& op) const noexcept {
    if (op.is_scattered()) return first_frame_cost + next_ranges(op).size_bytes();
    return first_frame_cost + (op.size <= rails_.eager_limit() ? op.size : 0);
  }

  /// It gives false unless the op is a read or a write that needs no frame.
  bool pass_to_direct(Op& op) {
    if (op.kind != Op::Kind::read && op.kind != Op::Kind::write) return false;
    return direct_.take(op, [&] { payloads_.release(op); });
  }

  /// A notice may wait for an owner that does not poll, and must not hold up the direct transfers behind it.
  void progress_direct() {
    if (!notices_.empty()) {
      for (Op* op = backlog_.front(); op != nullptr; op = backlog_.front()) {
        const bool has_moved_on = is_gate(*op) ? gates_->open_first() : pass_to_direct(*op);
        if (!has_moved_on) break;
      }
    }
    direct_.progress();
  }

  [[nodiscard]] const Op* first_gate() const noexcept { return gates_ ? gates_->first() : nullptr; }
  [[nodiscard]] bool is_gate(const Op& op) const noexcept { return first_gate() == &op; }

  /// A write is at the peer once it has ended, so only messages and keys need the peer's word.
  [[nodiscard]] std::uint64_t sent_to_confirm() const noexcept {
    return transfers_.messages_sent + grants_.key_frames_sent();
  }

  /// The owner of a direct window may not be polling, so it is asked only if there is something to confirm.
  void start_flush(Op& op) {
    if (direct_.in_use() && confirmed_ == sent_to_confirm()) return end_flush(op);
    direct_.reports.send_now();
    rails_.post(frame_header(FrameType::flush, transfers_.next_id()));
    op.message = sent_to_confirm();
    op.Hook<Tracked>::unlink();
    transfers_.add_ours(op, Op::State::announced);
  }

  void end_flush(Op& op) noexcept { transfers_.end(op, lost_any_ ? make_error_code(Errc::closed) : success); }

  /// A write's own notice is never long enough to be split, since the engine sends those itself.
  bool split(Op& op, unsigned parts) {
    if (op.kind != Op::Kind::send || op.notice != Op::NoticeState::none) return false;
    return transfers_.splitter != nullptr && transfers_.splitter->on_granted(op, parts);
  }

  bool on_refused(Op& op, Errc code, std::uint64_t piece) {
    if (!is_window_refusal(code) && code != Errc::closed) return false;
    if (op.kind == Op::Kind::send || op.state == Op::State::granted || op.started != 0) return false;
    if (piece != 0 && (!op.list || piece >= op.list->remote().size())) return false;
    op.failed_piece = piece;
    fail(op, code);
    return true;
  }

  bool on_written(Op& op) {
    if (!op.awaits_done || op.state != Op::State::moving) return false;
    op.awaits_done = false;
    // An inline write had no chunks, so all of it finishes now.
    const std::uint64_t inline_bytes = op.started == 0 ? op.size : 0;
    op.started += inline_bytes;
    transfers_.on_sent(op, inline_bytes);
    return true;
  }

  void fail(Op& op, std::error_code error) noexcept {
    const bool carried_data = op.kind == Op::Kind::send || op.kind == Op::Kind::write;
    // A write that the window refused is no loss of the channel's.
    lost_any_ |= carried_data && !is_window_refusal(error);
    payloads_.release(op);
    transfers_.end(op, error);
  }

  bool send_eagerly(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    const std::size_t cost = credit_cost(bytes.size());
    HEADRACE_ASSERT(cost <= credit_, "an eager message is sent only against credit");
    if (!rails_.try_post(frame_header(FrameType::message, tag), bytes, bytes.size(), priority)) return false;
    credit_ -= cost;
    ++messages_posted_;
    ++transfers_.messages_sent;
    return true;
  }

  /// A longer message goes eagerly only when nothing is ahead of it. In a stream, announcements hide each
  /// other's round trips, and the copies of a frame would only cost.
  [[gnu::noinline]] bool try_send_lone(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    if (bytes.size() > rails_.idle_eager_limit() || credit_cost(bytes.size()) > credit_) return false;
    if (!unfinished_.empty() || node_.unflushed()) return false;
    return send_eagerly(tag, bytes, priority);
  }

  /// It gives false when the op must wait, and so must all behind it.
  bool send_next_frame(Op& op) {
    if (pass_to_direct(op)) return true;
    if (!payloads_.is_ready(op, backlog_, first_gate(), rails_.eager_limit())) return false;
    if (op.priority == Priority::urgent) rails_.on_urgent();
    if (op.kind == Op::Kind::send && is_eager(op.size)) {
      const ConstBytes body = payloads_.pack(op, {});
      if (!send_eagerly(op.tag, body, op.priority)) return false;
      payloads_.count(op, body);
      node_.end(op, success);
      return true;
    }
    // Credit may be waiting unread on the rail, and is worth one more round.
    if (op.kind == Op::Kind::send && op.size <= rails_.eager_limit() && !polled_for_credit_) {
      polled_for_credit_ = true;
      tasks_.request_transmit("credit has run out");
      return false;
    }
    if (is_at_max_announcements()) {
      if (waits_at_max_announcements_) return false;
      transfers_.end(op, Errc::too_many_announcements);
      return true;
    }
    if (op.kind == Op::Kind::send) return announce(op);
    if (op.is_scattered()) return continue_list(op);
    if (op.kind == Op::Kind::write) return start_write(op);
    return start_read(op, FrameType::read, bytes_of(WindowRange{op.window, op.window_offset, op.size}));
  }

  /// Gives as many of the list's unsent ranges as fit one frame.
  [[nodiscard]] std::span<const ListRange> next_ranges(const Op& op) const noexcept {
    const std::span<const ListRange> left = op.list->remote().subspan(op.ranges_sent);
    return left.first(std::min(left.size(), rails_.eager_limit() / sizeof(ListRange)));
  }

  /// Sends more of a list's ranges, or its request once all have gone. Until then it can be cancelled freely.
  bool continue_list(Op& op) {
    if (!terms_.takes_lists) {
      peer_lacked_lists_ = true;
      transfers_.end(op, Errc::version_mismatch);
      return true;
    }
    const WindowList list{op.window, op.list->remote().size()};
    if (transfers_.listed_pieces() + list.pieces > max_list_pieces) return false;
    if (const std::span<const ListRange> ranges = next_ranges(op); !ranges.empty()) {
      if (!rails_.try_post(frame_header(FrameType::ranges, op.ranges_sent), std::as_bytes(ranges)))
        return false;
      op.ranges_sent += ranges.size();
      return true;
    }
    if (op.kind == Op::Kind::read) return start_read(op, FrameType::read_list, bytes_of(list));
    return ask_to_write(op, FrameType::write_list, bytes_of(list));
  }

  bool announce(Op& op) {
    const FrameHeader header = frame_header(FrameType::announce, transfers_.next_id());
    if (!rails_.try_post(header, bytes_of(Announcement{op.tag, op.size}))) return false;
    ++messages_posted_;
    on_first_frame_sent(op, Op::State::announced);
    return true;
  }

  /// A read is moving at once, since the peer answers it with the payload.
  bool start_read(Op& op, FrameType type, ConstBytes body) {
    FrameHeader header = rails_.ask_for_payload(type, transfers_.next_id(), op.memory);
    if (op.priority == Priority::urgent) header.control |= urgent_flag;
    if (!rails_.try_post(header, body)) return false;
    on_first_frame_sent(op, Op::State::moving);
    return true;
  }

  bool start_write(Op& op) {
    const WindowRange range{op.window, op.window_offset, op.size};
    if (op.size > rails_.eager_limit()) return ask_to_write(op, FrameType::write, bytes_of(range));
    const FrameHeader header = frame_header(FrameType::write_inline, transfers_.next_id());
    const ConstBytes body = payloads_.pack(op, bytes_of(range));
    if (!rails_.try_post(header, body, op.size, op.priority)) return false;
    payloads_.count(op, body);
    on_first_frame_sent(op, Op::State::moving);
    op.awaits_done = true;
    return true;
  }

  bool ask_to_write(Op& op, FrameType type, ConstBytes body) {
    if (!rails_.try_post(frame_header(type, transfers_.next_id()), body)) return false;
    on_first_frame_sent(op, Op::State::announced);
    op.awaits_done = true;
    return true;
  }

  void on_first_frame_sent(Op& op, Op::State state) {
    op.Hook<Queued>::unlink();
    transfers_.add_ours(op, state);
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  Transfers& transfers_;
  DirectTransfers& direct_;
  const DirectGrants& grants_;
  /// This holds the ops whose first frame is yet to go, in order, and the gates between them.
  List<Op, Queued> backlog_;
  /// This holds the notices that are due, which go ahead of the backlog.
  List<Op, Queued> notices_;
  /// This holds the sends and writes that have not ended, and the flushes that wait for them, in order.
  List<Op, Tracked> unfinished_;
  std::uint64_t credit_ = 0;
  std::uint64_t messages_posted_ = 0;
  /// A flush has shown that this many of `sent_to_confirm` are at the peer.
  std::uint64_t confirmed_ = 0;
  Terms terms_;
  bool waits_at_max_announcements_ = node_.options.wait_at_max_announcements;
  bool polled_for_credit_ = false;
  bool lost_any_ = false;
  bool peer_receives_ = true;
  bool peer_lacked_lists_ = false;
  bool told_stopped_receiving_ = false;
  GpuAccess& gpu_;
  FramePayloads payloads_{tasks_, transfers_, gpu_};
  /// It is null until a stream is followed, and goes with the channel, since it refers to the node's poller.
  std::unique_ptr<StreamGates> gates_;
};

}  // namespace headrace::detail
