#pragma once

#include <rte_ring.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <new>

#include "headrace/packet/arp.hpp"
#include "headrace/transport/dpdk/port.hpp"

namespace headrace::detail::dpdk {

/// Where a rail's datagrams go.
struct Route {
  packet::Station from;
  packet::Station to;
  /// Set if the peer is on this very port, since no switch sends a frame back.
  rte_ring* inbox = nullptr;
};

/// Counts the packets that point into one source. Each count has one writer at a time, since a locked
/// instruction for each packet would make a copying driver wait out all its cache misses.
struct Loan {
  [[nodiscard]] bool returned() const noexcept { return back.load(std::memory_order_acquire) == out; }

  /// Called by whoever has the turn at the send queue.
  static void on_freed(void* /*memory*/, void* loan) noexcept {
    std::atomic<std::uint64_t>& back = static_cast<Loan*>(loan)->back;
    back.store(back.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  std::uint64_t out = 0;
  std::atomic<std::uint64_t> back{0};
};

/// Builds one node's frames, and hands them to a send queue in bursts.
class Transmitter {
 public:
  /// `turns` is set if other nodes send on the queue too.
  Transmitter(const Port& port, std::uint16_t queue, std::mutex* turns) noexcept
      : port_{port}, queue_{queue}, turns_{turns} {}
  Transmitter(const Transmitter&) = delete;
  Transmitter& operator=(const Transmitter&) = delete;
  ~Transmitter() { drop_waiting(); }

  [[nodiscard]] const Port& port() const noexcept { return port_; }

  /// False is back-pressure. With a `loan` the payload stays where it is, and the loan counts it until the
  /// driver lets go.
  bool send(const Route& route, ConstBytes head, ConstBytes payload, Loan* loan = nullptr) noexcept {
    const std::size_t size = packet::datagram_overhead + head.size() + (loan != nullptr ? 0 : payload.size());
    rte_mbuf* const buffer = route.inbox != nullptr || has_room() ? allocate(size) : nullptr;
    if (buffer == nullptr) return false;
    const Bytes frame{data_of(*buffer), size};
    copy_bytes(&frame[packet::datagram_overhead], head.data(), head.size());
    if (loan == nullptr) {
      copy_bytes(frame.data() + size - payload.size(), payload.data(), payload.size());
      payload = {};
    } else if (!attach(*buffer, payload, *loan)) {
      ::rte_pktmbuf_free(buffer);
      return false;
    }
    if (route.inbox != nullptr) return pass_on(*buffer, frame, route);
    packet::seal_datagram(frame, route.from, route.to, port_.sums, payload);
    if (port_.sums == packet::Sums::udp_by_nic || port_.sums == packet::Sums::all_by_nic) offload(*buffer);
    push(*buffer);
    return true;
  }

  /// It may be dropped.
  void send(const packet::Arp& message) noexcept {
    if (rte_mbuf* const buffer = has_room() ? allocate(packet::least_frame) : nullptr) {
      packet::write_arp(data_of(*buffer), message);
      push(*buffer);
    }
  }

  void flush() noexcept {
    if (count_ == 0) return;
    std::uint16_t sent = 0;
    take_turn([&] { sent = ::rte_eth_tx_burst(port_.id, queue_, waiting_.data(), count_); });
    std::copy(waiting_.begin() + sent, waiting_.begin() + count_, waiting_.begin());
    count_ = static_cast<std::uint16_t>(count_ - sent);
    bytes_ = 0;
  }

  void drop_waiting() noexcept {
    take_turn([&] { ::rte_pktmbuf_free_bulk(waiting_.data(), std::exchange(count_, 0)); });
  }

  /// Presses the driver to let go of what it has sent. Most do that only as their ring goes round, so this
  /// sends a burst of the shortest frames to the port's own address, which a switch drops.
  void reclaim() noexcept {
    int freed = 0;
    take_turn([&] { freed = ::rte_eth_tx_done_cleanup(port_.id, queue_, 0); });
    while (freed <= 0 && count_ < burst) {
      rte_mbuf* const buffer = allocate(packet::least_frame);
      if (buffer == nullptr) break;
      constexpr std::uint16_t local_experimental = 0x88b5;
      std::memset(data_of(*buffer), 0, packet::least_frame);
      store(data_of(*buffer), packet::EthernetHeader{port_.mac, port_.mac, htons(local_experimental)});
      waiting_[count_++] = buffer;
    }
    flush();
  }

  /// Makes the driver drop all that it holds, if it can.
  void restart_queue() noexcept {
    const Eal::Lock held = Eal::lock();
    take_turn([&] {
      if (::rte_eth_dev_tx_queue_stop(port_.id, queue_) == 0) ::rte_eth_dev_tx_queue_start(port_.id, queue_);
    });
  }

 private:
  static std::byte* data_of(rte_mbuf& buffer) noexcept {
    return static_cast<std::byte*>(buffer.buf_addr) + buffer.data_off;
  }

  template <class Work>
  void take_turn(Work work) noexcept {
    if (turns_ == nullptr) return work();
    const std::lock_guard held{*turns_};
    work();
  }

  bool has_room() noexcept {
    if (count_ == burst) flush();
    return count_ < burst;
  }

  [[nodiscard]] rte_mbuf* allocate(std::size_t size) const noexcept {
    rte_mbuf* const buffer = ::rte_pktmbuf_alloc(port_.pool);
    if (buffer != nullptr) buffer->pkt_len = buffer->data_len = static_cast<std::uint16_t>(size);
    return buffer;
  }

  bool attach(rte_mbuf& first, ConstBytes payload, Loan& loan) const noexcept {
    rte_mbuf* const second = ::rte_pktmbuf_alloc(port_.pool);
    if (second == nullptr) return false;
    const auto size = static_cast<std::uint16_t>(payload.size());
    // It lives in the room that the mbuf no longer needs for data.
    auto* const owner = new (second->buf_addr) rte_mbuf_ext_shared_info{&Loan::on_freed, &loan, 1};
    ++loan.out;
    ::rte_pktmbuf_attach_extbuf(second, const_cast<std::byte*>(payload.data()),
                                reinterpret_cast<std::uintptr_t>(payload.data()), size, owner);
    second->pkt_len = second->data_len = size;
    first.next = second;
    first.nb_segs = 2;
    first.pkt_len += size;
    return true;
  }

  void offload(rte_mbuf& buffer) const noexcept {
    buffer.l2_len = sizeof(packet::EthernetHeader);
    buffer.l3_len = packet::ip_size;
    buffer.l4_len = packet::udp_size;
    buffer.ol_flags |= RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_UDP_CKSUM |
                       (port_.sums == packet::Sums::all_by_nic ? RTE_MBUF_F_TX_IP_CKSUM : 0);
    rte_mbuf* one = &buffer;
    ::rte_eth_tx_prepare(port_.id, queue_, &one, 1);
  }

  static bool pass_on(rte_mbuf& buffer, Bytes frame, const Route& route) noexcept {
    packet::seal_datagram(frame, route.from, route.to);
    buffer.ol_flags |= RTE_MBUF_F_RX_L4_CKSUM_GOOD;
    if (::rte_ring_mp_enqueue(route.inbox, &buffer) == 0) return true;
    ::rte_pktmbuf_free(&buffer);
    return false;
  }

  void push(rte_mbuf& buffer) noexcept {
    waiting_[count_++] = &buffer;
    bytes_ += buffer.pkt_len;
    // So that the peer can start on jumbo frames while more are built.
    if (bytes_ >= 64 * kib) flush();
  }

  const Port& port_;
  std::uint16_t queue_;
  std::mutex* turns_;
  std::array<rte_mbuf*, burst> waiting_{};
  std::uint16_t count_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace headrace::detail::dpdk
