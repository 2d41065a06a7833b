#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>
#include <span>
#include <string>

#include "headrace/channel/protocol/incoming_list.hpp"
#include "headrace/channel/protocol/transfers.hpp"
#include "headrace/channel/protocol/window_impl.hpp"

namespace headrace::detail {

/// Serves the peer's reads and writes.
class Windows {
 public:
  /// `peer` names the peer in a trace, and must outlive this.
  Windows(NodeImpl& node, ChannelImpl& channel, RailSet& rails, Transfers& transfers,
          const std::string& peer) noexcept
      : node_{node}, channel_{channel}, rails_{rails}, transfers_{transfers}, peer_{peer} {}

  void add(WindowImpl& window) { window.open_in(open_); }

  /// Refuses new reads and writes, because this end is closing.
  void refuse_all() noexcept { refusing_ = true; }

  void remove_all() {
    for (WindowImpl* const window : open_.values()) window->close();
    incoming_.clear();
  }

  // Each of the next three gives false for an invalid frame.

  /// Takes `write`, `write_inline` and `read`.
  bool on_frame(FrameHeader header, ConstBytes body) {
    const FrameType type = type_of(header);
    if (body.size() < sizeof(WindowRange) || !admit(header.word)) return false;
    const auto target = load_once<WindowRange>(body.data());
    const ConstBytes payload = body.subspan(sizeof target);
    if (payload.size() != (type == FrameType::write_inline ? target.size : 0)) return false;

    const ListRange range{target.offset, target.size};
    WindowImpl* const window = find(target.window);
    if (const auto fault = check(window, {&range, 1}, type == FrameType::read)) {
      refuse(header.word, *fault);
    } else if (type == FrameType::write_inline) {
      write_inline(header.word, *window, range, payload);
    } else {
      serve(type == FrameType::read ? Op::Kind::serve_read : Op::Kind::serve_write, header, *window,
            {&range, 1});
    }
    return true;
  }

  bool on_ranges(std::uint64_t first_piece, ConstBytes body) { return incoming_.add(first_piece, body); }

  /// Takes `write_list` and `read_list`.
  bool on_list(FrameHeader header, ConstBytes body) {
    const auto target = body_as<WindowList>(body);
    if (!target || target->pieces == 0 || target->pieces != incoming_.pieces() || !admit(header.word))
      return false;
    const bool reads = type_of(header) == FrameType::read_list;
    WindowImpl* const window = find(target->window);
    if (!incoming_.is_whole()) {
      refuse(header.word, {no_room});
    } else if (const auto fault = check(window, incoming_.ranges(), reads)) {
      refuse(header.word, *fault);
    } else {
      serve(reads ? Op::Kind::serve_read : Op::Kind::serve_write, header, *window, incoming_.ranges());
    }
    incoming_.clear();
    return true;
  }

 private:
  /// This refuses a read or a write whose pieces there is no memory to list.
  static constexpr Errc no_room = Errc::too_many_announcements;
  /// A piece is several segments where it crosses the slices of a window.
  static constexpr std::size_t max_served_segments = 2 * max_list_pieces;

  bool admit(std::uint64_t id) noexcept {
    // The peer may count a read as over a little before this end does.
    const std::uint64_t limit = 2 * std::uint64_t{node_.options.max_announcements} + 1024;
    return transfers_.accept_peer_id(id) && transfers_.serving() < limit;
  }

  [[nodiscard]] WindowImpl* find(std::uint64_t key) const noexcept {
    WindowImpl* const own = open_.find(key);
    return own != nullptr ? own : node_.windows.find(key);
  }

  [[nodiscard]] std::optional<ListFault> check(const WindowImpl* window, std::span<const ListRange> ranges,
                                               bool reads) const noexcept {
    if (refusing_) return ListFault{Errc::closed};
    if (window == nullptr) return ListFault{Errc::stale_window};
    if (!(reads ? window->readable : window->writable)) return ListFault{Errc::access_denied};
    std::uint64_t total = 0;
    for (std::size_t piece = 0; piece < ranges.size(); ++piece) {
      const bool overflows = __builtin_add_overflow(total, ranges[piece].size, &total);
      if (overflows || !ranges[piece].fits(window->memory.size()))
        return ListFault{Errc::out_of_range, piece};
    }
    return std::nullopt;
  }

  void refuse(std::uint64_t id, const ListFault& fault) {
    const std::uint64_t piece = fault.piece;
    rails_.post(frame_header(FrameType::done, id, fault.code), piece != 0 ? bytes_of(piece) : ConstBytes{});
  }

  void write_inline(std::uint64_t id, WindowImpl& window, ListRange range, ConstBytes payload) {
    window.memory.append_to(inline_target_, range.offset, range.size);
    if (inline_target_.on_device()) [[unlikely]] {
      upload_inline(id, window, payload);
    } else {
      inline_target_.scatter(payload);
      rails_.post(frame_header(FrameType::done, id));
    }
    inline_target_.clear();
  }

  /// A write that outlasts its frame needs an op, for a revocation or a close to wait for.
  [[gnu::noinline]] void upload_inline(std::uint64_t id, WindowImpl& window, ConstBytes payload) {
    Op& op = node_.new_op(Op::Kind::serve_write, &channel_);
    inline_target_.append_to(op.memory, 0, payload.size());
    op.size = payload.size();
    op.started = op.size;
    node_.trace_start(op, peer_);
    window.users.push_back(op);
    transfers_.add(op, id, Op::State::moving);
    transfers_.upload(op, payload);
  }

  void serve(Op::Kind kind, FrameHeader header, WindowImpl& window, std::span<const ListRange> ranges) {
    Op& op = node_.new_op(kind, &channel_);
    const bool listed = list_memory(window, ranges, op.memory);
    op.size = op.memory.size();
    if ((header.control & urgent_flag) != 0) op.priority = Priority::urgent;
    node_.trace_start(op, peer_);
    if (!listed) {
      node_.end(op, no_room);
      return refuse(header.word, {no_room});
    }
    window.users.push_back(op);
    if (kind == Op::Kind::serve_read) {
      transfers_.add(op, header.word, Op::State::announced);
      transfers_.send_payload(op);
    } else {
      transfers_.add(op, header.word, Op::State::moving);
      rails_.post(rails_.ask_for_payload(FrameType::grant, header.word, op.memory));
    }
  }

  /// The peer chooses how much memory this takes, so running out fails only its request.
  bool list_memory(const WindowImpl& window, std::span<const ListRange> ranges, Segments& memory) const {
    try {
      if (ranges.size() > 1) memory.reserve(ranges.size());
      for (const ListRange& range : ranges) {
        window.memory.append_to(memory, range.offset, range.size);
        if (transfers_.served_segments() + memory.count() > max_served_segments) return false;
      }
    } catch (const std::bad_alloc&) {
      return false;
    }
    return true;
  }

  NodeImpl& node_;
  ChannelImpl& channel_;
  RailSet& rails_;
  Transfers& transfers_;
  const std::string& peer_;
  IdMap<WindowImpl> open_;
  IncomingList incoming_;
  /// It is a member only so that its storage is kept.
  Segments inline_target_;
  bool refusing_ = false;
};

}  // namespace headrace::detail
