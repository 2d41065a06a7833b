#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/transport/rdma/device.hpp"
#include "headrace/transport/rdma/send_queue.hpp"

namespace headrace::detail::rdma {

/// Owns one reliable connected queue pair, and what waits to be posted to it.
class QueuePair {
 public:
  /// `index` is that of `SendQueue`. It may throw.
  QueuePair(const Device& device, const ProtectionDomain& domain, ibv_cq* cq, std::size_t index,
            const ibv_qp_cap& wanted)
      : capacity_{wanted},
        qp_{Device::create_qp(domain, cq, capacity_)},
        sends_{get(), index, wanted.max_send_wr, device.soft_roce(), device.soft_iwarp()} {}

  [[nodiscard]] ibv_qp* get() const noexcept { return qp_.get(); }
  [[nodiscard]] std::size_t max_inline() const noexcept { return capacity_.max_inline_data; }
  SendQueue& sends() noexcept { return sends_; }

  void stop() noexcept { stop_qp(*qp_); }

 private:
  ibv_qp_cap capacity_;
  Qp qp_;
  SendQueue sends_;
};

}  // namespace headrace::detail::rdma
