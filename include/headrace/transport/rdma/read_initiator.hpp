#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/core/fifo.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/protection_domain.hpp"
#include "headrace/transport/rdma/records.hpp"
#include "headrace/transport/rdma/send_queue.hpp"

namespace headrace::detail::rdma {

/// A piece past the limit is halved, so that no remainder is so short that the CPU would have to place it.
constexpr std::size_t request_length(std::size_t piece, std::size_t limit) noexcept {
  return piece <= limit ? piece : std::min(limit, piece / 2 + 1);
}

/// Some NICs put the reply to so short a READ in its completion, for the CPU to copy.
inline constexpr std::size_t max_read_in_completion = 64;

/// READs a rail's incoming chunks into their destinations. Only this end ever writes this end's memory, so
/// destroying the queue pairs is enough to stop all writes. Queue pairs complete in any order, but chunks are
/// reported in the order that they came.
class ReadInitiator {
 public:
  ReadInitiator(ProtectionDomain& domain, bool soft_roce)
      : domain_{domain}, staging_{domain.create_staging()}, soft_roce_{soft_roce} {}

  /// Each queue gets at most `max_reads` at once, and keeps half its room for other requests.
  void start(const std::vector<SendQueue*>& queues, std::size_t max_reads, std::size_t max_message) {
    for (SendQueue* const queue : queues)
      queues_.push_back({queue, std::min(max_reads, queue->depth() / 2 - 1)});
    max_message_ = max_message;
  }

  [[nodiscard]] const StagingRing<Mr>& staging() const noexcept { return staging_; }
  [[nodiscard]] bool has_chunks() const noexcept { return unplaced_ != 0; }

  /// Returns the length of the chunk that a record's body describes. It gives nothing if that is malformed,
  /// or more than a peer may have lent.
  [[nodiscard]] std::optional<std::size_t> length_of(ConstBytes body) const noexcept {
    const std::size_t count = body.size() / sizeof(RemoteRange);
    if (count == 0 || body.size() != sizeof(ChunkRoute) + count * sizeof(RemoteRange)) return std::nullopt;
    if (load<ChunkRoute>(body.data()).queue_pair >= queues_.size()) return std::nullopt;
    if (std::max(ranges_.size() + count, unplaced_ + 1) > max_loans * max_ranges_in_loan) return std::nullopt;
    std::size_t length = 0;
    for (std::size_t index = 0; index < count; ++index) {
      const std::size_t part = range_in(body, index).length;
      if (part == 0) return std::nullopt;
      length += part;
    }
    return length <= max_chunk ? std::optional{length} : std::nullopt;
  }

  /// `length` is what `length_of` gave for the body.
  void add(ConstBytes body, std::size_t length, const ChunkTarget& target) {
    for (std::size_t index = 0; index < body.size() / sizeof(RemoteRange); ++index)
      ranges_.push(range_in(body, index));
    chunks_.push({target, length, 0, load<ChunkRoute>(body.data())});
    ++unplaced_;
  }

  /// Adds as many READs to the send queues as they take. It may throw.
  void issue_reads() {
    while (!chunks_.empty()) {
      Queue& queue = queues_[chunks_.front().route.queue_pair];
      if (queue.in_flight >= queue.limit || queue.sends->room() < 2 || !issue_read(queue)) return;
    }
  }

  /// Acts on the READs that have completed, and calls `on_placed` for each chunk that is now in place.
  template <class OnPlaced>
  void finish_reads(OnPlaced on_placed) {
    while (!reads_.empty() && reads_.front().queue->sends->has_completed(reads_.front().requests_end)) {
      const Read read = reads_.pop();
      read.queue->in_flight -= read.requests;
      if (!read.staged.empty()) {
        copy_bytes(read.destination, read.staged.data(), read.staged.size());
        staging_.free_oldest(read.staged.size());
      }
      unplaced_ -= read.chunks_placed;
      for (std::size_t count = 0; count < read.chunks_placed; ++count) on_placed();
    }
  }

 private:
  /// This is half of the smallest MTU, and more than a NIC leaves to the CPU.
  static constexpr std::size_t tail_size = 128;

  struct Queue {
    SendQueue* sends = nullptr;
    std::size_t limit = 0;
    std::size_t in_flight = 0;
    std::size_t unsignalled = 0;
  };

  struct Chunk {
    ChunkTarget target;
    std::size_t length = 0;
    std::size_t requested = 0;
    ChunkRoute route;
  };

  /// Stands for the one or two work requests that fill one piece.
  struct Read {
    Queue* queue = nullptr;
    std::size_t requests = 0;
    /// It is complete once its queue has completed this many requests.
    std::uint64_t requests_end = 0;
    /// These chunks are then in place.
    std::size_t chunks_placed = 0;
    /// A staged read lands in `staged`, and is then copied to `destination`.
    ConstBytes staged;
    std::byte* destination = nullptr;
  };

  static RemoteRange range_in(ConstBytes body, std::size_t index) noexcept {
    return load<RemoteRange>(&body[sizeof(ChunkRoute) + index * sizeof(RemoteRange)]);
  }

  /// Returns false if it must wait for room in the staging ring.
  bool issue_read(Queue& queue) {
    Chunk& chunk = chunks_.front();
    Piece piece = chunk.target.at(chunk.requested, ranges_.front().length);
    piece.size = request_length(piece.size, max_message_);
    Read read{.queue = &queue, .staged = {}};
    ConstBytes local{piece.data, piece.size};
    const ibv_mr* mr = domain_.find_mr(piece, staging_.reason);
    if (mr == nullptr) {
      local = staging_.allocate(piece.size);
      if (local.empty()) return false;
      read.staged = local;
      read.destination = piece.data;
      mr = staging_.mr().get();
    }
    chunk.requested += local.size();
    if (chunk.requested == chunk.length) read.chunks_placed = finish_issuing_chunk();

    RemoteRange remote = take_remote(local.size());

    const bool delivers = read.chunks_placed != 0 || !read.staged.empty();
    const std::size_t head = head_size(local.size(), delivers, piece.device() != nullptr);
    if (head != 0) add_read(queue, remote, local.first(head), *mr);
    remote.address += head;
    ibv_send_wr& last = add_read(queue, remote, local.subspan(head), *mr);
    // Completions come while most READs are still in flight, so the queue is refilled before it drains.
    if (delivers || queue.unsignalled >= queue.limit / 4) {
      last.send_flags = IBV_SEND_SIGNALED;
      queue.unsignalled = 0;
    }
    read.requests = head != 0 ? 2 : 1;
    read.requests_end = queue.sends->added();
    reads_.push(read);
    return true;
  }

  /// Returns how many chunks the oldest one's last READ completes. Those of a loan are placed together,
  /// unless the sink has yet to take the rest.
  std::size_t finish_issuing_chunk() noexcept {
    const bool ends_loan = chunks_.pop().route.ends_loan != 0;
    ++issued_of_loan_;
    return ends_loan || chunks_.empty() ? std::exchange(issued_of_loan_, 0) : 0;
  }

  RemoteRange take_remote(std::size_t size) noexcept {
    RemoteRange& rest = ranges_.front();
    const RemoteRange taken = rest;
    rest.address += size;
    rest.length -= static_cast<std::uint32_t>(size);
    if (rest.length == 0) ranges_.pop();
    return taken;
  }

  /// Says how much of a piece goes in an unsignalled READ, ahead of the one whose completion counts.
  [[nodiscard]] std::size_t head_size(std::size_t size, bool delivers, bool on_device) const noexcept {
    // The end of a range can leave so little. With no completion of its own, the NIC must place it.
    if (on_device && size <= max_read_in_completion) return size;
    // Soft-RoCE can give up halfway through a reply and report success, but it then flushes all that follows.
    // So the completion that counts is that of a tail, which comes whole or not at all.
    return soft_roce_ && delivers && size > 2 * tail_size ? size - tail_size : 0;
  }

  static ibv_send_wr& add_read(Queue& queue, const RemoteRange& remote, ConstBytes local, const ibv_mr& mr) {
    ibv_send_wr& request = queue.sends->add(IBV_WR_RDMA_READ, local, mr.lkey);
    request.wr.rdma = {remote.address, remote.key};
    ++queue.in_flight;
    ++queue.unsignalled;
    return request;
  }

  ProtectionDomain& domain_;
  StagingRing<Mr> staging_;
  bool soft_roce_;
  std::size_t max_message_ = 0;
  std::vector<Queue> queues_;
  /// These chunks need more READs, from these ranges.
  Fifo<Chunk> chunks_;
  Fifo<RemoteRange> ranges_;
  /// This many chunks need no more, and will count as placed with a later one.
  std::size_t issued_of_loan_ = 0;
  Fifo<Read> reads_;
  std::size_t unplaced_ = 0;
};

}  // namespace headrace::detail::rdma
