#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "headrace/core/time.hpp"
#include "headrace/transport/dpdk/dma.hpp"
#include "headrace/transport/dpdk/nic.hpp"

namespace headrace::detail::dpdk {

/// Holds one node's slot on a `Nic`, and does that node's I/O on the port.
class PortShare {
 public:
  /// Throws on failure.
  PortShare(const DpdkOptions& options, const packet::Subnet& subnet) {
    const Eal::Lock lock = Eal::lock();
    std::shared_ptr<Nic> nic = Nic::open(options, subnet);
    slot_ = nic->acquire_slot();
    nic_ = std::move(nic);
    endpoint_ = nic_->endpoint(slot_);
    rx_ring_ = nic_->rx_ring(endpoint_.port);
    const bool own_queue = slot_ + 1 < port().queues;
    tx_queue_.emplace(port(), static_cast<std::uint16_t>(own_queue ? slot_ + 1 : 0),
                      own_queue || nic_->has_one_slot() ? nullptr : &nic_->common_tx_mutex);
    dma_.emplace(port());
  }

  PortShare(const PortShare&) = delete;
  PortShare& operator=(const PortShare&) = delete;

  ~PortShare() {
    dma_.reset();
    tx_queue_.reset();
    const Eal::Lock lock = Eal::lock();
    nic_->release_slot(slot_);
    nic_.reset();
  }

  [[nodiscard]] Nic& nic() const noexcept { return *nic_; }
  [[nodiscard]] const Port& port() const noexcept { return nic_->port; }
  [[nodiscard]] const packet::UdpEndpoint& endpoint() const noexcept { return endpoint_; }
  [[nodiscard]] TxQueue& tx_queue() noexcept { return *tx_queue_; }
  [[nodiscard]] DmaCache& dma() noexcept { return *dma_; }
  [[nodiscard]] bool has_own_rx_queue() const noexcept { return slot_ < nic_->steered_queues(); }

  void send_arp_request(std::uint32_t ip) noexcept {
    tx_queue_->send(packet::Arp{true, endpoint_, {{}, 0, ip}});
  }

  /// Passes each undamaged datagram for this node to `deliver`, and returns the size of the largest burst.
  template <class Deliver>
  std::size_t receive(Instant now, Deliver deliver) {
    Burst mbufs;
    std::size_t largest_burst = 0;
    const auto dispatch_burst = [&](std::size_t count) {
      prefetch_headers(std::span{mbufs}.first(count));
      for (rte_mbuf* const mbuf : std::span{mbufs}.first(count)) dispatch(*mbuf, deliver);
      largest_burst = std::max(largest_burst, count);
    };
    if (::rte_ring_empty(rx_ring_) == 0)
      dispatch_burst(
          ::rte_ring_sc_dequeue_burst(rx_ring_, reinterpret_cast<void**>(mbufs.data()), max_burst, nullptr));
    if (has_own_rx_queue()) {
      dispatch_burst(read_queue(slot_ + 1, mbufs));
      if (now < next_common_poll_) return largest_burst;
      next_common_poll_ = now + std::chrono::microseconds{50};
    }
    dispatch_burst(read_common(0, mbufs));
    // A driver that cannot steer may still spread packets over its queues.
    for (std::size_t queue = nic_->steered_queues() + 1; queue < port().queues; ++queue)
      dispatch_burst(read_common(queue, mbufs));
    return largest_burst;
  }

 private:
  using Burst = std::array<rte_mbuf*, max_burst>;

  std::size_t read_queue(std::size_t queue, Burst& mbufs) const noexcept {
    return ::rte_eth_rx_burst(port().id, static_cast<std::uint16_t>(queue), mbufs.data(), max_burst);
  }

  std::size_t read_common(std::size_t queue, Burst& mbufs) const noexcept {
    const std::unique_lock lock{nic_->common_rx_mutex, std::try_to_lock};
    return lock ? read_queue(queue, mbufs) : 0;
  }

  /// Delivers the frame, answers it, or passes it to the node that it is for. It takes over the mbuf.
  template <class Deliver>
  void dispatch(rte_mbuf& mbuf, Deliver& deliver) {
    const ConstBytes frame = frame_of(mbuf);
    if (const auto datagram = packet::read_datagram(frame)) {
      const bool for_this_ip = datagram->to_ip() == endpoint_.ip;
      if (for_this_ip && datagram->to_port() == endpoint_.port) {
        if (port().checksum_ok(mbuf, *datagram)) deliver(*datagram);
      } else if (for_this_ip) {
        rte_ring* const other_node = nic_->rx_ring(datagram->to_port());
        if (other_node != nullptr && ::rte_ring_mp_enqueue(other_node, &mbuf) == 0) return;
      }
    } else if (const auto message = packet::read_arp(frame)) {
      nic_->learn_neighbour(message->from);
      if (message->is_request && message->to.ip == endpoint_.ip)
        tx_queue_->send(packet::Arp{false, endpoint_, message->from});
    }
    ::rte_pktmbuf_free(&mbuf);
  }

  std::shared_ptr<Nic> nic_;
  std::size_t slot_ = 0;
  packet::UdpEndpoint endpoint_;
  rte_ring* rx_ring_ = nullptr;
  std::optional<TxQueue> tx_queue_;
  std::optional<DmaCache> dma_;
  Instant next_common_poll_;
};

}  // namespace headrace::detail::dpdk
