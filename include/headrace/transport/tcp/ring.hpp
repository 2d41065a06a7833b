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

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/size.hpp"
#include "headrace/memory/block.hpp"
#include "headrace/memory/region_cache.hpp"
#include "headrace/transport/tcp/call.hpp"

namespace headrace::detail::tcp {

/// The kernel has let go of the memory of a `send_in_place`.
struct Release {
  std::uint32_t rail = 0;
  std::uint16_t serial = 0;
  bool copied = false;
};

/// An io_uring that makes a batch of calls in one system call. It is not tied to a thread, so that a
/// node can be moved to another.
class Ring {
 public:
  static constexpr std::size_t max_batch = 64;

  /// Throws where io_uring is forbidden or too old.
  Ring() {
    int error = 0;
    // Kernels before 5.19 refuse these flags.
    for (const unsigned flags :
         {IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG | IORING_SETUP_SUBMIT_ALL, 0U}) {
      io_uring_params parameters{};
      parameters.flags = flags | IORING_SETUP_CQSIZE;
      parameters.cq_entries = 4 * max_batch;
      fd_ = Fd::open([&] {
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
    // From 5.12 on, a call with MSG_DONTWAIT is sure to end inside the submission.
    if ((ring_.features & IORING_FEAT_NATIVE_WORKERS) == 0) {
      close();
      throw Error{system_code(ENOSYS), "io_uring needs Linux 5.12 or later"};
    }
    probe();
  }

  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  ~Ring() {
    fixed_.reset();
    close();
  }

  /// Readable when a release is waiting.
  [[nodiscard]] int fd() const noexcept { return fd_.get(); }
  [[nodiscard]] bool sends_in_place() const noexcept { return sends_in_place_; }
  /// Nonzero once the kernel has refused a submission. The ring then makes plain calls.
  [[nodiscard]] int refusal() const noexcept { return refusal_; }

  /// Makes the calls, and returns when all have their results.
  void run(std::span<Call* const> calls) {
    for (std::size_t index = 0; index < calls.size(); ++index) {
      calls[index]->result = unfinished;
      if (refusal_ == 0) prepare(*::io_uring_get_sqe(&ring_), *calls[index], index);
    }
    for (std::size_t left = calls.size(); left != 0 && refusal_ == 0;) {
      const int status = ::io_uring_submit_and_wait(&ring_, 1);
      if (status < 0 && status != -EINTR && status != -EBUSY) refusal_ = -status;
      left -= reap(calls);
    }
    for (Call* const call : calls) {
      if (call->result == unfinished) call->run_plain();
    }
  }

  /// Hands over the releases that have come.
  template <class Deliver>
  bool collect(Deliver deliver) {
    // This also runs the kernel's deferred work, if it has flagged any.
    io_uring_cqe* first = nullptr;
    if (::io_uring_peek_cqe(&ring_, &first) == 0) reap({});
    const bool any = !releases_.empty();
    for (const Release& release : releases_) deliver(release);
    releases_.clear();
    return any;
  }

  /// The registered buffer that holds the source, or -1. Registering spares SEND_ZC pinning the pages
  /// on every call. It is done once, and only for memory that is pinned anyway.
  int fixed_buffer(const Piece& source) {
    Region* const region = source.region();
    if (region == nullptr || !fixed_ || !region->memory().is_pinned()) return -1;
    return fixed_->obtain(*region, [&] { return std::make_unique<Fixed>(*this, region->bytes()); }).slot;
  }

 private:
  static constexpr long unfinished = -(1L << 20);
  static constexpr int fixed_slots = 256;
  // liburing 2.3 predates these two.
  static constexpr unsigned report_usage = 1U << 3;
  static constexpr unsigned usage_copied = 1U << 31;

  /// A slot in the kernel's table, or -1 where that is full or memlock is short. Destroyed on any thread.
  struct Fixed {
    Fixed(Ring& owner, Bytes bytes) : ring{owner} {
      const std::lock_guard lock{ring.slots_mutex_};
      if (ring.free_slots_.empty() || !ring.update(ring.free_slots_.back(), bytes)) return;
      slot = ring.free_slots_.back();
      ring.free_slots_.pop_back();
    }
    Fixed(const Fixed&) = delete;
    Fixed& operator=(const Fixed&) = delete;
    ~Fixed() {
      const std::lock_guard lock{ring.slots_mutex_};
      if (slot >= 0 && ring.update(slot, {})) ring.free_slots_.push_back(slot);
    }

    Ring& ring;
    int slot = -1;
  };

  bool update(int slot, Bytes bytes) noexcept {
    const iovec range{bytes.data(), bytes.size()};
    return ::io_uring_register_buffers_update_tag(&ring_, static_cast<unsigned>(slot), &range, nullptr, 1) ==
           1;
  }

  void close() noexcept {
    fd_.close_with([this] { ::io_uring_queue_exit(&ring_); });
  }

  void probe() {
    if (io_uring_probe* const known = ::io_uring_get_probe_ring(&ring_)) {
      sends_in_place_ = ::io_uring_opcode_supported(known, IORING_OP_SEND_ZC) != 0;
      ::io_uring_free_probe(known);
    }
    if (!sends_in_place_) return;
    // A kernel that lacks the flag says EINVAL before it looks at the descriptor.
    Call call;
    call.vectors.items[0] = {};
    call.prepare(Call::Kind::send_in_place, -1);
    Call* const only = &call;
    run({&only, 1});
    if (call.result == -EINVAL) in_place_flags_ = 0;
    if (::io_uring_register_buffers_sparse(&ring_, fixed_slots) != 0) return;
    fixed_ = std::make_unique<RegionCache<Fixed>>();
    for (int slot = 0; slot < fixed_slots; ++slot) free_slots_.push_back(slot);
  }

  void prepare(io_uring_sqe& entry, Call& call, std::size_t index) const noexcept {
    const iovec& only = call.vectors.items[0];
    const bool single = call.vectors.count == 1;
    const auto flags = static_cast<unsigned>(call.flags);
    if (call.kind == Call::Kind::send_in_place) {
      ::io_uring_prep_send_zc(&entry, call.fd, only.iov_base, only.iov_len, call.flags, in_place_flags_);
      if (call.fixed_buffer >= 0) {
        entry.ioprio |= IORING_RECVSEND_FIXED_BUF;
        entry.buf_index = static_cast<std::uint16_t>(call.fixed_buffer);
      }
    } else if (call.kind == Call::Kind::send) {
      single ? ::io_uring_prep_send(&entry, call.fd, only.iov_base, only.iov_len, call.flags)
             : ::io_uring_prep_sendmsg(&entry, call.fd, &call.message, flags);
    } else {
      single ? ::io_uring_prep_recv(&entry, call.fd, only.iov_base, only.iov_len, call.flags)
             : ::io_uring_prep_recvmsg(&entry, call.fd, &call.message, flags);
    }
    // Numbers and no pointer, since a release may outlive its rail.
    entry.user_data = std::uint64_t{call.rail} << 32 | std::uint64_t{call.serial} << 16 | index;
  }

  /// Gives the number of calls that got their result.
  std::size_t reap(std::span<Call* const> calls) {
    std::size_t finished = 0;
    for (io_uring_cqe* entry = nullptr; ::io_uring_peek_cqe(&ring_, &entry) == 0;
         ::io_uring_cqe_seen(&ring_, entry)) {
      const std::uint64_t data = entry->user_data;
      if ((entry->flags & IORING_CQE_F_NOTIF) != 0) {
        releases_.push_back({static_cast<std::uint32_t>(data >> 32), static_cast<std::uint16_t>(data >> 16),
                             (static_cast<unsigned>(entry->res) & usage_copied) != 0});
      } else if (const std::size_t index = data & 0xffff; index < calls.size()) {
        calls[index]->result = entry->res;
        calls[index]->release_follows = (entry->flags & IORING_CQE_F_MORE) != 0;
        ++finished;
      }
    }
    return finished;
  }

  io_uring ring_{};
  Fd fd_;
  int refusal_ = 0;
  bool sends_in_place_ = false;
  unsigned in_place_flags_ = report_usage;
  std::vector<Release> releases_;
  std::mutex slots_mutex_;
  std::vector<int> free_slots_;
  std::unique_ptr<RegionCache<Fixed>> fixed_;
};

}  // namespace headrace::detail::tcp
