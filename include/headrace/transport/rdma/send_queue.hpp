#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

// A failed completion tells little more than its `wr_id`, so the id's top byte says which queue it is from.
inline constexpr std::uint64_t receive_id_flag = std::uint64_t{1} << 63;
inline constexpr unsigned queue_id_shift = 56;

/// Chains work requests behind one doorbell. It counts the queue's slots itself, since a NIC frees the slot
/// of an unsignalled request only when a later completion is polled. Each request has one scatter entry,
/// which every device allows.
class SendQueue {
 public:
  /// `index` tells its completions from those of the other queues that share its completion queue.
  SendQueue(ibv_qp* qp, std::size_t index, std::size_t depth, bool soft_roce, bool soft_iwarp)
      : qp_{qp},
        id_base_{std::uint64_t{index} << queue_id_shift},
        depth_{depth},
        soft_roce_{soft_roce},
        soft_iwarp_{soft_iwarp} {
    requests_.reserve(depth);
  }

  [[nodiscard]] std::size_t depth() const noexcept { return depth_; }
  [[nodiscard]] std::size_t room() const noexcept { return depth_ - (added_ - completed_); }
  [[nodiscard]] bool has_unposted() const noexcept { return unposted_ != 0; }
  /// Counts the requests so far. `has_completed` later tells whether those are over.
  [[nodiscard]] std::uint64_t added() const noexcept { return added_; }
  [[nodiscard]] bool has_completed(std::uint64_t count) const noexcept { return completed_ >= count; }

  /// The caller fills in what the opcode needs.
  ibv_send_wr& add(ibv_wr_opcode opcode, ConstBytes local = {}, std::uint32_t lkey = 0) {
    HEADRACE_ASSERT(room() != 0, "a work request is added only while the send queue has room");
    if (unposted_ == requests_.size()) requests_.emplace_back();
    Request& added = requests_[unposted_];
    ++unposted_;
    added.entry = {reinterpret_cast<std::uintptr_t>(local.data()), static_cast<std::uint32_t>(local.size()),
                   lkey};
    added.request.wr_id = id_base_ | added_;
    added.request.opcode = opcode;
    added.request.send_flags = 0;
    // Soft-RoCE refuses a bind that has immediate data, which shares its place with a key to invalidate.
    added.request.imm_data = 0;
    added.request.num_sge = local.empty() ? 0 : 1;
    ++added_;
    return added.request;
  }

  /// Posts what was added as one chain. Returns an error number, or zero.
  int post(bool signal_end = true) noexcept {
    const std::size_t count = soft_roce_ ? count_safe_on_soft_roce() : unposted_;
    if (count == 0) return 0;
    for (std::size_t index = 0; index < count; ++index) {
      ibv_send_wr& request = requests_[index].request;
      request.sg_list = &requests_[index].entry;
      request.next = index + 1 < count ? &requests_[index + 1].request : nullptr;
    }
    if (signal_end) requests_[count - 1].request.send_flags |= IBV_SEND_SIGNALED;
    if (soft_iwarp_) fence_signalled_sends(&requests_[0].request);
    ibv_send_wr* bad_request = nullptr;
    const int error = ::ibv_post_send(qp_, &requests_[0].request, &bad_request);
    unposted_ -= count;
    std::copy(requests_.data() + count, requests_.data() + count + unposted_, requests_.data());
    return error;
  }

  /// A completion stands for every request up to its own.
  void on_completion(std::uint64_t wr_id) noexcept { completed_ = wr_id - id_base_ + 1; }

 private:
  struct Request {
    ibv_send_wr request{};
    ibv_sge entry{};
  };

  /// When Soft-RoCE retransmits, it runs the binds and invalidations behind the lost request again, and fails
  /// them. So there they wait until nothing ahead of them can be lost.
  std::size_t count_safe_on_soft_roce() noexcept {
    std::size_t count = 0;
    for (; count < unposted_; ++count) {
      const ibv_send_wr& request = requests_[count].request;
      const bool local = request.opcode == IBV_WR_BIND_MW || request.opcode == IBV_WR_LOCAL_INV;
      if (local && !has_completed(last_remote_end_)) break;
      if (!local) last_remote_end_ = request.wr_id - id_base_ + 1;
    }
    return count;
  }

  /// Soft-iWARP completes a SEND as soon as it has left. That would pass for the completion of earlier READs,
  /// whose bytes have not come, so there it waits for them.
  static void fence_signalled_sends(ibv_send_wr* first) noexcept {
    for (ibv_send_wr* request = first; request != nullptr; request = request->next) {
      if (request->opcode != IBV_WR_RDMA_READ && (request->send_flags & IBV_SEND_SIGNALED) != 0)
        request->send_flags |= IBV_SEND_FENCE;
    }
  }

  ibv_qp* qp_;
  std::uint64_t id_base_;
  std::size_t depth_;
  bool soft_roce_;
  bool soft_iwarp_;
  /// The first `unposted_` are in use. The rest are not cleared, which would cost more than filling one in.
  std::vector<Request> requests_;
  std::size_t unposted_ = 0;
  std::uint64_t added_ = 0;
  std::uint64_t completed_ = 0;
  /// This counts the requests up to the last posted one that goes on the wire.
  std::uint64_t last_remote_end_ = 0;
};

}  // namespace headrace::detail::rdma
