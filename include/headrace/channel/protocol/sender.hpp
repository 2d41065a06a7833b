#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <system_error>
#include <utility>

#include "headrace/channel/protocol/transfers.hpp"

namespace headrace::detail {

/// What an end allows its peer.
struct Terms {
  std::uint64_t max_unread_bytes = 0;
  std::uint64_t max_announcements = 0;
};

/// The requests that this end starts: sends, writes, reads and flushes.
class Sender {
 public:
  Sender(Engine& engine, Bundle& bundle, Transfers& transfers, Task& service) noexcept
      : engine_{engine}, bundle_{bundle}, transfers_{transfers}, service_{service} {}

  void start(const Terms& peers) noexcept {
    terms_ = peers;
    credit_ = peers.max_unread_bytes;
    started_ = true;
  }

  /// Every request so far has had its first frame sent.
  [[nodiscard]] bool drained() const noexcept { return backlog_.empty(); }
  /// Messages that the peer should have in the end.
  [[nodiscard]] std::uint64_t messages_posted() const noexcept { return messages_posted_; }
  /// Something that was sent is known not to have arrived.
  [[nodiscard]] bool lost_any() const noexcept { return lost_any_; }

  /// The fast path: a small message goes at once, and needs no op.
  bool try_send(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    if (!backlog_.empty()) return false;
    return is_eager(bytes.size()) ? send_eagerly(tag, bytes, priority) : try_send_lone(tag, bytes, priority);
  }

  void submit(Op& op) noexcept {
    if (op.kind != Op::Kind::read) unfinished_.push_back(op);
    if (!is_flush(op)) backlog_.push_back(op);
    engine_.schedule(service_);
  }

  void send_backlog() {
    if (!started_) return;
    while (!backlog_.empty() && send_first_frame(*backlog_.front())) {
    }
    // A flush goes when all that it follows has ended.
    for (Op* op = unfinished_.front(); op != nullptr && is_flush(*op); op = unfinished_.front()) {
      bundle_.post(frame_header(FrameType::flush, transfers_.next_id()));
      op->Hook<Tracked>::unlink();
      transfers_.add_ours(*op, Op::Stage::announced);
    }
  }

  /// Ends an op that has not begun.
  void cancel(Op& op) {
    if (op.stage == Op::Stage::announced && !is_flush(op))
      bundle_.post(frame_header(FrameType::withdraw, op.id));
    if (op.stage == Op::Stage::announced && op.kind == Op::Kind::send) --messages_posted_;
    transfers_.end(op, Errc::cancelled);
  }

  // These give false for an invalid frame. A transfer that is not found was cancelled here.

  bool on_grant(std::uint64_t id) {
    Op* const op = transfers_.find(id);
    if (op == nullptr) return transfers_.ours(id);
    if (op->stage != Op::Stage::announced || is_flush(*op)) return false;
    transfers_.push(*op);
    return true;
  }

  bool on_done(std::uint64_t id, Errc code) {
    Op* const op = transfers_.find(id);
    if (op == nullptr || !transfers_.ours(id)) return transfers_.ours(id);
    if (code != Errc{}) {
      const bool known = code == Errc::stale_window || code == Errc::out_of_range ||
                         code == Errc::access_denied || code == Errc::closed;
      if (!known || op->started != 0 || op->Hook<Queued>::linked() || op->kind == Op::Kind::send)
        return false;
      fail(*op, code);
    } else if (is_flush(*op)) {
      transfers_.end(*op, lost_any_ ? make_error_code(Errc::closed) : success);
    } else {
      if (!std::exchange(op->awaits_done, false) || op->stage != Op::Stage::moving) return false;
      // An inline write had no chunks.
      if (op->started == 0 && !op->Hook<Queued>::linked()) op->finished = op->size;
      transfers_.sent(*op, 0);
    }
    return true;
  }

  bool on_credit(std::uint64_t bytes) noexcept {
    if (bytes > terms_.max_unread_bytes - credit_) return false;
    credit_ += bytes;
    looked_for_credit_ = false;
    return true;
  }

  /// The peer will match no more sends.
  void on_closing() noexcept {
    backlog_.for_each([&](Op& op) { fail(op, Errc::closed); });
    unfinished_.for_each([&](Op& op) {
      if (op.kind != Op::Kind::send || op.stage != Op::Stage::announced) return;
      --messages_posted_;
      fail(op, Errc::closed);
    });
  }

  /// The rails are closed. `all_arrived`: the peer's last word was that it has every posted message.
  void end_all(std::error_code error, bool all_arrived) {
    const auto end = [&](Op& op) {
      const bool arrived =
          is_flush(op) ? !lost_any_ : op.kind == Op::Kind::send && op.stage != Op::Stage::waiting;
      // The peer said `done`, and only a rail's acknowledgement or release was missing.
      const bool written = op.kind == Op::Kind::write && op.stage == Op::Stage::moving && !op.awaits_done;
      written || (all_arrived && arrived) ? transfers_.end(op, success) : fail(op, error);
    };
    // The flushes that went out are older than all that is unfinished.
    for (Op* const op : transfers_.all()) {
      if (is_flush(*op)) end(*op);
    }
    unfinished_.for_each(end);
    backlog_.for_each(end);
  }

 private:
  static bool is_flush(const Op& op) noexcept { return op.kind == Op::Kind::flush; }

  [[nodiscard]] bool is_eager(std::uint64_t size) const noexcept {
    return size <= bundle_.eager_limit() && footprint(size) <= credit_;
  }

  void fail(Op& op, std::error_code error) noexcept {
    const bool carried_data = op.kind == Op::Kind::send || op.kind == Op::Kind::write;
    // A write that the window refused is no loss of the channel's.
    const bool refused =
        error == Errc::stale_window || error == Errc::out_of_range || error == Errc::access_denied;
    lost_any_ |= carried_data && !refused;
    transfers_.end(op, error);
  }

  bool send_eagerly(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    const std::size_t price = footprint(bytes.size());
    if (!bundle_.try_post(frame_header(FrameType::message, tag), bytes, bytes.size(), priority)) return false;
    credit_ -= price;
    ++messages_posted_;
    ++transfers_.messages_sent;
    return true;
  }

  /// In a stream, announcements hide each other's round trips, and the copies of a frame would only cost.
  [[gnu::noinline]] bool try_send_lone(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    return bytes.size() <= bundle_.lone_eager_limit() && footprint(bytes.size()) <= credit_ &&
           unfinished_.empty() && !engine_.unflushed() && send_eagerly(tag, bytes, priority);
  }

  /// The op's payload as one run of host memory, behind `prefix`. Nothing if a GPU has failed.
  std::optional<ConstBytes> flatten(const Op& op, ConstBytes prefix) {
    if (op.size == 0) return prefix;
    if (const Piece first = op.memory.at(0, op.size);
        prefix.empty() && first.size == op.size && !op.memory.on_device())
      return ConstBytes{first.data, op.size};
    std::byte* const run = scratch_.reserve(prefix.size() + op.size);
    copy_bytes(run, prefix.data(), prefix.size());
    if (!transfers_.copy_out(op.memory, run + prefix.size())) return std::nullopt;
    transfers_.bytes_staged += op.size;
    return ConstBytes{run, prefix.size() + op.size};
  }

  /// False when the op must wait, and all behind it too.
  bool send_first_frame(Op& op) {
    if (op.priority == Priority::urgent) bundle_.note_urgent();
    if (op.kind == Op::Kind::send && is_eager(op.size)) {
      const auto body = flatten(op, {});
      if (!body || !send_eagerly(op.tag, *body, op.priority)) return false;
      transfers_.count_framed(op);
      engine_.end(op, success);
      return true;
    }
    // Credit may be waiting unread on the rail, and is worth one look.
    if (op.kind == Op::Kind::send && op.size <= bundle_.eager_limit() &&
        !std::exchange(looked_for_credit_, true)) {
      engine_.schedule(service_);
      return false;
    }
    if (transfers_.announced() >= terms_.max_announcements) {
      transfers_.end(op, Errc::too_many_announcements);
      return true;
    }
    return op.kind == Op::Kind::send ? announce(op) : ask_window(op);
  }

  bool announce(Op& op) {
    const FrameHeader head = frame_header(FrameType::announce, transfers_.next_id());
    if (!bundle_.try_post(head, bytes_of(Announcement{op.tag, op.size}))) return false;
    ++messages_posted_;
    launched(op, Op::Stage::announced, false);
    return true;
  }

  bool ask_window(Op& op) {
    const WindowRange range{op.window, op.window_offset, op.size};
    const auto head = [&](FrameType type) { return frame_header(type, transfers_.next_id()); };
    if (op.kind == Op::Kind::read) {
      FrameHeader read = marked_for(op.memory, head(FrameType::read));
      if (op.priority == Priority::urgent) read.control |= urgent_mark;
      if (!bundle_.try_post(read, bytes_of(range))) return false;
      launched(op, Op::Stage::moving, false);
    } else if (op.size <= bundle_.eager_limit()) {
      const auto body = flatten(op, bytes_of(range));
      if (!body || !bundle_.try_post(head(FrameType::write_inline), *body, op.size, op.priority))
        return false;
      transfers_.count_framed(op);
      launched(op, Op::Stage::moving, true);
    } else {
      if (!bundle_.try_post(head(FrameType::write), bytes_of(range))) return false;
      launched(op, Op::Stage::announced, true);
    }
    return true;
  }

  void launched(Op& op, Op::Stage stage, bool awaits_done) {
    op.Hook<Queued>::unlink();
    op.awaits_done = awaits_done;
    transfers_.add_ours(op, stage);
  }

  Engine& engine_;
  Bundle& bundle_;
  Transfers& transfers_;
  Task& service_;
  /// Ops whose first frame is yet to go, in order.
  List<Op, Queued> backlog_;
  /// Sends and writes that have not ended, and the flushes that wait for them, in order.
  List<Op, Tracked> unfinished_;
  std::uint64_t credit_ = 0;
  std::uint64_t messages_posted_ = 0;
  Terms terms_;
  bool started_ = false;
  bool looked_for_credit_ = false;
  bool lost_any_ = false;
  ByteQueue scratch_;
};

}  // namespace headrace::detail
