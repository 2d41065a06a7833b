#pragma once

#include <liburing.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/size.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/transport/tcp/socket_op.hpp"

namespace headrace::detail::tcp {

/// Says that the kernel has finished with the memory of a zero-copy send.
struct ZeroCopyNotification {
  std::uint32_t rail_id = 0;
  std::uint16_t sequence = 0;
  bool copied = false;
};

/// Runs a batch of socket operations in one system call. Any thread may submit, so that a node can be moved
/// to another. The kernel runs a notification, and the ring's end, as work of a thread that has submitted,
/// whose `epoll_wait` then fails with EINTR.
class IoUring {
 public:
  static constexpr std::size_t max_batch = 64;

  /// Throws where io_uring is forbidden or too old.
  IoUring() {
    int error = 0;
    // Kernels before 5.19 refuse these flags.
    for (const unsigned flags :
         {IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG | IORING_SETUP_SUBMIT_ALL, 0U}) {
      io_uring_params parameters{};
      parameters.flags = flags | IORING_SETUP_CQSIZE;
      parameters.cq_entries = 4 * max_batch;
      fd_ = Fd::open_foreign([&] {
        error = -::io_uring_queue_init_params(max_batch, &ring_, &parameters);
        return error == 0 ? ring_.ring_fd : -1;
      });
      if (error != EINVAL) break;
    }
    if (error == EPERM) {
      throw Error{system_code(error),
                  "io_uring is forbidden here, by a seccomp filter such as Docker's or by "
                  "the sysctl kernel.io_uring_disabled"};
    }
    if (error == ENOMEM)
      throw Error{Errc::memlock_limit, "io_uring's queues pass the memlock limit; raise `ulimit -l`"};
    if (error != 0) throw system_failure("io_uring cannot be set up", error);
    ::io_uring_ring_dontfork(&ring_);
    // From Linux 5.12 on, an operation with MSG_DONTWAIT is sure to end inside the submission.
    if ((ring_.features & IORING_FEAT_NATIVE_WORKERS) == 0) {
      close();
      throw Error{system_code(ENOSYS), "io_uring needs Linux 5.12 or later"};
    }
    probe_send_zc();
  }

  IoUring(const IoUring&) = delete;
  IoUring& operator=(const IoUring&) = delete;

  ~IoUring() {
    fixed_buffers_.reset();
    close();
  }

  /// The descriptor is readable while a notification is waiting.
  [[nodiscard]] int fd() const noexcept { return fd_.get(); }
  [[nodiscard]] bool has_send_zc() const noexcept { return has_send_zc_; }
  /// This is nonzero once the kernel has refused a submission. `run` then makes plain system calls.
  [[nodiscard]] int submit_error() const noexcept { return submit_error_; }

  /// Runs the operations, and returns when all have their results.
  void run(std::span<SocketOp* const> ops) {
    HEADRACE_ASSERT(ops.size() <= max_batch, "a batch fits the submission queue");
    for (std::size_t index = 0; index < ops.size(); ++index) {
      ops[index]->result = no_result;
      if (submit_error_ == 0) prepare_entry(*::io_uring_get_sqe(&ring_), *ops[index], index);
    }
    for (std::size_t left = ops.size(); left != 0 && submit_error_ == 0;) {
      const int status = ::io_uring_submit_and_wait(&ring_, 1);
      if (status < 0 && status != -EINTR && status != -EBUSY) submit_error_ = -status;
      left -= reap(ops);
    }
    for (SocketOp* const op : ops) {
      if (op->result == no_result) op->run_syscall();
    }
  }

  /// Passes each waiting notification to `deliver`, and returns whether there were any.
  template <class Deliver>
  bool reap_notifications(Deliver deliver) {
    // This also runs the kernel's deferred work, if it has flagged any.
    io_uring_cqe* first = nullptr;
    if (::io_uring_peek_cqe(&ring_, &first) == 0) reap({});
    const bool any = !notifications_.empty();
    for (const ZeroCopyNotification& notification : notifications_) deliver(notification);
    notifications_.clear();
    return any;
  }

  /// Returns the registered buffer that holds the source, or -1. Registering spares SEND_ZC from pinning the
  /// pages on every send. It is done once, and only for memory that is pinned anyway.
  int fixed_buffer(const Piece& source) {
    Region* const region = source.region();
    if (region == nullptr || !fixed_buffers_ || !region->memory().is_pinned()) return -1;
    return fixed_buffers_
        ->obtain(*region, [&] { return std::make_unique<FixedBuffer>(*this, region->bytes()); })
        .slot;
  }

 private:
  static constexpr long no_result = -(1L << 20);
  static constexpr int max_fixed_buffers = 256;
  // liburing 2.3 predates these two.
  static constexpr unsigned report_usage = 1U << 3;
  static constexpr unsigned usage_copied = 1U << 31;

  /// Owns a slot in the kernel's table of registered buffers. The slot is -1 if the table is full or the
  /// memlock limit is short. Any thread may destroy it.
  struct FixedBuffer {
    FixedBuffer(IoUring& owner, Bytes bytes) : ring{owner} {
      const std::lock_guard lock{ring.slots_mutex_};
      if (ring.free_slots_.empty() || !ring.update_slot(ring.free_slots_.back(), bytes)) return;
      slot = ring.free_slots_.back();
      ring.free_slots_.pop_back();
    }
    FixedBuffer(const FixedBuffer&) = delete;
    FixedBuffer& operator=(const FixedBuffer&) = delete;
    ~FixedBuffer() {
      const std::lock_guard lock{ring.slots_mutex_};
      if (slot >= 0 && ring.update_slot(slot, {})) ring.free_slots_.push_back(slot);
    }

    IoUring& ring;
    int slot = -1;
  };

  bool update_slot(int slot, Bytes bytes) noexcept {
    const iovec range{bytes.data(), bytes.size()};
    return ::io_uring_register_buffers_update_tag(&ring_, static_cast<unsigned>(slot), &range, nullptr, 1) ==
           1;
  }

  void close() noexcept {
    fd_.close_with([this] { ::io_uring_queue_exit(&ring_); });
  }

  void probe_send_zc() {
    if (io_uring_probe* const opcodes = ::io_uring_get_probe_ring(&ring_)) {
      has_send_zc_ = ::io_uring_opcode_supported(opcodes, IORING_OP_SEND_ZC) != 0;
      ::io_uring_free_probe(opcodes);
    }
    if (!has_send_zc_) return;
    // A kernel that lacks `report_usage` says EINVAL before it looks at the descriptor.
    SocketOp op;
    op.vectors.items[0] = {};
    op.prepare(SocketOp::Kind::send_zero_copy, -1);
    SocketOp* const first = &op;
    run({&first, 1});
    if (op.result == -EINVAL) send_zc_flags_ = 0;
    if (::io_uring_register_buffers_sparse(&ring_, max_fixed_buffers) != 0) return;
    fixed_buffers_ = std::make_unique<RegionCache<FixedBuffer>>();
    for (int slot = 0; slot < max_fixed_buffers; ++slot) free_slots_.push_back(slot);
  }

  void prepare_entry(io_uring_sqe& entry, SocketOp& op, std::size_t index) const noexcept {
    const iovec& first = op.vectors.items[0];
    const bool single = op.vectors.count == 1;
    const auto flags = static_cast<unsigned>(op.flags);
    if (op.kind == SocketOp::Kind::send_zero_copy) {
      ::io_uring_prep_send_zc(&entry, op.fd, first.iov_base, first.iov_len, op.flags, send_zc_flags_);
      if (op.fixed_buffer >= 0) {
        entry.ioprio |= IORING_RECVSEND_FIXED_BUF;
        entry.buf_index = static_cast<std::uint16_t>(op.fixed_buffer);
      }
    } else if (op.kind == SocketOp::Kind::send && single) {
      ::io_uring_prep_send(&entry, op.fd, first.iov_base, first.iov_len, op.flags);
    } else if (op.kind == SocketOp::Kind::send) {
      ::io_uring_prep_sendmsg(&entry, op.fd, &op.message, flags);
    } else if (single) {
      ::io_uring_prep_recv(&entry, op.fd, first.iov_base, first.iov_len, op.flags);
    } else {
      ::io_uring_prep_recvmsg(&entry, op.fd, &op.message, flags);
    }
    // This holds numbers and no pointer, since a notification may outlive its rail.
    entry.user_data = std::uint64_t{op.rail_id} << 32 | std::uint64_t{op.sequence} << 16 | index;
  }

  /// Empties the completion queue, and returns the number of operations that got their result.
  std::size_t reap(std::span<SocketOp* const> ops) {
    std::size_t finished = 0;
    for (io_uring_cqe* entry = nullptr; ::io_uring_peek_cqe(&ring_, &entry) == 0;
         ::io_uring_cqe_seen(&ring_, entry)) {
      const std::uint64_t data = entry->user_data;
      if ((entry->flags & IORING_CQE_F_NOTIF) != 0) {
        notifications_.push_back({static_cast<std::uint32_t>(data >> 32),
                                  static_cast<std::uint16_t>(data >> 16),
                                  (static_cast<unsigned>(entry->res) & usage_copied) != 0});
      } else if (const std::size_t index = data & 0xffff; index < ops.size()) {
        ops[index]->result = entry->res;
        ops[index]->notification_follows = (entry->flags & IORING_CQE_F_MORE) != 0;
        ++finished;
      }
    }
    return finished;
  }

  io_uring ring_{};
  Fd fd_;
  int submit_error_ = 0;
  bool has_send_zc_ = false;
  unsigned send_zc_flags_ = report_usage;
  std::vector<ZeroCopyNotification> notifications_;
  std::mutex slots_mutex_;
  std::vector<int> free_slots_;
  std::unique_ptr<RegionCache<FixedBuffer>> fixed_buffers_;
};

}  // namespace headrace::detail::tcp
