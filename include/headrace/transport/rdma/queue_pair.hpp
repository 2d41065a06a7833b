#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "headrace/transport/rdma/device.hpp"
#include "headrace/transport/rdma/packet_queue.hpp"
#include "headrace/transport/rdma/read_initiator.hpp"

namespace headrace::detail::rdma {

/// Owns all that a rail holds on its device.
struct QueuePair {
  /// `on_cq_event` must outlive the queue pair. It may throw.
  QueuePair(std::shared_ptr<Device> owner, Callback<>* on_cq_event)
      : device{std::move(owner)},
        depth{static_cast<std::uint32_t>(
            std::min({device->limits().max_qp_wr, device->limits().max_cqe / 2, 256}))},
        // An error flushes every request, signalled or not, and the completion queue must hold them all.
        cq{device->create_cq(depth + slots, on_cq_event)},
        qp{create_qp()} {}

  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;

  /// The NIC is stopped before any memory is freed.
  ~QueuePair() {
    ibv_qp_attr stopped{};
    stopped.qp_state = IBV_QPS_ERR;
    ::ibv_modify_qp(qp.get(), &stopped, IBV_QP_STATE);
    source.close();
    qp.reset();
  }

  std::shared_ptr<Device> device;
  std::shared_ptr<ProtectionDomain> domain = device->domain_for_rail();
  std::uint32_t depth;
  std::uint32_t slots = std::min<std::uint32_t>(max_slots, depth / 2);
  ibv_qp_cap capacity{depth, slots, 1, 1, 0};
  Cq cq;
  Qp qp;
  SendQueue send_queue{qp.get(), depth, device->soft_roce()};
  PacketQueue packets{*domain, qp.get(), send_queue, slots, capacity.max_inline_data};
  ReadSource source{*domain, send_queue, device->has_windows()};
  ReadInitiator initiator{*domain, send_queue, device->soft_roce()};

 private:
  Qp create_qp() {
    Qp created = Device::create_qp(*domain, cq.get(), capacity);
    if (!created) throw pinning_failure("cannot create a queue pair of", 128 * kib);
    return created;
  }
};

}  // namespace headrace::detail::rdma
