#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "headrace/core/fifo.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/lender.hpp"

namespace headrace::detail::rdma {

/// The receiving half of a rail's chunks: it reads each loan into its destination. Since only this end
/// ever writes this end's memory, destroying the queue pair is enough to stop all writes.
class Fetcher {
 public:
  Fetcher(Domain& domain, SendQueue& queue, bool soft_roce)
      : domain_{domain}, queue_{queue}, staging_{&domain}, soft_roce_{soft_roce} {}

  void start(std::size_t max_reads, std::size_t max_message) noexcept {
    max_reads_ = max_reads;
    max_message_ = max_message;
  }

  [[nodiscard]] const Staging& staging() const noexcept { return staging_; }
  /// A peer that keeps to the protocol never lends more than this end can hold.
  [[nodiscard]] bool full() const noexcept { return jobs_.size() == max_loans; }
  [[nodiscard]] bool has_work() const noexcept { return issued_ < jobs_.size() || placed_ != 0; }
  /// A read waits for earlier packets. It does so outside the queue, where it would strand later ones.
  [[nodiscard]] bool held() const noexcept { return held_; }

  void add(const Loan& loan, const ChunkTarget& target) { jobs_.push({loan, target, 0}); }

  /// No more reads than the peer serves at once, or they would hold up the packets behind them.
  void issue() {
    held_ = wants_read() && !queue_.may_read();
    while (!held_ && wants_read() && queue_.room() > 3 && issue_read(jobs_[issued_])) {
    }
  }

  /// A read has completed. True if that places a chunk.
  bool finish(const Work& read) noexcept {
    --reads_;
    copy_bytes(read.home, read.staged.data(), read.staged.size());
    staging_.give_back(read.staged.size());
    placed_ += read.last;
    return read.last;
  }

  /// Offers each placed chunk's window, if it had one, until `release` returns false.
  template <class Release>
  void release_placed(Release release) {
    for (; placed_ != 0; --placed_, --issued_, jobs_.pop()) {
      const Loan& loan = jobs_.front().loan;
      if (!release(loan.window != 0 ? std::optional{loan.key} : std::nullopt)) return;
    }
  }

 private:
  /// Half of the smallest MTU, and more than a NIC leaves to the CPU.
  static constexpr std::size_t tail_size = 128;

  struct Job {
    Loan loan;
    ChunkTarget target;
    std::size_t asked = 0;
  };

  [[nodiscard]] bool wants_read() const noexcept { return issued_ < jobs_.size() && reads_ < max_reads_; }

  bool issue_read(Job& job) {
    Piece piece = job.target.at(job.asked, job.loan.length - job.asked);
    // Halves, so that no tail is so short that the CPU would have to place it.
    if (piece.size > max_message_) piece.size = std::min(max_message_, piece.size / 2 + 1);
    Work work{.kind = Work::Kind::read, .staged = {}};
    ConstBytes landing{piece.data, piece.size};
    const ibv_mr* mr = domain_.find(piece, staging_.reason);
    if (mr == nullptr) {
      work.staged = landing = staging_.take(piece.size);
      if (landing.empty()) return false;
      work.home = piece.data;
      mr = staging_.mr();
    }
    work.last = job.asked + landing.size() == job.loan.length;
    // Soft-RoCE can give up halfway through a reply and report success, but it then flushes all that follows.
    // So the completion that counts is that of a tail, which comes whole or not at all.
    if (soft_roce_ && work.awaited() && landing.size() > 2 * tail_size) {
      post(job, {.kind = Work::Kind::read, .staged = {}}, landing.first(landing.size() - tail_size), *mr);
      landing = landing.last(tail_size);
    }
    post(job, work, landing, *mr);
    return true;
  }

  void post(Job& job, const Work& work, ConstBytes landing, const ibv_mr& mr) {
    ibv_send_wr& request = queue_.add(IBV_WR_RDMA_READ, work, landing, mr.lkey);
    request.wr.rdma = {job.loan.address + job.asked, job.loan.key};
    if (work.awaited()) request.send_flags = IBV_SEND_SIGNALED;
    job.asked += landing.size();
    issued_ += work.last;
    ++reads_;
  }

  Domain& domain_;
  SendQueue& queue_;
  Staging staging_;
  bool soft_roce_;
  /// Oldest first: those placed and not yet released, those being read, and those yet to be asked for.
  Fifo<Job> jobs_;
  std::size_t placed_ = 0;
  std::size_t issued_ = 0;
  std::size_t reads_ = 0;
  std::size_t max_reads_ = 0;
  std::size_t max_message_ = 0;
  bool held_ = false;
};

}  // namespace headrace::detail::rdma
