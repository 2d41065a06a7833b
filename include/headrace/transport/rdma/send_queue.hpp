#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

/// A failed completion tells little more than its `wr_id`, so this bit of the id says which queue it is from.
inline constexpr std::uint64_t receive_id_flag = std::uint64_t{1} << 63;

/// Says what to do when a work request is known to be complete.
struct WorkContext {
  enum class Kind : std::uint8_t { send, bind, read };

  Kind kind = Kind::send;
  /// This read is the last of its chunk.
  bool ends_chunk = false;
  /// A staged read lands in `staged`, and is then copied to `destination`.
  ConstBytes staged;
  std::byte* destination = nullptr;

  /// Returns whether bytes are passed on when this read completes.
  [[nodiscard]] bool needs_completion() const noexcept { return ends_chunk || destination != nullptr; }
};

/// Chains work requests behind one doorbell. It counts the queue's slots itself, since a NIC frees the slot
/// of an unsignalled request only when a later completion is polled. Each request has one scatter entry,
/// which every device allows.
class SendQueue {
 public:
  SendQueue(ibv_qp* qp, std::size_t depth, bool soft_roce) : qp_{qp}, slots_(depth), soft_roce_{soft_roce} {}

  [[nodiscard]] std::size_t room() const noexcept { return slots_.size() - (added_ - retired_); }
  [[nodiscard]] bool has_unposted() const noexcept { return posted_ != added_; }

  /// On Soft-RoCE the second acknowledgement of a SEND makes the device lose its place in the reply to a
  /// later READ. So there a READ waits until all SENDs are complete.
  [[nodiscard]] bool may_read() const noexcept { return !soft_roce_ || retired_ >= last_send_end_; }

  /// The caller fills in what the opcode needs.
  ibv_send_wr& add(ibv_wr_opcode opcode, const WorkContext& context, ConstBytes local = {},
                   std::uint32_t lkey = 0) {
    HEADRACE_ASSERT(room() != 0, "a work request is added only while the send queue has room");
    Slot& slot = at(added_);
    slot = {{},
            {reinterpret_cast<std::uintptr_t>(local.data()), static_cast<std::uint32_t>(local.size()), lkey},
            context};
    slot.request.wr_id = added_;
    ++added_;
    if (context.kind == WorkContext::Kind::send) last_send_end_ = added_;
    slot.request.opcode = opcode;
    slot.request.sg_list = &slot.entry;
    slot.request.num_sge = local.empty() ? 0 : 1;
    return slot.request;
  }

  /// Posts what was added as one chain, whose end is always signalled. Returns an error number, or zero.
  int post() noexcept {
    const std::uint64_t first = posted_;
    for (; posted_ != added_; ++posted_) {
      const bool bind = at(posted_).context.kind == WorkContext::Kind::bind;
      // When Soft-RoCE retransmits, it runs the binds behind the lost request again, and fails them.
      if (soft_roce_ && bind && retired_ < last_non_bind_end_) break;
      if (!bind) last_non_bind_end_ = posted_ + 1;
      if (posted_ != first) at(posted_ - 1).request.next = &at(posted_).request;
    }
    if (posted_ == first) return 0;
    at(posted_ - 1).request.send_flags |= IBV_SEND_SIGNALED;
    ibv_send_wr* bad_request = nullptr;
    return ::ibv_post_send(qp_, &at(first).request, &bad_request);
  }

  /// A completion stands for every request up to its own. This passes each one's context to `complete`.
  template <class Complete>
  void retire(std::uint64_t wr_id, Complete complete) {
    while (retired_ <= wr_id && retired_ != posted_) {
      // This is a copy, since `complete` may add a request in the slot that is now free.
      const WorkContext context = at(retired_).context;
      ++retired_;
      complete(context);
    }
  }

 private:
  struct Slot {
    ibv_send_wr request{};
    ibv_sge entry{};
    WorkContext context;
  };

  Slot& at(std::uint64_t wr_id) noexcept { return slots_[wr_id % slots_.size()]; }

  ibv_qp* qp_;
  std::vector<Slot> slots_;
  bool soft_roce_;
  std::uint64_t retired_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t added_ = 0;
  /// These ids are just past the last posted request that is not a bind, and just past the last added SEND.
  std::uint64_t last_non_bind_end_ = 0;
  std::uint64_t last_send_end_ = 0;
};

}  // namespace headrace::detail::rdma
