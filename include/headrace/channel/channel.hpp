#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "headrace/channel/data_argument.hpp"
#include "headrace/channel/request.hpp"
#include "headrace/channel/window.hpp"
#include "headrace/memory/pool.hpp"

namespace headrace {

/// All the rails to one peer, as one reliable pipe of tagged messages. It belongs to its node's thread.
/// A source or destination is a buffer, a slice, a span of bytes, or a list of those. A request keeps
/// buffers alive; raw memory must stay valid until it ends. Failures come in each request's result.
/// Destroying the channel aborts its requests, and does not wait for messages to arrive.
class Channel {
 public:
  Channel() = default;

  /// Ends when the handshake does. The other calls need not wait for it.
  Request ready() {
    return start(Kind::ready, [](detail::Link& link, detail::Op& op) { link.await_ready(op); });
  }

  /// Ends when the source may be reused. It may wait for the peer to post its receive.
  [[gnu::flatten]] Request send(Tag tag, const detail::Source& source, Priority priority = Priority::bulk) {
    if (detail::Link* const link = link_.get(); link != nullptr && source.single()) [[likely]] {
      const detail::Piece& piece = source.piece();
      if (piece.device() == nullptr && link->try_send(tag.value, {piece.data, piece.size}, priority))
        return {*link_.engine(), tag, piece.size};
    }
    return send_later(tag, source, priority);
  }

  /// Takes the earliest message with this tag, or with `any_tag`. If the destination is too short, the
  /// result gives the size needed and the message stays queued.
  [[gnu::flatten]] Request recv(detail::TagFilter tag, const detail::Destination& destination) {
    return start(Kind::recv, [&](detail::Link& link, detail::Op& op) {
      op.filter = tag;
      destination.copy_to(op.memory);
      link.receive(op);
    });
  }

  /// Receives into a lease of the message's size, which comes in `Result::buffer`. If the pool has no
  /// room, the result gives the size needed and the message stays queued.
  Request recv(detail::TagFilter tag, Pool& pool) {
    detail::Block* const arena = detail::Inside::of(pool).get();
    if (arena == nullptr) return Request{Errc::invalid_handle};
    return start(Kind::recv, [&](detail::Link& link, detail::Op& op) {
      op.filter = tag;
      op.pool = detail::BlockRef{arena};
      link.receive(op);
    });
  }

  /// Opens memory to the peer until the window is revoked. A read-only slice can only be read.
  template <std::convertible_to<ConstSlice> Data>
  Window expose(Data&& data, Access access = Access::read_write) {
    const ConstSlice slice = std::forward<Data>(data);
    return open_window(detail::Inside::of(slice), std::convertible_to<Data, Slice> ? access : Access::read);
  }

  /// Ends when the bytes are in the peer's window, from `offset` on.
  Request write(WindowToken window, std::uint64_t offset, const detail::Source& source,
                Priority priority = Priority::bulk) {
    return reach(Kind::write, window, offset, source, priority);
  }

  /// Fills the destination from the peer's window, from `offset` on.
  Request read(WindowToken window, std::uint64_t offset, const detail::Destination& destination,
               Priority priority = Priority::bulk) {
    return reach(Kind::read, window, offset, destination, priority);
  }

  /// Ends when all earlier sends and writes are at the peer.
  Request flush() {
    return start(Kind::flush, [](detail::Link& link, detail::Op& op) { link.flush(op); });
  }

  /// Cancels the receives that have not matched, and shuts the channel. Success means that all that was
  /// sent has arrived.
  Request close() {
    return start(Kind::close, [](detail::Link& link, detail::Op& op) { link.close(op); });
  }

  /// Sets the channel's weight among its node's channels, and its rate limits, from now on. Throws
  /// `Errc::bad_option` for a weight that is not above zero.
  void set_flow(const Flow& flow) {
    static_cast<void>(link_.engine().require());
    const bool valid = flow.weight > 0 && flow.weight <= 1e9;
    if (!valid) throw Error{Errc::bad_option, "Flow::weight must be above 0 and at most 1e9"};
    link_.get()->set_flow(flow);
  }

  [[nodiscard]] ChannelStats stats() const {
    if (const detail::Link* const link = link_.get()) return link->stats();
    ChannelStats stats;
    stats.state = ChannelState::failed;
    stats.error = link_.engine().why_unusable();
    stats.reason = stats.error.message();
    return stats;
  }

 private:
  friend detail::Inside;
  using Kind = detail::Op::Kind;

  explicit Channel(detail::Owned<detail::Link> link) noexcept : link_{std::move(link)} {}

  template <class Submit>
  Request start(Kind kind, Submit submit) {
    detail::Link* const link = link_.get();
    if (!link_.engine().usable()) return Request{link_.engine().why_unusable()};
    detail::Op& op = link_.engine()->new_op(kind, link);
    submit(*link, op);
    return {*link_.engine(), op};
  }

  [[gnu::noinline]] Request send_later(Tag tag, const detail::Source& source, Priority priority) {
    return start(Kind::send, [&](detail::Link& link, detail::Op& op) {
      op.tag = tag.value;
      op.priority = priority;
      source.copy_to(op.memory);
      op.size = op.memory.size();
      link.submit(op);
    });
  }

  template <class Data>
  Request reach(Kind kind, WindowToken window, std::uint64_t offset, const Data& data, Priority priority) {
    return start(kind, [&](detail::Link& link, detail::Op& op) {
      op.priority = priority;
      op.window = window.key_;
      op.window_offset = offset;
      data.copy_to(op.memory);
      op.size = op.memory.size();
      link.submit(op);
    });
  }

  Window open_window(const detail::Piece& piece, Access access) {
    detail::Link* const link = link_.get();
    if (!link_.engine().usable()) throw Error{link_.engine().why_unusable()};
    auto exposure = std::make_unique<detail::Exposure>();
    exposure->piece = piece;
    exposure->keep = detail::BlockRef{piece.block};
    exposure->readable = access != Access::write;
    exposure->writable = access != Access::read;
    link->expose(*exposure);
    const WindowToken token{exposure->key, piece.size};
    return {{*link_.engine(), std::move(exposure)}, token};
  }

  detail::Owned<detail::Link> link_;
};

}  // namespace headrace
