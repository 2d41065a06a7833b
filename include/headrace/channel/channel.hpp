#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "headrace/channel/data_argument.hpp"
#include "headrace/channel/piece_list.hpp"
#include "headrace/channel/request.hpp"
#include "headrace/channel/window.hpp"
#include "headrace/core/flow.hpp"
#include "headrace/core/stats.hpp"
#include "headrace/memory/pool.hpp"

namespace headrace {

/// All the rails to one peer, as one reliable pipe of tagged messages. It belongs to its node's thread.
/// A source or destination is a buffer, a slice, a span of bytes, or a list of those. A request keeps
/// buffers alive; raw memory must stay valid until it ends. Failures come in each request's result.
/// Destroying the channel aborts its requests, and does not wait for messages to arrive.
class Channel {
 public:
  /// An empty channel, whose requests fail with `Errc::invalid_handle`.
  Channel() = default;

  /// Ends when the handshake does. The other calls need not wait for it.
  Request ready();

  /// Ends when the source may be reused. It may wait for the peer to post its receive.
  [[gnu::always_inline]] Request send(Tag tag, const detail::Source& source,
                                      Priority priority = Priority::bulk) {
    const detail::Piece& piece = source.piece();
    if (source.single() && piece.device() == nullptr && try_send(tag, {piece.data, piece.size}, priority))
      return {*impl_.node().base(), tag, piece.size};
    return request_for(start_send(tag, source, priority));
  }

  /// Takes the earliest message with this tag, or with `any_tag`. If the destination is too short, the
  /// result gives the size needed and the message stays queued.
  [[gnu::always_inline]] Request recv(detail::TagFilter tag, const detail::Destination& destination) {
    const detail::Piece& piece = destination.piece();
    return request_for(destination.single()
                           ? start_recv(tag.tag, tag.any, {piece.data, piece.size}, piece.block)
                           : start_recv(tag, destination));
  }

  /// Receives into a lease of the message's size, which comes in `Result::buffer`. If the pool has no
  /// room, the result gives the size needed and the message stays queued. The request keeps the pool alive.
  Request recv(detail::TagFilter tag, Pool& pool);

  /// Opens memory to the peer until the window is revoked: a slice, or a list of them that the window
  /// addresses end to end. Read-only memory can only be read. Throws `Errc::invalid_handle` if the channel is
  /// empty or its node is gone.
  template <std::convertible_to<detail::Source> Data = std::initializer_list<Slice>>
  Window expose(Data&& data, Access access = Access::read_write, Exposure exposure = Exposure::served) {
    return open_window(std::forward<Data>(data), detail::allowed_access<Data>(access), exposure);
  }

  /// Ends when the bytes are in the peer's window, from `offset` on. The peer must poll meanwhile, unless the
  /// window is direct.
  Request write(WindowToken window, std::uint64_t offset, const detail::Source& source,
                Priority priority = Priority::bulk);

  /// The same, for each piece of a list. A bad piece fails the request before any byte moves.
  Request write(WindowToken window, const PieceList& list, Priority priority = Priority::bulk);

  /// These two send the notice once every byte is in the window, and end when that send does. A write that
  /// fails first sends none.
  Request write(WindowToken window, std::uint64_t offset, const detail::Source& source, const Notice& notice,
                Priority priority = Priority::bulk);
  Request write(WindowToken window, const PieceList& list, const Notice& notice,
                Priority priority = Priority::bulk);

  /// Fills the destination from the peer's window, from `offset` on, under the same condition.
  Request read(WindowToken window, std::uint64_t offset, const detail::Destination& destination,
               Priority priority = Priority::bulk);

  /// The same, for each piece of a list. A bad piece fails the request before any byte moves.
  Request read(WindowToken window, const PieceList& list, Priority priority = Priority::bulk);

  /// Holds back the sends, writes and reads that are posted from now on, until the work now in the CUDA
  /// stream has ended. It returns at once. Throws `Errc::no_gpu`, `Errc::invalid_handle`, or
  /// `Errc::gpu_failure`, as for a stream that is being captured.
  void follow(CUstream_st* stream);

  /// Ends when all earlier sends and writes are at the peer.
  Request flush();

  /// Cancels the receives that have not matched, and shuts the channel. Success means that all that was
  /// sent has arrived.
  Request close();

  /// Sets the channel's weight among its node's channels, and its rate limits, from now on. Throws
  /// `Errc::bad_option` unless the weight is above 0 and at most 1e9.
  void set_flow(const Flow& flow);

  /// A snapshot, which can still be taken once the channel has ended. It allocates, and does not poll.
  [[nodiscard]] ChannelStats stats() const;

 private:
  friend detail::Internals;

  explicit Channel(detail::ImplPtr<detail::ChannelImpl> impl) noexcept : impl_{std::move(impl)} {}

  [[gnu::always_inline]] Request request_for(detail::Op* op) const noexcept {
    if (op == nullptr) [[unlikely]] {
      return Request{impl_.node().why_unusable()};
    }
    return {*impl_.node().base(), *op};
  }

  // Every message makes one of these calls, so they take and give only values that fit in registers. They
  // give a null op if there is no usable node.
  bool try_send(Tag tag, detail::ConstBytes bytes, Priority priority);
  detail::Op* start_send(Tag tag, const detail::Source& source, Priority priority);
  detail::Op* start_recv(std::uint64_t tag, bool any, detail::Bytes bytes, detail::Block* block);
  detail::Op* start_recv(detail::TagFilter tag, const detail::Destination& list);

  /// Makes an op, has `fill` complete it, and passes it to the member `submit` of the implementation, with
  /// any further arguments.
  template <auto submit, class Fill, class... Arguments>
  detail::Op* start(detail::Op::Kind kind, Fill fill, Arguments... arguments);
  template <class Data>
  Request start_one_sided(detail::Op::Kind kind, WindowToken window, std::uint64_t offset, const Data& data,
                          Priority priority);
  /// `notice` may be null.
  Request start_list(detail::Op::Kind kind, WindowToken window, const PieceList& list, const Notice* notice,
                     Priority priority);
  Window open_window(const detail::Source& memory, Access access, Exposure exposure);

  detail::ImplPtr<detail::ChannelImpl> impl_;
};

}  // namespace headrace
