#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/core/fifo.hpp"
#include "headrace/seam/direct.hpp"
#include "headrace/transport/rdma/device.hpp"
#include "headrace/transport/rdma/read_initiator.hpp"

namespace headrace::detail::rdma {

/// Posts direct reads and writes to one queue pair. A batch is one chain behind one doorbell, and only its
/// last request is signalled.
///
/// An acknowledged WRITE may still be crossing the owner's PCIe bus, so a batch of them ends with a READ of
/// one byte, which cannot pass them. Soft-RoCE can abandon a READ and report success, but it then flushes
/// what follows, so there a batch of READs ends in the same way.
class DirectSender {
 public:
  /// A queue pair keeps this many slots free for signals of withdrawals.
  static constexpr std::size_t max_signals = max_signalled_withdrawals;

  /// The ids of its completions hold `index`, as those of a `SendQueue` do. The queue pair must be destroyed
  /// before this is.
  DirectSender(ProtectionDomain& domain, ibv_qp& qp, std::size_t index, std::size_t depth,
               std::size_t max_message, bool soft_roce) noexcept
      : domain_{domain},
        qp_{qp},
        index_{index},
        depth_{depth - max_signals},
        max_message_{max_message},
        soft_roce_{soft_roce} {}

  [[nodiscard]] bool idle() const noexcept { return chains_.empty(); }
  [[nodiscard]] std::uint64_t bytes_in_flight() const noexcept { return bytes_in_flight_; }
  [[nodiscard]] const std::optional<StagingRing<Mr>>& staging() const noexcept { return staging_; }
  /// Gives the error number of the first post that failed, or zero.
  [[nodiscard]] int error() const noexcept { return error_; }

  /// Does as `DirectPort::post`.
  std::string_view post(DirectVerb verb, DirectCursor& cursor, std::span<const RemoteSegment> window,
                        DirectBatch& batch) {
    // Waiting for a whole batch's room keeps the doorbells few.
    if (slots_used_ + max_requests() > depth_ || bytes_in_flight_ >= max_bytes_in_flight) return {};
    refusal_.clear();
    Chain chain{.batch = &batch};
    Requests requests;
    try {
      if (!flush_mr_) prepare_flush();
      fill(verb, cursor, window, chain, requests);
    } catch (const Error& error) {
      refusal_ = error.what();
    }
    if (chain.slots == 0) return refusal_;
    if (verb == DirectVerb::write || soft_roce_) add_flush(chain, requests);
    slots_used_ += chain.slots;
    bytes_in_flight_ += chain.bytes;
    ring_doorbell(chain, requests[0].work, requests[chain.slots - 1].work);
    return {};
  }

  /// While `max_signals` are unacknowledged, the latest number waits for a completion.
  void signal(std::uint32_t number) {
    if (signals_ == max_signals) {
      deferred_signal_ = number;
      return;
    }
    deferred_signal_.reset();
    ++signals_;
    ibv_send_wr request{};
    request.opcode = IBV_WR_SEND_WITH_IMM;
    request.imm_data = number;
    ring_doorbell({}, request, request);
  }

  /// Takes a successful completion. It gives the batch that is over, or null for a signal.
  DirectBatch* on_completion() {
    const Chain chain = chains_.pop();
    if (chain.batch == nullptr) --signals_;
    if (deferred_signal_) signal(*deferred_signal_);
    slots_used_ -= chain.slots;
    bytes_in_flight_ -= chain.bytes;
    for (std::size_t count = 0; count < chain.staged_reads; ++count) {
      const StagedRead read = staged_reads_.pop();
      copy_bytes(read.destination, read.staged.data(), read.staged.size());
    }
    if (chain.staged_bytes != 0) staging_->free_oldest(chain.staged_bytes);
    return chain.batch;
  }

 private:
  static constexpr std::size_t most_requests = 62;
  /// These keep the queue short for an urgent transfer, and still cover 80 microseconds at 400 Gbit/s.
  static constexpr std::size_t max_batch_bytes = 1 * mib;
  static constexpr std::size_t max_bytes_in_flight = 4 * mib;

  struct Request {
    ibv_send_wr work;
    ibv_sge entry;
  };
  /// The verbs library copies the requests as they are posted.
  using Requests = std::array<Request, most_requests>;

  /// Records what one completion stands for.
  struct Chain {
    DirectBatch* batch = nullptr;
    std::size_t slots = 0;
    std::size_t bytes = 0;
    std::size_t staged_bytes = 0;
    std::size_t staged_reads = 0;
  };

  struct StagedRead {
    ConstBytes staged;
    std::byte* destination = nullptr;
  };

  [[nodiscard]] std::size_t max_requests() const noexcept { return std::min(most_requests, depth_ / 4); }

  void prepare_flush() {
    flush_page_ = map_for_nic(1);
    flush_mr_ = domain_.register_memory(flush_page_.bytes(), IBV_ACCESS_LOCAL_WRITE);
  }

  void fill(DirectVerb verb, DirectCursor& cursor, std::span<const RemoteSegment> window, Chain& chain,
            Requests& requests) {
    const DirectPiece first = cursor.next(window);
    const ibv_wr_opcode opcode = verb == DirectVerb::read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    const std::size_t most_pieces = max_requests() - 1;
    const Region* region = nullptr;
    const ibv_mr* mr = nullptr;
    while (!cursor.done() && chain.slots < most_pieces && chain.bytes < max_batch_bytes) {
      DirectPiece piece = cursor.next(window);
      // The READ at the end flushes only the device that it reads.
      if (piece.device != first.device || piece.local.device() != first.local.device()) return;
      if (piece.local.region() != region || region == nullptr) {
        region = piece.local.region();
        mr = find_mr(piece.local);
      }
      const bool placed_by_cpu = verb == DirectVerb::read && piece.local.size <= max_read_in_completion;
      // The caller finds that such a piece has no route, when it comes first in the next batch.
      if (piece.local.device() != nullptr && (mr == nullptr || placed_by_cpu)) return;
      piece.local.size = request_length(piece.local.size, std::min(max_message_, max_batch_bytes));
      const ConstBytes local =
          mr != nullptr ? ConstBytes{piece.local.data, piece.local.size} : stage(verb, piece.local, chain);
      if (local.empty()) return;
      ibv_send_wr& request = add(chain, requests, opcode, local, mr != nullptr ? *mr : *staging_->mr());
      request.wr.rdma = {piece.address, piece.key};
      chain.bytes += local.size();
      cursor.advance(local.size());
    }
  }

  const ibv_mr* find_mr(const Piece& piece) {
    if (piece.region() != nullptr) return domain_.find_mr(piece, why_staged_);
    // A list may have thousands of raw spans, and the text stays the same.
    if (why_staged_.empty()) why_staged_ = raw_span_reason;
    return nullptr;
  }

  /// Gives the staging memory for a prefix of the piece, or none if that must wait. It may throw.
  ConstBytes stage(DirectVerb verb, const Piece& piece, Chain& chain) {
    if (!staging_) staging_.emplace(domain_.create_staging());
    if (chain.staged_bytes == 0) staging_->reason = why_staged_;
    const Bytes staged = staging_->allocate(piece.size);
    if (staged.empty()) return {};
    chain.staged_bytes += staged.size();
    if (verb == DirectVerb::write) {
      copy_bytes(staged.data(), piece.data, staged.size());
    } else {
      staged_reads_.push({staged, piece.data});
      ++chain.staged_reads;
    }
    return staged;
  }

  void add_flush(Chain& chain, Requests& requests) const noexcept {
    const Request& last = requests[chain.slots - 1];
    const std::uint64_t last_byte = last.work.wr.rdma.remote_addr + last.entry.length - 1;
    ibv_send_wr& request = add(chain, requests, IBV_WR_RDMA_READ, flush_page_.bytes().first(1), *flush_mr_);
    request.wr.rdma = {last_byte, last.work.wr.rdma.rkey};
  }

  static ibv_send_wr& add(Chain& chain, Requests& requests, ibv_wr_opcode opcode, ConstBytes local,
                          const ibv_mr& mr) noexcept {
    Request& request = requests[chain.slots];
    request.entry = {reinterpret_cast<std::uintptr_t>(local.data()), static_cast<std::uint32_t>(local.size()),
                     mr.lkey};
    request.work = {};
    request.work.opcode = opcode;
    request.work.sg_list = &request.entry;
    request.work.num_sge = 1;
    if (chain.slots != 0) requests[chain.slots - 1].work.next = &request.work;
    ++chain.slots;
    return request.work;
  }

  void ring_doorbell(const Chain& chain, ibv_send_wr& first, ibv_send_wr& last) {
    chains_.push(chain);
    ++chains_posted_;
    last.wr_id = index_ << queue_id_shift | chains_posted_;
    last.send_flags = IBV_SEND_SIGNALED;
    ibv_send_wr* bad_request = nullptr;
    if (error_ == 0) error_ = ::ibv_post_send(&qp_, &first, &bad_request);
  }

  ProtectionDomain& domain_;
  ibv_qp& qp_;
  std::size_t index_;
  std::size_t depth_;
  std::size_t max_message_;
  bool soft_roce_;
  Fifo<Chain> chains_;
  std::uint64_t chains_posted_ = 0;
  std::size_t slots_used_ = 0;
  std::size_t signals_ = 0;
  std::optional<std::uint32_t> deferred_signal_;
  std::uint64_t bytes_in_flight_ = 0;
  int error_ = 0;
  // The rest are made at their first use, since most rails never post anything here.
  Mapping flush_page_;
  Mr flush_mr_;
  std::optional<StagingRing<Mr>> staging_;
  Fifo<StagedRead> staged_reads_;
  std::string why_staged_;
  std::string refusal_;
};

}  // namespace headrace::detail::rdma
