#pragma once

#include <rte_ring.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <new>
#include <span>

#include "headrace/core/assert.hpp"
#include "headrace/packet/arp.hpp"
#include "headrace/packet/wire.hpp"
#include "headrace/transport/dpdk/port.hpp"

namespace headrace::detail::dpdk {

/// Says where a rail's datagrams go.
struct Route {
  packet::UdpEndpoint from;
  packet::UdpEndpoint to;
  /// This is set if the peer shares this port, since no switch sends a frame back to where it came from.
  rte_ring* peer_rx_ring = nullptr;
};

/// Counts the external mbufs that point into one source. Each of the two counts has one writer at a time,
/// since a locked instruction for each packet would make a copying driver wait out all its cache misses.
struct MbufRefCount {
  [[nodiscard]] bool all_freed() const noexcept { return freed.load(std::memory_order_acquire) == attached; }

  /// The driver calls this, on whichever thread is using the transmit queue.
  static void on_freed(void* /*memory*/, void* count) noexcept {
    std::atomic<std::uint64_t>& freed = static_cast<MbufRefCount*>(count)->freed;
    freed.store(freed.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  std::uint64_t attached = 0;
  std::atomic<std::uint64_t> freed{0};
};

/// Builds one node's frames, and hands them to a transmit queue of the port in bursts.
class TxQueue {
 public:
  /// `queue_mutex` is set if other nodes send on the queue too.
  TxQueue(const Port& port, std::uint16_t queue, std::mutex* queue_mutex) noexcept
      : port_{port}, queue_{queue}, queue_mutex_{queue_mutex} {}
  TxQueue(const TxQueue&) = delete;
  TxQueue& operator=(const TxQueue&) = delete;
  ~TxQueue() { drop_pending(); }

  [[nodiscard]] const Port& port() const noexcept { return port_; }

  /// Returns false for back-pressure.
  bool send(const Route& route, ConstBytes header, ConstBytes payload) noexcept {
    const std::size_t size = packet::datagram_overhead + header.size() + payload.size();
    rte_mbuf* const mbuf = route.peer_rx_ring != nullptr || make_room() ? allocate(size) : nullptr;
    if (mbuf == nullptr) return false;
    const Bytes frame{data_of(*mbuf), size};
    copy_bytes(&frame[packet::datagram_overhead], header.data(), header.size());
    copy_bytes(frame.data() + size - payload.size(), payload.data(), payload.size());
    write_datagram_headers({&mbuf, 1}, route);
    return submit(*mbuf, route);
  }

  /// Returns how many of the run's packets it took. With `refs` the payload is not copied, and `refs` counts
  /// its mbufs until the driver frees them.
  std::size_t send(const Route& route, const packet::PacketRun& run, MbufRefCount* refs) noexcept {
    const std::size_t mbufs_each = refs != nullptr ? 2 : 1;
    std::array<rte_mbuf*, std::size_t{2} * max_burst> mbufs;
    std::size_t sent = 0;
    while (sent < run.count && (route.peer_rx_ring != nullptr || make_room())) {
      // A peer's ring may refuse a packet, so those are built one at a time.
      const std::size_t room = route.peer_rx_ring != nullptr ? 1 : max_burst - pending_count_;
      const std::size_t count = std::min(run.count - sent, room);
      if (!take_raw(std::span{mbufs}.first(count * mbufs_each))) break;
      for (std::size_t index = 0; index < count; ++index) {
        write_packet(*mbufs[index], run, sent + index, refs == nullptr);
        if (refs != nullptr)
          attach_payload(*mbufs[index], *mbufs[count + index], run.payload(sent + index), *refs);
      }
      write_datagram_headers(std::span{mbufs}.first(count), route);
      for (rte_mbuf* const mbuf : std::span{mbufs}.first(count)) {
        if (!submit(*mbuf, route)) return sent;
        ++sent;
      }
    }
    return sent;
  }

  /// The message is dropped if there is no room for it.
  void send(const packet::Arp& message) noexcept {
    if (rte_mbuf* const mbuf = make_room() ? allocate(packet::min_frame_size) : nullptr) {
      packet::write_arp(data_of(*mbuf), message);
      push(*mbuf);
    }
  }

  void flush() noexcept {
    if (pending_count_ == 0) return;
    std::uint16_t sent = 0;
    with_queue_lock([&] { sent = ::rte_eth_tx_burst(port_.id, queue_, pending_.data(), pending_count_); });
    std::copy(pending_.begin() + sent, pending_.begin() + pending_count_, pending_.begin());
    pending_count_ = static_cast<std::uint16_t>(pending_count_ - sent);
    pending_bytes_ = 0;
  }

  void drop_pending() noexcept {
    with_queue_lock([&] { ::rte_pktmbuf_free_bulk(pending_.data(), pending_count_); });
    pending_count_ = 0;
  }

  /// Makes the driver free the mbufs that it has sent. Most drivers do that only as their ring goes round, so
  /// this sends a burst of the shortest frames to the port's own address, which a switch drops.
  void reclaim() noexcept {
    int freed = 0;
    with_queue_lock([&] { freed = ::rte_eth_tx_done_cleanup(port_.id, queue_, 0); });
    while (freed <= 0 && pending_count_ < max_burst) {
      rte_mbuf* const mbuf = allocate(packet::min_frame_size);
      if (mbuf == nullptr) break;
      constexpr std::uint16_t local_experimental = 0x88b5;
      std::memset(data_of(*mbuf), 0, packet::min_frame_size);
      store(data_of(*mbuf), packet::EthernetHeader{port_.mac, port_.mac, htons(local_experimental)});
      pending_[pending_count_] = mbuf;
      ++pending_count_;
    }
    flush();
  }

  /// Makes the driver drop all that it holds, if it can.
  void restart() noexcept {
    const Eal::Lock lock = Eal::lock();
    with_queue_lock([&] {
      if (::rte_eth_dev_tx_queue_stop(port_.id, queue_) == 0) ::rte_eth_dev_tx_queue_start(port_.id, queue_);
    });
  }

 private:
  static std::byte* data_of(rte_mbuf& mbuf) noexcept {
    return static_cast<std::byte*>(mbuf.buf_addr) + mbuf.data_off;
  }

  template <class Work>
  void with_queue_lock(Work work) noexcept {
    if (queue_mutex_ == nullptr) return work();
    const std::lock_guard lock{*queue_mutex_};
    work();
  }

  bool make_room() noexcept {
    if (pending_count_ == max_burst) flush();
    return pending_count_ < max_burst;
  }

  static void set_length(rte_mbuf& mbuf, std::size_t size) noexcept {
    mbuf.data_len = static_cast<std::uint16_t>(size);
    mbuf.pkt_len = static_cast<std::uint32_t>(size);
  }

  [[nodiscard]] rte_mbuf* allocate(std::size_t size) const noexcept {
    rte_mbuf* const mbuf = ::rte_pktmbuf_alloc(port_.pool);
    if (mbuf != nullptr) set_length(*mbuf, size);
    return mbuf;
  }

  /// Takes all of the mbufs or none. As for a driver, each is a lone segment, and its other fields are stale.
  [[nodiscard]] bool take_raw(std::span<rte_mbuf*> mbufs) const noexcept {
    return ::rte_mempool_get_bulk(port_.pool, reinterpret_cast<void**>(mbufs.data()),
                                  static_cast<unsigned>(mbufs.size())) == 0;
  }

  /// Writes one of the run's packets into a raw mbuf, behind the room for its datagram's headers.
  static void write_packet(rte_mbuf& mbuf, const packet::PacketRun& run, std::size_t index,
                           bool with_payload) noexcept {
    constexpr std::size_t headers_size = packet::datagram_overhead + packet::PacketRun::headers_size;
    const ConstBytes payload = with_payload ? run.payload(index) : ConstBytes{};
    mbuf.data_off = RTE_PKTMBUF_HEADROOM;
    mbuf.ol_flags = 0;
    mbuf.packet_type = 0;
    mbuf.tx_offload = 0;
    set_length(mbuf, headers_size + payload.size());
    std::byte* const frame = data_of(mbuf);
    run.write_headers(frame + packet::datagram_overhead, index);
    if (with_payload) std::memcpy(frame + headers_size, payload.data(), payload.size());
  }

  /// The datagrams are of one length, so their headers differ only if they hold a checksum of the payload.
  void write_datagram_headers(std::span<rte_mbuf* const> mbufs, const Route& route) const noexcept {
    const packet::ChecksumMode checksums = checksums_on(route);
    const std::byte* const first = data_of(*mbufs.front());
    for (rte_mbuf* const mbuf : mbufs) {
      if (mbuf != mbufs.front() && checksums != packet::ChecksumMode::software) {
        std::memcpy(data_of(*mbuf), first, packet::datagram_overhead);
        continue;
      }
      const ConstBytes rest =
          mbuf->next != nullptr ? ConstBytes{data_of(*mbuf->next), mbuf->next->data_len} : ConstBytes{};
      packet::write_datagram_headers({data_of(*mbuf), mbuf->data_len}, route.from, route.to, checksums, rest);
    }
  }

  /// `second` is a raw mbuf.
  static void attach_payload(rte_mbuf& first, rte_mbuf& second, ConstBytes payload,
                             MbufRefCount& refs) noexcept {
    const auto size = static_cast<std::uint16_t>(payload.size());
    // The shared info lives in the room that the mbuf no longer needs for data.
    auto* const shared_info =
        new (second.buf_addr) rte_mbuf_ext_shared_info{&MbufRefCount::on_freed, &refs, 1};
    ++refs.attached;
    second.ol_flags = 0;
    ::rte_pktmbuf_attach_extbuf(&second, const_cast<std::byte*>(payload.data()),
                                reinterpret_cast<std::uintptr_t>(payload.data()), size, shared_info);
    set_length(second, size);
    first.next = &second;
    first.nb_segs = 2;
    first.pkt_len += size;
  }

  void request_checksum_offload(rte_mbuf& mbuf) const noexcept {
    mbuf.l2_len = sizeof(packet::EthernetHeader);
    mbuf.l3_len = packet::ip_size;
    mbuf.l4_len = packet::udp_size;
    mbuf.ol_flags |= RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_UDP_CKSUM |
                     (port_.checksums == packet::ChecksumMode::all_by_nic ? RTE_MBUF_F_TX_IP_CKSUM : 0);
    rte_mbuf* one = &mbuf;
    ::rte_eth_tx_prepare(port_.id, queue_, &one, 1);
  }

  /// A receiver on this port believes the mbuf's flag, but only of a datagram that has a checksum.
  [[nodiscard]] packet::ChecksumMode checksums_on(const Route& route) const noexcept {
    return route.peer_rx_ring != nullptr ? packet::ChecksumMode::software : port_.checksums;
  }

  /// Takes over the mbuf, which holds a whole datagram. Returns false for back-pressure.
  bool submit(rte_mbuf& mbuf, const Route& route) noexcept {
    if (route.peer_rx_ring != nullptr) return loop_back(mbuf, *route.peer_rx_ring);
    if (port_.checksums == packet::ChecksumMode::udp_by_nic ||
        port_.checksums == packet::ChecksumMode::all_by_nic)
      request_checksum_offload(mbuf);
    push(mbuf);
    return true;
  }

  static bool loop_back(rte_mbuf& mbuf, rte_ring& ring) noexcept {
    mbuf.ol_flags |= RTE_MBUF_F_RX_L4_CKSUM_GOOD;
    if (::rte_ring_mp_enqueue(&ring, &mbuf) == 0) return true;
    ::rte_pktmbuf_free(&mbuf);
    return false;
  }

  void push(rte_mbuf& mbuf) noexcept {
    HEADRACE_ASSERT(pending_count_ < max_burst, "a frame is built only when the burst has room for it");
    pending_[pending_count_] = &mbuf;
    ++pending_count_;
    pending_bytes_ += mbuf.pkt_len;
    // This lets the peer start on jumbo frames while more are built.
    if (pending_bytes_ >= 64 * kib) flush();
  }

  const Port& port_;
  std::uint16_t queue_;
  std::mutex* queue_mutex_;
  std::array<rte_mbuf*, max_burst> pending_{};
  std::uint16_t pending_count_ = 0;
  std::size_t pending_bytes_ = 0;
};

}  // namespace headrace::detail::dpdk
