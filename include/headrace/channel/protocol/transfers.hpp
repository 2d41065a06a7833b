#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <system_error>
#include <vector>

#include "headrace/channel/engine/engine.hpp"
#include "headrace/channel/gpu/ledger.hpp"
#include "headrace/channel/rails/bundle.hpp"
#include "headrace/channel/wire/frames.hpp"
#include "headrace/core/id_map.hpp"

namespace headrace::detail {

/// A channel's ops that both ends know by number, from the first frame to the last byte. Numbers are
/// never reused; the dialling end gives odd ones and the accepting end even ones.
class Transfers {
 public:
  Transfers(Engine& engine, Bundle& bundle, GpuLedger& gpu, Task& service, bool dials) noexcept
      : engine_{engine}, bundle_{bundle}, gpu_{gpu}, service_{service}, next_id_{dials ? 1U : 2U} {}

  /// Whole messages that have left, and that have arrived.
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  /// Payload copied above the rails: to gather a list, or to hold a message that came early.
  std::uint64_t bytes_staged = 0;

  [[nodiscard]] bool empty() const noexcept { return ops_.empty(); }
  [[nodiscard]] Op* find(std::uint64_t id) const noexcept { return ops_.find(id); }
  [[nodiscard]] std::vector<Op*> all() const { return ops_.values(); }
  [[nodiscard]] std::uint64_t next_id() const noexcept { return next_id_; }
  [[nodiscard]] bool ours(std::uint64_t id) const noexcept { return id % 2 == next_id_ % 2; }
  [[nodiscard]] bool expects_chunks() const noexcept { return receiving_ != 0; }
  [[nodiscard]] std::size_t receiving() const noexcept { return receiving_; }
  /// Our sends, reads and writes that count against the peer's `max_announcements`.
  [[nodiscard]] std::size_t announced() const noexcept { return announced_; }
  [[nodiscard]] std::size_t serving() const noexcept { return serving_; }

  /// Checks the number of a transfer that the peer starts.
  bool admit(std::uint64_t id) noexcept {
    if (ours(id) || id <= peers_last_id_) return false;
    peers_last_id_ = id;
    return true;
  }

  /// Records an op whose first frame went out with `next_id`.
  void add_ours(Op& op, Op::Stage stage) {
    add(op, next_id_, stage);
    next_id_ += 2;
  }

  void add(Op& op, std::uint64_t id, Op::Stage stage) {
    ops_.insert(id, &op);
    op.id = id;
    op.claims = Coverage{engine_.seed};
    op.stage = stage;
    count(op, 1);
  }

  void remove(Op& op) noexcept {
    // A flush or a close may have waited for this.
    engine_.schedule(service_);
    if (op.id == 0) return;
    ops_.erase(op.id);
    count(op, -1);
    op.id = 0;
  }

  void end(Op& op, std::error_code error) noexcept {
    remove(op);
    if (!error && op.kind == Op::Kind::send) ++messages_sent;
    engine_.end(op, error);
  }

  // Payload that goes in a frame. If a GPU fails, these give false, and the channel is about to end.

  bool copy_in(const Segments& to, ConstBytes from) {
    if (to.on_device()) [[unlikely]] {
      return gpu_.scatter(to, from);
    }
    to.scatter(from);
    return true;
  }

  bool copy_out(const Segments& from, std::byte* to) {
    if (from.on_device()) return gpu_.gather(from, to);
    from.gather(to);
    return true;
  }

  /// What `copy_out` gave has gone.
  void count_framed(const Op& op) {
    if (op.memory.on_device()) gpu_.count_short(op.memory, op.size, true);
  }

  /// Starts the payload of a granted send or write, or of a read that is being served.
  void push(Op& op) {
    op.stage = Op::Stage::moving;
    if (op.size > max_short_payload) return bundle_.push(op);
    std::array<std::byte, max_short_payload> bytes;
    if (!copy_out(op.memory, bytes.data())) return;
    bundle_.post(frame_header(FrameType::payload, op.id), {bytes.data(), op.size}, op.size);
    count_framed(op);
    op.started = op.size;
    sent(op, op.size);
  }

  /// The rails are done with this much of the source.
  void sent(Op& op, std::size_t length) noexcept {
    op.finished += length;
    if (op.finished == op.size && !op.awaits_done) end(op, success);
  }

  /// Null unless the range is one that the peer may fill. Claims never add up to more than the size, so
  /// no rail is still writing when the count of placed bytes is complete.
  Op* claim(ChunkHeader place, std::size_t length) noexcept {
    Op* const op = find(place.transfer);
    if (op == nullptr || !op->receives() || place.offset > op->size || length > op->size - place.offset ||
        length > op->size - op->started) {
      return nullptr;
    }
    op->started += length;
    op->claims.add(place.offset, length);
    // Chunks that overlap would leave a hole, and pass off what the buffer held before as part of the
    // message.
    if (op->started != op->size || op->claims.covers(op->size)) return op;
    op->unclaim(place.offset, length);
    return nullptr;
  }

  void placed(Op& op, std::size_t length) {
    op.finished += length;
    if (op.finished != op.size || (op.needs_flush && !gpu_.flush(op.memory, op.size))) return;
    if (op.kind == Op::Kind::recv) ++messages_received;
    if (op.kind == Op::Kind::serve_write) bundle_.post(frame_header(FrameType::done, op.id));
    end(op, success);
  }

  /// False if the frame is invalid.
  bool on_payload(std::uint64_t id, ConstBytes body) {
    const Op* const known = find(id);
    Op* const op = known != nullptr && known->size == body.size() ? claim({id, 0}, body.size()) : nullptr;
    if (op == nullptr) return false;
    if (copy_in(op->memory, body)) placed(*op, body.size());
    return true;
  }

 private:
  void count(const Op& op, int step) noexcept {
    const auto change = static_cast<std::size_t>(step);
    if (op.receives()) receiving_ += change;
    if (op.serves()) serving_ += change;
    if (op.kind == Op::Kind::send || op.kind == Op::Kind::write || op.kind == Op::Kind::read)
      announced_ += change;
  }

  Engine& engine_;
  Bundle& bundle_;
  GpuLedger& gpu_;
  Task& service_;
  IdMap<Op> ops_;
  std::uint64_t next_id_;
  std::uint64_t peers_last_id_ = 0;
  std::size_t receiving_ = 0;
  std::size_t serving_ = 0;
  std::size_t announced_ = 0;
};

}  // namespace headrace::detail
