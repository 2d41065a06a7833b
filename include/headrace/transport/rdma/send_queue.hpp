#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "headrace/core/bytes.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

/// A failed completion tells little more than its id, so the id says which queue it is from.
inline constexpr std::uint64_t receive_mark = std::uint64_t{1} << 63;

/// What to do when a work request is known to be complete.
struct Work {
  enum class Kind : std::uint8_t { packet, bind, read };

  Kind kind = Kind::packet;
  /// A read: it is its chunk's last.
  bool last = false;
  /// A staged read: where it lands, and where that belongs.
  ConstBytes staged;
  std::byte* home = nullptr;

  /// A read: bytes are passed on when it completes.
  [[nodiscard]] bool awaited() const noexcept { return last || home != nullptr; }
};

/// Chains work requests behind one doorbell, and counts the queue's slots itself: a NIC frees the slot
/// of an unsignalled request only when a later completion is polled. Each request has one scatter entry,
/// which every device allows.
class SendQueue {
 public:
  SendQueue(ibv_qp* qp, std::size_t depth, bool soft_roce) : qp_{qp}, slots_(depth), soft_roce_{soft_roce} {}

  [[nodiscard]] std::size_t room() const noexcept { return slots_.size() - (added_ - retired_); }
  [[nodiscard]] bool unrung() const noexcept { return posted_ != added_; }

  /// On Soft-RoCE the second acknowledgement of a packet makes the device lose its place in the reply to a
  /// later read.
  [[nodiscard]] bool may_read() const noexcept { return !soft_roce_ || retired_ >= packets_end_; }

  /// There is room. The caller fills in what the opcode needs.
  ibv_send_wr& add(ibv_wr_opcode opcode, const Work& work, ConstBytes local = {}, std::uint32_t key = 0) {
    Slot& slot = at(added_);
    slot = {{},
            {reinterpret_cast<std::uintptr_t>(local.data()), static_cast<std::uint32_t>(local.size()), key},
            work};
    slot.request.wr_id = added_++;
    if (work.kind == Work::Kind::packet) packets_end_ = added_;
    slot.request.opcode = opcode;
    slot.request.sg_list = &slot.entry;
    slot.request.num_sge = local.empty() ? 0 : 1;
    return slot.request;
  }

  /// Posts what was added as one chain, whose end is always signalled. Gives an error number.
  int ring() noexcept {
    const std::uint64_t first = posted_;
    for (; posted_ != added_; ++posted_) {
      const bool bind = at(posted_).work.kind == Work::Kind::bind;
      // When Soft-RoCE retransmits, it runs the binds behind the lost request again, and fails them.
      if (soft_roce_ && bind && retired_ < wire_end_) break;
      if (!bind) wire_end_ = posted_ + 1;
      if (posted_ != first) at(posted_ - 1).request.next = &at(posted_).request;
    }
    if (posted_ == first) return 0;
    at(posted_ - 1).request.send_flags |= IBV_SEND_SIGNALED;
    ibv_send_wr* refused = nullptr;
    return ::ibv_post_send(qp_, &at(first).request, &refused);
  }

  /// A completion stands for every request up to its own.
  template <class Finish>
  void retire(std::uint64_t id, Finish finish) {
    // By value, since `finish` may add a request in the slot that is now free.
    while (retired_ <= id && retired_ != posted_) finish(Work{at(retired_++).work});
  }

 private:
  struct Slot {
    ibv_send_wr request{};
    ibv_sge entry{};
    Work work;
  };

  Slot& at(std::uint64_t id) noexcept { return slots_[id % slots_.size()]; }

  ibv_qp* qp_;
  std::vector<Slot> slots_;
  bool soft_roce_;
  std::uint64_t retired_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t added_ = 0;
  std::uint64_t wire_end_ = 0;     // just past the last posted request that is not a bind
  std::uint64_t packets_end_ = 0;  // just past the last packet
};

}  // namespace headrace::detail::rdma
