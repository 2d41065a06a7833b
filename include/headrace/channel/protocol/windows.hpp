#pragma once

#include <cstdint>

#include "headrace/channel/protocol/transfers.hpp"
#include "headrace/core/random.hpp"

namespace headrace::detail {

/// Memory that is open to the peer. Its window owns it.
struct Exposure {
  /// Random, so that a token of another channel, or of an earlier process, finds nothing.
  std::uint64_t key = make_secret()[0];
  Piece piece;
  BlockRef keep;
  bool readable = false;
  bool writable = false;
  /// Null once access has ended.
  ChannelImpl* link = nullptr;
  List<Op, Tracked> users;
};

/// Serves the peer's reads and writes.
class Windows {
 public:
  Windows(Engine& engine, Bundle& bundle, Transfers& transfers, ChannelImpl& link) noexcept
      : engine_{engine}, bundle_{bundle}, transfers_{transfers}, link_{link} {}

  void add(Exposure& exposure) {
    open_.insert(exposure.key, &exposure);
    exposure.link = &link_;
  }

  /// New calls find it stale. Those in progress go on.
  void remove(Exposure& exposure) noexcept {
    open_.erase(exposure.key);
    exposure.link = nullptr;
  }

  void refuse_all() noexcept { refusing_ = true; }

  void remove_all() {
    for (Exposure* const exposure : open_.values()) remove(*exposure);
  }

  /// Takes `write`, `write_inline` and `read`. False for an invalid frame.
  bool on_frame(FrameHeader head, ConstBytes body) {
    const FrameType type = type_of(head);
    const std::uint64_t id = head.word;
    if (body.size() < sizeof(WindowRange) || !transfers_.admit(id)) return false;
    const auto range = load_once<WindowRange>(body.data());
    const ConstBytes payload = body.subspan(sizeof range);
    if (payload.size() != (type == FrameType::write_inline ? range.size : 0)) return false;
    // The peer may count a read as over a little before this end does.
    if (transfers_.serving() >= 2 * std::uint64_t{engine_.options.max_announcements} + 1024) return false;

    Exposure* const exposure = open_.find(range.window);
    if (const Errc refusal = check(exposure, range, type == FrameType::read); refusal != Errc{}) {
      bundle_.post(frame_header(FrameType::done, id, refusal));
      return true;
    }
    const Piece piece{exposure->piece.data + range.offset, range.size, exposure->piece.block};
    if (type == FrameType::write_inline) {
      Segments target;
      target.assign(piece);
      if (transfers_.copy_in(target, payload)) bundle_.post(frame_header(FrameType::done, id));
      return true;
    }
    Op& op = engine_.new_op(type == FrameType::read ? Op::Kind::serve_read : Op::Kind::serve_write, &link_);
    op.memory.assign(piece);
    op.size = piece.size;
    if ((head.control & urgent_mark) != 0) op.priority = Priority::urgent;
    exposure->users.push_back(op);
    transfers_.add(op, id, Op::Stage::moving);
    type == FrameType::read ? transfers_.push(op)
                            : bundle_.post(marked_for(op.memory, frame_header(FrameType::grant, id)));
    return true;
  }

 private:
  [[nodiscard]] Errc check(const Exposure* exposure, const WindowRange& range, bool reads) const noexcept {
    if (refusing_) return Errc::closed;
    if (exposure == nullptr) return Errc::stale_window;
    if (!(reads ? exposure->readable : exposure->writable)) return Errc::access_denied;
    const std::uint64_t size = exposure->piece.size;
    return range.offset > size || range.size > size - range.offset ? Errc::out_of_range : Errc{};
  }

  Engine& engine_;
  Bundle& bundle_;
  Transfers& transfers_;
  ChannelImpl& link_;
  IdMap<Exposure> open_;
  bool refusing_ = false;
};

}  // namespace headrace::detail
