#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "headrace/channel/progress/range_checksum.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/flow.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/size.hpp"
#include "headrace/core/tag.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/prepared_list.hpp"
#include "headrace/schedule/nic_costs.hpp"

namespace headrace::detail {

class ChannelImpl;
class OpWatcher;
enum class TrackId : std::uint64_t;

/// Tags the list in which an op waits: for credit, for a message, for a rail, or for the channel's state.
struct Queued;
/// Tags the list that keeps track of an op: the sends that a flush must follow, or a window's users.
struct Tracked;

/// Holds one request in progress, or the serving of one of the peer's. The node reuses ops.
struct alignas(cache_line) Op : Hook<Queued>, Hook<Tracked> {
  enum class Kind : std::uint8_t { send, recv, write, read, serve_write, serve_read, flush, close, ready };

  /// Only the node changes an op's state. `is_legal` in op_state.hpp lists the transitions.
  enum class State : std::uint8_t {
    /// The peer knows nothing of it.
    waiting,
    /// The peer knows of it, and has yet to ask for the payload.
    announced,
    /// The peer has asked for the payload, and the op is queued for its first chunk.
    granted,
    /// Payload may be on a rail, so ending the op early takes the channel down.
    moving,
    /// The outcome is known and the channel has let go, but the kernel may still read the op's memory.
    draining,
    ended,
  };

  /// Tells how far a copy from GPU to GPU has got.
  enum class IpcState : std::uint8_t { none, offered, copying, copied };

  enum class NoticeState : std::uint8_t {
    none,
    /// The op is a write, and its notice follows when the bytes are in place.
    pending,
    /// The bytes are in place. Until it ends, the op is the send of its notice.
    sending,
  };

  /// Tells who carries out a read or a write.
  enum class Path : std::uint8_t { undecided, served, direct };

  // A small receive touches only the first two cache lines, which end inside `memory`.
  ChannelImpl* channel = nullptr;
  /// It is set only while the op runs and its request is in a completion queue.
  OpWatcher* watcher = nullptr;
  /// A receive accepts what `filter` says. The small fields that follow lie in its padding.
  [[no_unique_address]] TagFilter filter;
  Kind kind = Kind::send;
  State state = State::ended;
  ShortCode error;
  /// The node's `BlockRefCache` keeps the memory alive, and `memory` holds no reference of its own.
  bool uses_cached_ref = false;
  /// The op ended without using any field after `memory`, so those need no reset.
  bool tail_is_clean = false;
  /// This is the message's tag, once that is known.
  std::uint64_t tag = 0;
  std::uint64_t size = 0;
  /// A node numbers its ops in the order that they were posted.
  std::uint64_t sequence = 0;
  Segments memory;

  /// The op ends only once the peer says `done`.
  bool awaits_done = false;
  Priority priority = Priority::bulk;
  IpcState ipc = IpcState::none;
  NoticeState notice = NoticeState::none;
  Path path = Path::undecided;
  /// A NIC has been told to write to the op's device memory.
  bool needs_flush = false;
  /// This counts its chunks on rails that have closed and are still draining.
  std::uint32_t holds = 0;
  /// This is the transfer's number, or zero while it has none.
  std::uint64_t id = 0;
  /// These count the bytes that rails have been given or have claimed, and the bytes that they are done with.
  std::uint64_t started = 0;
  std::uint64_t finished = 0;
  /// A matched receive keeps its message's place in the order of arrival. A flush counts the messages that it
  /// follows.
  std::uint64_t message = 0;
  std::uint64_t window = 0;
  std::uint64_t window_offset = 0;
  /// A read or a write of a `PieceList` has this, which `memory` borrows from. So has any write with a
  /// notice.
  std::shared_ptr<const PreparedList> list;
  /// This counts the list's ranges that have gone to the peer.
  std::size_t ranges_sent = 0;
  /// This is the index of the piece for which the list was refused, or else zero.
  std::size_t failed_piece = 0;
  /// The notice's tag is in `tag`.
  std::vector<std::byte> notice_bytes;
  BlockRef pool;
  BlockRef lease;
  /// This says where the payload lands at the peer. It is set when the op is queued for chunks.
  NicCosts peers_costs;
  /// This sums the ranges that rails have claimed.
  RangeChecksum claims;
  /// It is used only while the node is traced.
  TrackId track{};

  [[nodiscard]] bool ended() const noexcept { return state == State::ended; }
  /// Tells whether the op's outcome is known.
  [[nodiscard]] bool settled() const noexcept { return state >= State::draining; }
  [[nodiscard]] bool serves() const noexcept { return kind == Kind::serve_write || kind == Kind::serve_read; }
  [[nodiscard]] bool receives() const noexcept {
    return kind == Kind::recv || kind == Kind::read || kind == Kind::serve_write;
  }

  /// Tells whether the peer needs the ranges of the op's list.
  [[nodiscard]] bool is_scattered() const noexcept {
    return list && kind != Kind::send && !list->is_one_range();
  }

  /// Undoes the claim of a range, which will have to come again.
  void unclaim(std::uint64_t offset, std::uint64_t length) noexcept {
    started -= length;
    claims.remove(offset, length);
  }
};

/// Joins a list when its op ends. It must outlive that.
class OpWatcher : public Hook<> {
 public:
  void watch(Op& op, List<OpWatcher>& ended) noexcept {
    HEADRACE_ASSERT(!op.ended() && op.watcher == nullptr, "a running op has at most one watcher");
    op.watcher = this;
    ended_ = &ended;
  }

  void on_ended(Op& op) noexcept {
    op.watcher = nullptr;
    ended_->push_back(*this);
  }

 private:
  List<OpWatcher>* ended_ = nullptr;
};

/// Names a range of an op's payload.
struct Chunk {
  Op* op = nullptr;
  std::uint64_t offset = 0;
  std::size_t length = 0;
  /// The rail places it in a bounce buffer, and it goes on to a GPU from there.
  bool staged = false;
};

}  // namespace headrace::detail
