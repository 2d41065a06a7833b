#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "headrace/transport/rdma/device.hpp"
#include "headrace/transport/rdma/fetcher.hpp"
#include "headrace/transport/rdma/mailbox.hpp"

namespace headrace::detail::rdma {

/// All that a rail holds on its device.
struct QueuePair {
  /// `on_completion` must outlive it. Throws.
  QueuePair(std::shared_ptr<Device> on, Callback<>* on_completion)
      : device{std::move(on)},
        depth{static_cast<std::uint32_t>(
            std::min({device->limits().max_qp_wr, device->limits().max_cqe / 2, 256}))},
        // An error flushes every request, signalled or not, and the completion queue must hold them all.
        cq{device->create_cq(depth + slots, on_completion)},
        qp{create()} {}

  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;

  /// The NIC stops before any memory is let go.
  ~QueuePair() {
    ibv_qp_attr stopped{};
    stopped.qp_state = IBV_QPS_ERR;
    ::ibv_modify_qp(qp.get(), &stopped, IBV_QP_STATE);
    lender.close();
    qp.reset();
  }

  std::shared_ptr<Device> device;
  std::shared_ptr<Domain> domain = device->domain_for_rail();
  std::uint32_t depth;
  std::uint32_t slots = std::min<std::uint32_t>(max_slots, depth / 2);
  ibv_qp_cap capacity{depth, slots, 1, 1, 0};
  Cq cq;
  Qp qp;
  SendQueue queue{qp.get(), depth, device->soft_roce()};
  Mailbox mailbox{*domain, qp.get(), queue, slots, capacity.max_inline_data};
  Lender lender{*domain, queue, device->has_windows()};
  Fetcher fetcher{*domain, queue, device->soft_roce()};

 private:
  Qp create() {
    Qp made = Device::create_qp(*domain, cq.get(), capacity);
    if (!made) throw pinning_failure("cannot create a queue pair of", 128 * kib);
    return made;
  }
};

}  // namespace headrace::detail::rdma
