#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/read_source.hpp"

namespace headrace::detail::rdma {

/// READs a rail's incoming chunks into their destinations. Only this end ever writes this end's memory, so
/// destroying the queue pair is enough to stop all writes.
class ReadInitiator {
 public:
  ReadInitiator(ProtectionDomain& domain, SendQueue& send_queue, bool soft_roce)
      : domain_{domain}, send_queue_{send_queue}, staging_{&domain}, soft_roce_{soft_roce} {}

  void start(std::size_t max_reads, std::size_t max_message) noexcept {
    max_reads_ = max_reads;
    max_message_ = max_message;
  }

  [[nodiscard]] const StagingBuffer& staging() const noexcept { return staging_; }
  /// A peer that keeps to the protocol never exposes more chunks than this end can hold.
  [[nodiscard]] bool full() const noexcept { return chunks_.size() == max_exposed_chunks; }
  [[nodiscard]] bool has_work() const noexcept { return issued_ < chunks_.size() || placed_ != 0; }
  /// Returns whether a READ waits for earlier SENDs. It waits outside the send queue, where it would block
  /// later ones.
  [[nodiscard]] bool read_deferred() const noexcept { return read_deferred_; }

  void add(const ReadDescriptor& source, const ChunkTarget& target) {
    HEADRACE_ASSERT(!full(), "the rail refuses a chunk that there is no room for");
    chunks_.push({source, target, 0});
  }

  /// Issues no more READs than the peer serves at once, or they would hold up the packets behind them.
  void issue_reads() {
    read_deferred_ = wants_read() && !send_queue_.may_read();
    if (read_deferred_) return;
    while (wants_read() && send_queue_.room() > 3) {
      if (!issue_read(chunks_[issued_])) return;
    }
  }

  /// Returns true if this READ completes a chunk.
  bool on_read_complete(const WorkContext& read) noexcept {
    HEADRACE_ASSERT(reads_in_flight_ != 0, "each READ completes once");
    --reads_in_flight_;
    copy_bytes(read.destination, read.staged.data(), read.staged.size());
    staging_.free_oldest(read.staged.size());
    if (read.ends_chunk) ++placed_;
    HEADRACE_ASSERT(placed_ <= issued_, "a chunk is placed only after all its READs were issued");
    return read.ends_chunk;
  }

  /// Calls `release` for each placed chunk, with its window's key if it has one, until that returns false.
  template <class Release>
  void release_placed(Release release) {
    while (placed_ != 0) {
      const ReadDescriptor& source = chunks_.front().source;
      if (!release(source.is_window != 0 ? std::optional{source.rkey} : std::nullopt)) return;
      chunks_.pop();
      --placed_;
      --issued_;
    }
  }

 private:
  /// This is half of the smallest MTU, and more than a NIC leaves to the CPU.
  static constexpr std::size_t tail_size = 128;

  struct Chunk {
    ReadDescriptor source;
    ChunkTarget target;
    std::size_t requested_bytes = 0;
  };

  [[nodiscard]] bool wants_read() const noexcept {
    return issued_ < chunks_.size() && reads_in_flight_ < max_reads_;
  }

  /// Returns false if it must wait for room in the staging buffer.
  bool issue_read(Chunk& chunk) {
    Piece piece = chunk.target.at(chunk.requested_bytes, chunk.source.length - chunk.requested_bytes);
    // A long piece is halved, so that no remainder is so short that the CPU would have to place it.
    if (piece.size > max_message_) piece.size = std::min(max_message_, piece.size / 2 + 1);
    WorkContext context{.kind = WorkContext::Kind::read, .staged = {}};
    ConstBytes local{piece.data, piece.size};
    const ibv_mr* mr = domain_.find_mr(piece, staging_.reason);
    if (mr == nullptr) {
      local = staging_.allocate(piece.size);
      if (local.empty()) return false;
      context.staged = local;
      context.destination = piece.data;
      mr = staging_.mr();
    }
    context.ends_chunk = chunk.requested_bytes + local.size() == chunk.source.length;
    // Soft-RoCE can give up halfway through a reply and report success, but it then flushes all that follows.
    // So the completion that counts is that of a tail, which comes whole or not at all.
    if (soft_roce_ && context.needs_completion() && local.size() > 2 * tail_size) {
      add_read(chunk, {.kind = WorkContext::Kind::read, .staged = {}}, local.first(local.size() - tail_size),
               *mr);
      local = local.last(tail_size);
    }
    add_read(chunk, context, local, *mr);
    return true;
  }

  void add_read(Chunk& chunk, const WorkContext& context, ConstBytes local, const ibv_mr& mr) {
    ibv_send_wr& request = send_queue_.add(IBV_WR_RDMA_READ, context, local, mr.lkey);
    request.wr.rdma = {chunk.source.address + chunk.requested_bytes, chunk.source.rkey};
    if (context.needs_completion()) request.send_flags = IBV_SEND_SIGNALED;
    chunk.requested_bytes += local.size();
    if (context.ends_chunk) ++issued_;
    ++reads_in_flight_;
  }

  ProtectionDomain& domain_;
  SendQueue& send_queue_;
  StagingBuffer staging_;
  bool soft_roce_;
  /// The first `placed_` of these wait to be released, and the first `issued_` need no more READs.
  Fifo<Chunk> chunks_;
  std::size_t placed_ = 0;
  std::size_t issued_ = 0;
  std::size_t reads_in_flight_ = 0;
  std::size_t max_reads_ = 0;
  std::size_t max_message_ = 0;
  bool read_deferred_ = false;
};

}  // namespace headrace::detail::rdma
