#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/transport/fabric/read_source.hpp"

namespace headrace::detail::fabric {

/// Reads a rail's incoming chunks into their destinations, with one read for each piece. Reads complete in
/// any order, and are retired in the order that they were issued. Only this end ever writes this end's
/// memory, so closing the endpoint is enough to stop all writes.
class ReadInitiator {
 public:
  static constexpr std::uint32_t max_reads = 128;

  ReadInitiator(Domain& domain, Endpoint& endpoint)
      : domain_{domain}, endpoint_{endpoint}, staging_{make_staging(domain, Access::destination)} {
    for (std::uint32_t slot = 0; slot < max_reads; ++slot)
      reads_[slot].operation = {.kind = Operation::Kind::read, .slot = slot};
  }

  /// Makes chunks count only once the peer's `OpenMark` has been seen after them. It may throw.
  void require_mark(const RemoteRange& mark, std::uint64_t peers_tag) {
    mark_ = mark;
    peers_tag_ = peers_tag;
    if (staging_) mark_mr_ = domain_.register_memory(mark_bytes(), Access::destination);
  }

  [[nodiscard]] const Staging& staging() const noexcept { return staging_; }
  /// A peer that keeps to the protocol never exposes more chunks than this end can hold.
  [[nodiscard]] bool full() const noexcept { return chunks_.size() == max_exposed_chunks; }
  [[nodiscard]] bool empty() const noexcept { return chunks_.empty(); }
  /// Tells whether there is a read to issue, and no completion to wait for.
  [[nodiscard]] bool stalled() const noexcept { return started_ == retired_ && ready_ != chunks_.size(); }
  [[nodiscard]] bool has_ready() const noexcept { return ready_ != 0; }
  [[nodiscard]] std::uint64_t bytes_read() const noexcept { return bytes_read_; }

  void add(const RemoteRange& source, const ChunkTarget& target) {
    HEADRACE_ASSERT(!full(), "the rail refuses a chunk that there is no room for");
    chunks_.push({source, target, 0});
  }

  /// Forgets the oldest chunk, which must be ready.
  void take_ready() noexcept {
    HEADRACE_ASSERT(ready_ != 0, "only a chunk that is in place is taken");
    chunks_.pop();
    --ready_;
    --filled_;
    --issued_;
    if (marked_ != 0) --marked_;
  }

  /// It may throw.
  void issue_reads() {
    if (filled_ > ready_ && marked_ <= ready_ && has_free_read()) issue_mark_read();
    // On `shm` the call itself copies, so one turn issues little.
    const std::size_t limit = domain_.medium() == Medium::shared_memory ? max_chunk : max_bytes_in_flight;
    while (issued_ < chunks_.size() && has_free_read() && bytes_in_flight_ < limit) {
      if (!issue_read(chunks_[issued_])) return;
    }
  }

  /// Returns false if the peer had closed the rail before the read.
  bool on_read_complete(std::uint32_t slot) noexcept {
    reads_[slot].complete = true;
    for (; retired_ != started_ && reads_[retired_ % max_reads].complete; ++retired_) {
      if (!retire(reads_[retired_ % max_reads])) return false;
    }
    return true;
  }

 private:
  /// This fills 400 Gbit/s for 80 µs. On a socket, the peer's packets wait behind it.
  static constexpr std::size_t max_bytes_in_flight = 4 * mib;

  struct Chunk {
    RemoteRange source;
    ChunkTarget target;
    std::size_t requested_bytes = 0;
  };

  enum class Role : std::uint8_t { part_of_chunk, end_of_chunk, mark };

  struct Read {
    Operation operation;
    Role role = Role::part_of_chunk;
    bool complete = false;
    Bytes destination;
    /// It is null unless the read goes through the staging ring.
    const std::byte* staged = nullptr;
  };

  [[nodiscard]] bool has_free_read() const noexcept { return started_ - retired_ < max_reads; }
  Bytes mark_bytes() noexcept { return std::as_writable_bytes(std::span{&mark_seen_, 1}); }

  bool start(Role role, Bytes destination, Bytes local, const Mr* mr, const RemoteRange& source) {
    Read& read = reads_[started_ % max_reads];
    if (!endpoint_.read(local, mr != nullptr ? mr->descriptor() : nullptr, source, read.operation))
      return false;
    read.role = role;
    read.complete = false;
    read.destination = destination;
    read.staged = local.data() != destination.data() ? local.data() : nullptr;
    ++started_;
    return true;
  }

  void issue_mark_read() {
    mark_seen_ = ~peers_tag_;
    if (start(Role::mark, mark_bytes(), mark_bytes(), &mark_mr_, mark_)) marked_ = filled_;
  }

  /// Returns false if it must wait for room, in the staging ring or the provider.
  bool issue_read(Chunk& chunk) {
    const std::size_t left = chunk.source.length - chunk.requested_bytes;
    const Piece piece = chunk.target.at(chunk.requested_bytes, std::min(left, endpoint_.max_size()));
    Bytes local{piece.data, piece.size};
    const Mr* mr = staging_ ? domain_.find_mr(piece, Access::destination, staging_->reason) : nullptr;
    const bool staged = staging_ && mr == nullptr;
    if (staged) {
      local = staging_->allocate(piece.size);
      if (local.empty()) return false;
      mr = &staging_->mr();
    }
    const Role role = local.size() == left ? Role::end_of_chunk : Role::part_of_chunk;
    const RemoteRange source{chunk.source.address + chunk.requested_bytes, chunk.source.key, local.size()};
    if (!start(role, {piece.data, local.size()}, local, mr, source)) {
      if (staged) staging_->free_newest(local.size());
      return false;
    }
    chunk.requested_bytes += local.size();
    bytes_in_flight_ += local.size();
    if (role == Role::end_of_chunk) ++issued_;
    return true;
  }

  bool retire(const Read& read) noexcept {
    if (read.role == Role::mark) {
      if (mark_seen_ != peers_tag_) return false;
      ready_ = marked_;
      return true;
    }
    if (read.staged != nullptr) {
      copy_bytes(read.destination.data(), read.staged, read.destination.size());
      staging_->free_oldest(read.destination.size());
    }
    bytes_in_flight_ -= read.destination.size();
    bytes_read_ += read.destination.size();
    if (read.role == Role::end_of_chunk) ++filled_;
    if (mark_.length == 0) ready_ = filled_;
    return true;
  }

  Domain& domain_;
  Endpoint& endpoint_;
  Staging staging_;
  /// Of these, the first `issued_` need no more reads, the first `filled_` have all their bytes, the first
  /// `marked_` have had a read of the mark issued after that, and the first `ready_` count as placed.
  Fifo<Chunk> chunks_;
  std::size_t issued_ = 0;
  std::size_t filled_ = 0;
  std::size_t marked_ = 0;
  std::size_t ready_ = 0;
  std::array<Read, max_reads> reads_;
  std::uint64_t started_ = 0;
  std::uint64_t retired_ = 0;
  std::size_t bytes_in_flight_ = 0;
  std::uint64_t bytes_read_ = 0;
  /// Its length is zero if the peer has no mark.
  RemoteRange mark_;
  std::uint64_t peers_tag_ = 0;
  std::uint64_t mark_seen_ = 0;
  Mr mark_mr_;
};

}  // namespace headrace::detail::fabric
