#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <system_error>
#include <vector>

#include "headrace/channel/gpu/frame_uploads.hpp"
#include "headrace/channel/progress/message_splitter.hpp"
#include "headrace/channel/rails/rail_set.hpp"
#include "headrace/channel/wire/frames.hpp"
#include "headrace/channel/wire/hello.hpp"
#include "headrace/core/id_map.hpp"

namespace headrace::detail {

/// Tracks a channel's ops that both ends know by number, from the first frame to the last byte. Numbers are
/// never reused. The dialler gives odd ones, and the acceptor even ones.
class Transfers {
 public:
  /// `on_notice_due` gets a write whose bytes are in place, in place of ending it.
  Transfers(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, GpuAccess& gpu, Role role,
            Callback<Op&> on_notice_due) noexcept
      : uploads{tasks, gpu, Callback<Op&>::to<&Transfers::on_uploaded>(this),
                Callback<Op&>::to<&Transfers::on_upload_failed>(this)},
        node_{node},
        tasks_{tasks},
        rails_{rails},
        gpu_{gpu},
        on_notice_due_{on_notice_due},
        next_id_{role == Role::dialler ? 1U : 2U} {}

  /// These count the whole messages that have left, and that have arrived.
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  /// This counts payload that was copied above the rails, to gather a list or to hold an unexpected message.
  std::uint64_t bytes_staged = 0;
  /// It is null unless this is the main channel of an engine with several threads.
  MessageSplitter* splitter = nullptr;
  FrameUploads uploads;

  [[nodiscard]] bool empty() const noexcept { return ops_.empty(); }
  [[nodiscard]] Op* find(std::uint64_t id) const noexcept { return ops_.find(id); }
  [[nodiscard]] std::vector<Op*> all() const { return ops_.values(); }
  [[nodiscard]] std::uint64_t next_id() const noexcept { return next_id_; }
  [[nodiscard]] bool is_ours(std::uint64_t id) const noexcept { return id % 2 == next_id_ % 2; }
  /// Counts the transfers whose payload comes to this end.
  [[nodiscard]] std::size_t receiving() const noexcept { return receiving_; }
  /// Counts this end's sends, reads and writes, which the peer's `max_announcements` limits.
  [[nodiscard]] std::size_t announced() const noexcept { return announced_; }
  /// Counts the peer's reads and writes.
  [[nodiscard]] std::size_t serving() const noexcept { return serving_; }
  /// Counts the segments of memory that those take to describe.
  [[nodiscard]] std::size_t served_segments() const noexcept { return served_segments_; }
  /// Counts the pieces of this end's scattered lists.
  [[nodiscard]] std::size_t listed_pieces() const noexcept { return listed_pieces_; }
  /// Counts this end's writes whose notices are yet to follow.
  [[nodiscard]] std::size_t pending_notices() const noexcept { return pending_notices_; }

  /// Records the number of a transfer that the peer starts. It gives false if the peer may not use that one.
  bool accept_peer_id(std::uint64_t id) noexcept {
    if (is_ours(id) || id <= peers_last_id_) return false;
    peers_last_id_ = id;
    return true;
  }

  /// Adds an op whose first frame went out with `next_id`.
  void add_ours(Op& op, Op::State state) {
    add(op, next_id_, state);
    next_id_ += 2;
  }

  void add(Op& op, std::uint64_t id, Op::State state) {
    HEADRACE_ASSERT(op.id == 0, "an op has one transfer at a time");
    ops_.insert(id, &op);
    op.id = id;
    op.claims = RangeChecksum{node_.seed};
    node_.enter(op, state);
    count(op, 1);
  }

  /// The op may have no transfer.
  void remove(Op& op) noexcept {
    // A flush or a close may have waited for this.
    tasks_.request_transmit("a request ended");
    if (op.id == 0) return;
    ops_.erase(op.id);
    count(op, -1);
    op.id = 0;
  }

  void end(Op& op, std::error_code error) noexcept {
    HEADRACE_ASSERT(op.started == op.finished || rails_.primary() == nullptr,
                    "an op ends only when no rail holds any of its memory");
    remove(op);
    if (!error && op.kind == Op::Kind::send) ++messages_sent;
    node_.end(op, error);
  }

  /// Fills a moving op's device memory from a frame, and then ends the op. A receive of an eager message has
  /// no transfer; any other op has claimed its whole range.
  [[gnu::noinline]] void upload(Op& op, ConstBytes payload) {
    gpu_.count_framed(op.memory, payload.size(), Direction::receive);
    bytes_staged += payload.size();
    uploads.add(op, payload);
  }

  /// Records that all of the op's payload has gone in a frame.
  void count_framed(const Op& op) {
    if (op.memory.on_device()) gpu_.count_framed(op.memory, op.size, Direction::send);
  }

  /// Starts the payload of a granted send or write, or of a read that is being served.
  void send_payload(Op& op) {
    node_.enter(op, Op::State::granted);
    // A chunk waits for a GPU without holding up the frames behind it.
    if (op.size > max_short_payload || (op.size != 0 && op.memory.on_device()))
      return rails_.queue_payload(op);
    node_.enter(op, Op::State::moving);
    std::array<std::byte, max_short_payload> bytes;
    op.memory.gather(bytes.data());
    rails_.post(frame_header(FrameType::payload, op.id), {bytes.data(), op.size}, op.size);
    op.started = op.size;
    on_sent(op, op.size);
  }

  /// Records that the rails are done with this much more of the source.
  void on_sent(Op& op, std::size_t length) noexcept {
    add_finished(op, length);
    if (op.finished != op.size || op.awaits_done) return;
    if (op.notice == Op::NoticeState::pending) return on_notice_due_(op);
    end(op, success);
  }

  /// Gives null unless the range is one that the peer may fill. Claims never add up to more than the size, so
  /// no rail is still writing when the count of placed bytes is complete.
  Op* claim(ChunkHeader chunk, std::size_t length) noexcept {
    Op* const op = find(chunk.transfer);
    if (op == nullptr || !op->receives() || chunk.offset > op->size || length > op->size - chunk.offset ||
        length > op->size - op->started) {
      return nullptr;
    }
    op->started += length;
    op->claims.add(chunk.offset, length);
    // Chunks that overlap would leave a hole, and pass off what the buffer held before as part of the
    // message.
    if (op->started != op->size || op->claims.covers(op->size)) return op;
    op->unclaim(chunk.offset, length);
    return nullptr;
  }

  /// Records that this much more of the destination is filled.
  void on_placed(Op& op, std::size_t length) {
    add_finished(op, length);
    if (op.finished != op.size) return;
    if (op.needs_flush && !gpu_.flush_nic_writes(op.memory, op.size)) return;
    if (op.kind == Op::Kind::recv) ++messages_received;
    if (op.kind == Op::Kind::serve_write) rails_.post(frame_header(FrameType::done, op.id));
    end(op, success);
  }

  /// It gives false if the frame is invalid.
  bool on_payload(std::uint64_t id, ConstBytes body) {
    const Op* const known = find(id);
    if (known == nullptr || known->size != body.size()) return false;
    Op* const op = claim({id, 0}, body.size());
    if (op == nullptr) return false;
    if (op->memory.on_device() && !body.empty()) {
      upload(*op, body);
    } else {
      op->memory.scatter(body);
      on_placed(*op, body.size());
    }
    return true;
  }

 private:
  void on_uploaded(Op& op) {
    if (op.id != 0) return on_placed(op, op.size);
    node_.end(op, success);
  }

  /// An op with a transfer ends with the channel's others.
  void on_upload_failed(Op& op) noexcept {
    if (op.id == 0) node_.end(op, Errc::gpu_failure);
  }

  static void add_finished(Op& op, std::size_t length) noexcept {
    op.finished += length;
    HEADRACE_ASSERT(op.state == Op::State::moving, "only a moving op has payload on a rail");
    HEADRACE_ASSERT(op.finished <= op.started && op.started <= op.size, "no byte is finished twice");
  }

  void count(const Op& op, int step) noexcept {
    const auto change = static_cast<std::size_t>(step);
    if (op.receives()) receiving_ += change;
    if (op.serves()) {
      serving_ += change;
      served_segments_ += change * op.memory.count();
    }
    if (op.is_scattered()) listed_pieces_ += change * op.list->remote().size();
    if (op.notice == Op::NoticeState::pending) pending_notices_ += change;
    if (op.kind == Op::Kind::send || op.kind == Op::Kind::write || op.kind == Op::Kind::read)
      announced_ += change;
    HEADRACE_ASSERT(receiving_ <= ops_.size() && serving_ + announced_ <= ops_.size(),
                    "the counts are of transfers that exist");
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  GpuAccess& gpu_;
  Callback<Op&> on_notice_due_;
  IdMap<Op> ops_;
  std::uint64_t next_id_;
  std::uint64_t peers_last_id_ = 0;
  std::size_t receiving_ = 0;
  std::size_t serving_ = 0;
  std::size_t announced_ = 0;
  std::size_t served_segments_ = 0;
  std::size_t listed_pieces_ = 0;
  std::size_t pending_notices_ = 0;
};

}  // namespace headrace::detail
