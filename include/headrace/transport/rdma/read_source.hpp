#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/packet_queue.hpp"
#include "headrace/transport/rdma/range_opener.hpp"

namespace headrace::detail::rdma {

/// Lends a rail's outgoing chunks to the peer's READs. Loans take the data queue pairs in turn. Each chunk
/// passes these stages, in the order that the chunks were posted:
///
///     open       it is in the newest loan, which may still grow
///     sealed     its loan is complete
///     bound      the binds of its windows are in the send queue, since a window belongs to one queue pair
///     announced  those have completed, and a packet has told the peer
///     returned   the peer has read it
///     closing    the invalidations of its windows are in the send queue
///     released   those have completed, and its keys open nothing
///
/// This end invalidates its own windows, since not every peer's driver has SEND with invalidate.
class ReadSource {
 public:
  /// It may throw.
  ReadSource(ProtectionDomain& domain, Lending lending) : opener_{domain, lending} {}

  /// `read_only_domain` is that of the queue pair for read-only memory, if one was joined.
  void start(const std::vector<SendQueue*>& queues, const ProtectionDomain* read_only_domain) {
    queues_ = queues;
    max_ranges_ = std::min(max_ranges_in_loan, queues.front()->depth() / 4);
    opener_.set_read_only_domain(read_only_domain);
  }

  [[nodiscard]] const StagingRing<Mr>& staging() const noexcept { return opener_.staging(); }
  [[nodiscard]] bool has_chunks() const noexcept { return !chunks_.empty(); }
  /// Tells whether a chunk that the peer has read is yet to be released.
  [[nodiscard]] bool is_releasing() const noexcept { return released_ != returned_; }

  /// Takes a prefix of the source as a new chunk, and returns its length. Zero means that it must wait. It
  /// may throw.
  std::size_t add_chunk(ChunkHeader header, const Piece& source) {
    const Bytes bytes{source.data, std::min(source.size, max_chunk)};
    const Plan plan = opener_.plan(source);
    // Chunks share a loan only as loans run short, since all of a loan waits for its last byte.
    const bool shares = fits_open_loan(plan, bytes.size()) && open_.bytes + bytes.size() <= loans_ * 32 * kib;
    if (!shares && !seal()) return 0;
    const std::optional<Range> range = opener_.open(plan, bytes, nullptr);
    if (!range) return 0;
    if (open_.ranges == 0) open_.queue = is_read_only(plan) && !range->staged ? queues_.size() : take_turn();
    chunks_.push({.header = header, .first_range = ranges_closed_ + ranges_.size(), .queue = open_.queue});
    return add_range(*range);
  }

  /// Adds a prefix of the source to the chunk that was just added, and returns its length. It may throw.
  std::size_t extend_chunk(const Piece& source) {
    if (open_.ranges == 0 || open_.bytes + source.size > max_chunk) return 0;
    const Plan plan = opener_.plan(source);
    if (!fits_open_loan(plan, source.size)) return 0;
    const std::optional<Range> range = opener_.open(plan, {source.data, source.size}, &ranges_.back());
    return range ? add_range(*range) : 0;
  }

  /// Ends the open loan if it can, and adds as many invalidations and binds as the send queues take.
  void add_requests() {
    seal();
    while (closing_ != returned_ && add_window_requests(chunk_at(closing_), IBV_WR_LOCAL_INV)) ++closing_;
    while (bound_ != sealed_ && add_window_requests(chunk_at(bound_), IBV_WR_BIND_MW)) ++bound_;
  }

  /// Tells the peer of the loans that it can now read.
  void announce(PacketQueue& packets) {
    std::size_t size = 0;
    for (std::uint64_t next = announced_; next != bound_ && has_no_requests(chunk_at(next));) {
      const Chunk& chunk = chunk_at(next);
      ++next;
      size += frame_prefix + body_size(chunk);
      if (!chunk.ends_loan) continue;
      if (!packets.make_room(size)) return;
      for (; announced_ != next; ++announced_) add_record(packets, chunk_at(announced_));
      size = 0;
    }
  }

  /// The peer has read its oldest chunks. Returns false if it was not told of so many.
  bool on_returned(std::size_t count) noexcept {
    if (count > announced_ - returned_) return false;
    returned_ += count;
    return true;
  }

  /// Calls `on_released` for each chunk that the peer can no longer read.
  template <class OnReleased>
  void release(OnReleased on_released) {
    while (released_ != returned_) {
      const Chunk chunk = chunks_.front();
      if (chunk.windows != 0 && (released_ == closing_ || !has_no_requests(chunk))) return;
      for (std::size_t count = 0; count < chunk.ranges; ++count) opener_.close(ranges_.pop());
      ranges_closed_ += chunk.ranges;
      if (chunk.ends_loan) --loans_;
      chunks_.pop();
      ++released_;
      closing_ = std::max(closing_, released_);
      on_released();
    }
  }

  /// This must come before the queue pairs are destroyed.
  void close() noexcept { opener_.close_all(); }

 private:
  using Plan = RangeOpener::Plan;
  using Range = RangeOpener::Range;

  struct Chunk {
    ChunkHeader header;
    std::uint64_t first_range = 0;
    std::size_t queue = 0;
    /// Its binds or invalidations are over once its queue has completed this many requests.
    std::uint64_t requests_end = 0;
    std::uint16_t ranges = 0;
    std::uint16_t windows = 0;
    bool ends_loan = false;
  };

  struct OpenLoan {
    std::size_t queue = 0;
    std::size_t ranges = 0;
    std::size_t bytes = 0;
    std::size_t staged_bytes = 0;
  };

  static bool is_read_only(const Plan& plan) noexcept {
    return plan.method == Plan::Method::read_only_registration;
  }

  static std::size_t body_size(const Chunk& chunk) noexcept {
    return sizeof(ChunkRoute) + chunk.ranges * sizeof(RemoteRange);
  }

  Chunk& chunk_at(std::uint64_t number) noexcept { return chunks_[number - released_]; }
  Range& range_of(const Chunk& chunk, std::size_t index) noexcept {
    return ranges_[chunk.first_range + index - ranges_closed_];
  }

  [[nodiscard]] bool has_no_requests(const Chunk& chunk) const noexcept {
    return chunk.windows == 0 || queues_[chunk.queue]->has_completed(chunk.requests_end);
  }

  std::size_t take_turn() noexcept {
    turn_ = turn_ + 1 < queues_.size() ? turn_ + 1 : 0;
    return turn_;
  }

  [[nodiscard]] bool fits_open_loan(const Plan& plan, std::size_t size) const noexcept {
    if (open_.ranges == 0 || open_.ranges == max_ranges_) return false;
    if (is_read_only(plan) != (open_.queue == queues_.size())) return false;
    // Several loans must fit the staging ring, or the copying and the READs would take turns.
    return plan.method != Plan::Method::staging || open_.staged_bytes + size <= max_staged_piece;
  }

  std::size_t add_range(const Range& range) {
    const std::uint32_t length = range.remote.length;
    open_.bytes += length;
    if (range.staged) open_.staged_bytes += length;
    if (range.continues_previous) {
      ranges_.back().remote.length += length;
      return length;
    }
    ranges_.push(range);
    ++open_.ranges;
    ++chunks_.back().ranges;
    if (range.window != nullptr) ++chunks_.back().windows;
    return length;
  }

  /// Returns whether no loan is open afterwards.
  bool seal() noexcept {
    if (open_.ranges == 0) return true;
    if (loans_ == max_loans) return false;
    chunks_.back().ends_loan = true;
    sealed_ = released_ + chunks_.size();
    ++loans_;
    open_ = {};
    return true;
  }

  /// Returns false if the send queue lacks room.
  bool add_window_requests(Chunk& chunk, ibv_wr_opcode opcode) {
    if (chunk.windows == 0) return true;
    SendQueue& queue = *queues_[chunk.queue];
    if (queue.room() < chunk.windows) return false;
    chunk.requests_end = queue.added() + chunk.windows;
    for (std::size_t index = 0; index < chunk.ranges; ++index) {
      const Range& range = range_of(chunk, index);
      if (range.window == nullptr) continue;
      ibv_send_wr& request = queue.add(opcode);
      const RemoteRange& remote = range.remote;
      if (opcode == IBV_WR_BIND_MW) {
        request.bind_mw = {
            range.window, remote.key, {range.mr, remote.address, remote.length, IBV_ACCESS_REMOTE_READ}};
      } else {
        request.invalidate_rkey = remote.key;
      }
      // Otherwise the news would wait for the READs behind it.
      if (chunk.ends_loan && queue.added() == chunk.requests_end) request.send_flags = IBV_SEND_SIGNALED;
    }
    return true;
  }

  void add_record(PacketQueue& packets, const Chunk& chunk) noexcept {
    std::byte* const body = packets.add_record(chunk_flag, chunk.header, body_size(chunk));
    store(body, ChunkRoute{static_cast<std::uint16_t>(chunk.queue), chunk.ends_loan});
    for (std::size_t index = 0; index < chunk.ranges; ++index)
      store(body + sizeof(ChunkRoute) + index * sizeof(RemoteRange), range_of(chunk, index).remote);
  }

  RangeOpener opener_;
  std::vector<SendQueue*> queues_;
  std::size_t max_ranges_ = 0;
  std::size_t turn_ = 0;
  OpenLoan open_;
  /// This counts the sealed loans that are not released.
  std::size_t loans_ = 0;
  Fifo<Chunk> chunks_;
  Fifo<Range> ranges_;
  std::uint64_t ranges_closed_ = 0;
  /// Each counts the chunks that have reached that stage.
  std::uint64_t sealed_ = 0;
  std::uint64_t bound_ = 0;
  std::uint64_t announced_ = 0;
  std::uint64_t returned_ = 0;
  std::uint64_t closing_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace headrace::detail::rdma
