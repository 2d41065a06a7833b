#pragma once

#include <cstdint>
#include <string>

#include "headrace/channel/protocol/transfers.hpp"
#include "headrace/core/random.hpp"

namespace headrace::detail {

/// Describes memory that is open to the peer. Its `Window` owns it.
struct WindowImpl {
  /// It is random, so that a token of another channel, or of an earlier process, finds nothing.
  std::uint64_t key = make_secret()[0];
  Piece piece;
  BlockRef block;
  bool readable = false;
  bool writable = false;
  /// It is null once access has ended.
  ChannelImpl* channel = nullptr;
  /// This holds the ops that are serving the peer's reads and writes.
  List<Op, Tracked> users;

  [[nodiscard]] bool in_use() const noexcept {
    const Op* user = users.front();
    while (user != nullptr && user->settled()) user = users.next(*user);
    return user != nullptr;
  }
};

/// Serves the peer's reads and writes.
class Windows {
 public:
  /// `peer` names the peer in a trace, and must outlive this.
  Windows(NodeImpl& node, RailSet& rails, Transfers& transfers, const std::string& peer) noexcept
      : node_{node}, rails_{rails}, transfers_{transfers}, peer_{peer} {}

  void add(WindowImpl& window) { open_.insert(window.key, &window); }

  /// New reads and writes find the window stale. Those in progress go on.
  void remove(WindowImpl& window) noexcept {
    open_.erase(window.key);
    window.channel = nullptr;
  }

  /// Refuses new reads and writes, because this end is closing.
  void refuse_all() noexcept { refusing_ = true; }

  void remove_all() {
    for (WindowImpl* const window : open_.values()) remove(*window);
  }

  /// Takes `write`, `write_inline` and `read`. It gives false for an invalid frame.
  bool on_frame(FrameHeader header, ConstBytes body) {
    const FrameType type = type_of(header);
    const std::uint64_t id = header.word;
    if (body.size() < sizeof(WindowRange) || !transfers_.accept_peer_id(id)) return false;
    const auto range = load_once<WindowRange>(body.data());
    const ConstBytes payload = body.subspan(sizeof range);
    if (payload.size() != (type == FrameType::write_inline ? range.size : 0)) return false;
    // The peer may count a read as over a little before this end does.
    if (transfers_.serving() >= 2 * std::uint64_t{node_.options.max_announcements} + 1024) return false;

    WindowImpl* const window = open_.find(range.window);
    if (const Errc refusal = check(window, range, type == FrameType::read); refusal != Errc{}) {
      rails_.post(frame_header(FrameType::done, id, refusal));
      return true;
    }
    const Piece piece{window->piece.data + range.offset, range.size, window->piece.block};
    if (type == FrameType::write_inline) {
      Segments target;
      target.assign(piece);
      if (transfers_.copy_in(target, payload)) rails_.post(frame_header(FrameType::done, id));
    } else if (type == FrameType::read) {
      Op& op = new_op(Op::Kind::serve_read, header, *window, piece);
      transfers_.add(op, id, Op::State::announced);
      transfers_.send_payload(op);
    } else {
      Op& op = new_op(Op::Kind::serve_write, header, *window, piece);
      transfers_.add(op, id, Op::State::moving);
      rails_.post(payload_request(FrameType::grant, id, op.memory));
    }
    return true;
  }

 private:
  [[nodiscard]] Errc check(const WindowImpl* window, const WindowRange& range, bool reads) const noexcept {
    if (refusing_) return Errc::closed;
    if (window == nullptr) return Errc::stale_window;
    if (!(reads ? window->readable : window->writable)) return Errc::access_denied;
    const std::uint64_t size = window->piece.size;
    return range.offset > size || range.size > size - range.offset ? Errc::out_of_range : Errc{};
  }

  Op& new_op(Op::Kind kind, FrameHeader header, WindowImpl& window, const Piece& piece) {
    Op& op = node_.new_op(kind, window.channel);
    op.memory.assign(piece);
    op.size = piece.size;
    if ((header.control & urgent_flag) != 0) op.priority = Priority::urgent;
    node_.trace_start(op, peer_);
    window.users.push_back(op);
    return op;
  }

  NodeImpl& node_;
  RailSet& rails_;
  Transfers& transfers_;
  const std::string& peer_;
  IdMap<WindowImpl> open_;
  bool refusing_ = false;
};

}  // namespace headrace::detail
