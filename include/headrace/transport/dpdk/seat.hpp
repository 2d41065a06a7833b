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

/// One node's share of a device.
class Seat {
 public:
  /// Throws.
  Seat(const DpdkOptions& options, const packet::Subnet& subnet) {
    const Eal::Lock held = Eal::lock();
    std::shared_ptr<Nic> nic = Nic::open(options, subnet);
    number_ = nic->take_seat();
    nic_ = std::move(nic);
    station_ = nic_->station(number_);
    inbox_ = nic_->inbox(station_.port);
    const bool own_queue = number_ + 1 < port().queues;
    transmitter_.emplace(port(), static_cast<std::uint16_t>(own_queue ? number_ + 1 : 0),
                         own_queue || nic_->has_one_seat() ? nullptr : &nic_->common_send);
    dma_.emplace(port());
  }

  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;

  ~Seat() {
    dma_.reset();
    transmitter_.reset();
    const Eal::Lock held = Eal::lock();
    nic_->vacate(number_);
    nic_.reset();
  }

  [[nodiscard]] Nic& nic() const noexcept { return *nic_; }
  [[nodiscard]] const Port& port() const noexcept { return nic_->port; }
  [[nodiscard]] const packet::Station& station() const noexcept { return station_; }
  [[nodiscard]] Transmitter& transmitter() noexcept { return *transmitter_; }
  [[nodiscard]] DmaCache& dma() noexcept { return *dma_; }
  [[nodiscard]] bool steered() const noexcept { return number_ < nic_->steered(); }

  void ask_for(std::uint32_t ip) noexcept { transmitter_->send(packet::Arp{true, station_, {{}, 0, ip}}); }

  /// Gives `take` each undamaged datagram for this node. Tells the size of the largest burst.
  template <class Take>
  std::size_t receive(Instant now, Take take) {
    Burst buffers;
    std::size_t most = 0;
    const auto pass = [&](std::size_t count) {
      for (rte_mbuf* const buffer : std::span{buffers}.first(count)) sort(*buffer, take);
      most = std::max(most, count);
    };
    if (::rte_ring_empty(inbox_) == 0)
      pass(::rte_ring_sc_dequeue_burst(inbox_, reinterpret_cast<void**>(buffers.data()), burst, nullptr));
    if (steered()) {
      pass(read_queue(number_ + 1, buffers));
      if (now < common_due_) return most;
      common_due_ = now + std::chrono::microseconds{50};
    }
    pass(read_common(0, buffers));
    // A driver that cannot steer may still spread packets over its queues.
    for (std::size_t queue = nic_->steered() + 1; queue < port().queues; ++queue)
      pass(read_common(queue, buffers));
    return most;
  }

 private:
  using Burst = std::array<rte_mbuf*, burst>;

  std::size_t read_queue(std::size_t queue, Burst& buffers) const noexcept {
    return ::rte_eth_rx_burst(port().id, static_cast<std::uint16_t>(queue), buffers.data(), burst);
  }

  std::size_t read_common(std::size_t queue, Burst& buffers) const noexcept {
    const std::unique_lock held{nic_->common_receive, std::try_to_lock};
    return held ? read_queue(queue, buffers) : 0;
  }

  /// It takes the buffer.
  template <class Take>
  void sort(rte_mbuf& buffer, Take& take) {
    const ConstBytes frame = frame_of(buffer);
    if (const auto datagram = packet::read_datagram(frame)) {
      const packet::IpUdpHeader& header = datagram->header;
      if (header.to_ip == station_.ip && header.to_port == station_.port) {
        if (port().vouches_for(buffer, *datagram)) take(*datagram);
      } else if (rte_ring* const other =
                     header.to_ip == station_.ip ? nic_->inbox(header.to_port) : nullptr) {
        if (::rte_ring_mp_enqueue(other, &buffer) == 0) return;
      }
    } else if (const auto message = packet::read_arp(frame)) {
      nic_->learn(message->from);
      if (message->asks && message->to.ip == station_.ip)
        transmitter_->send(packet::Arp{false, station_, message->from});
    }
    ::rte_pktmbuf_free(&buffer);
  }

  std::shared_ptr<Nic> nic_;
  std::size_t number_ = 0;
  packet::Station station_;
  rte_ring* inbox_ = nullptr;
  std::optional<Transmitter> transmitter_;
  std::optional<DmaCache> dma_;
  Instant common_due_;
};

}  // namespace headrace::detail::dpdk
