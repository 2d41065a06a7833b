#pragma once

#include <rte_dev.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>

#include "headrace/core/fd.hpp"
#include "headrace/core/interface.hpp"
#include "headrace/packet/datagram.hpp"
#include "headrace/transport/dpdk/eal.hpp"

namespace headrace::detail::dpdk {

/// A burst has at most this many packets. Vector drivers need a multiple of 8.
inline constexpr std::uint16_t max_burst = 32;

/// Says how a driver treats memory that is not DPDK's.
enum class ExternalMemory : std::uint8_t {
  unsupported,
  /// It copies any memory, and has finished when the burst returns.
  copied,
  /// Its NIC reads memory that was mapped for DMA, and gives it back as its ring goes round.
  dma_mapped,
};

inline void require_success(int status, const std::string& doing) {
  if (status < 0) throw Eal::failure(doing, -status);
}

/// Returns the port that has this name, or else the first port of the device that has it. Drivers such as
/// mana, mlx4 and idpf do not name a port after its device.
inline std::optional<std::uint16_t> find_port(const std::string& name) noexcept {
  std::uint16_t id = 0;
  if (::rte_eth_dev_get_port_by_name(name.c_str(), &id) == 0) return id;
  for (id = ::rte_eth_find_next(0); id < RTE_MAX_ETHPORTS; id = ::rte_eth_find_next(id + 1)) {
    rte_eth_dev_info info{};
    // A representor shares its device with the port that leads to the wire.
    if (::rte_eth_dev_info_get(id, &info) == 0 && name == ::rte_dev_name(info.device) &&
        (*info.dev_flags & RTE_ETH_DEV_REPRESENTOR) == 0)
      return id;
  }
  return std::nullopt;
}

/// Creates a pool in which each mbuf holds a whole frame, on NUMA node `socket` if that has room. Each
/// thread keeps about `cached` mbufs for itself. Throws on failure.
inline rte_mempool* create_pool(const std::string& name, unsigned count, unsigned cached, std::size_t mtu,
                                int socket) {
  const auto data_room =
      static_cast<std::uint16_t>(RTE_PKTMBUF_HEADROOM + round_up(std::max<std::size_t>(mtu + 64, 2048), kib));
  const auto create_on = [&](int where) {
    return ::rte_pktmbuf_pool_create(name.c_str(), count, cached, 0, data_room, where);
  };
  rte_mempool* pool = create_on(socket);
  if (pool == nullptr && socket != SOCKET_ID_ANY) pool = create_on(SOCKET_ID_ANY);
  if (pool != nullptr) return pool;
  if (rte_errno == EINVAL)
    throw Error{Errc::no_transport, "DPDK's drivers are missing; install the package dpdk"};
  throw Error{system_code(ENOMEM), "DPDK has not " + format_size(std::size_t{count} * data_room) +
                                       " for packets; reserve more hugepages, or lower Options::dpdk.nodes"};
}

/// Returns a received frame, or nothing if it is longer than the MTU allows. Some drivers chain mbufs though
/// the first has room for the frame, as gve does beyond 4 KiB, and those are joined.
inline ConstBytes frame_of(rte_mbuf& mbuf) noexcept {
  if (::rte_pktmbuf_linearize(&mbuf) != 0) return {};
  return {static_cast<const std::byte*>(mbuf.buf_addr) + mbuf.data_off, mbuf.data_len};
}

/// Fetches the headers of a burst's frames all at once, where reading them in turn would wait for each.
inline void prefetch_headers(std::span<rte_mbuf* const> mbufs) noexcept {
  for (const rte_mbuf* const mbuf : mbufs) {
    const std::byte* const frame = static_cast<const std::byte*>(mbuf->buf_addr) + mbuf->data_off;
    __builtin_prefetch(frame);
    __builtin_prefetch(frame + cache_line);
  }
}

/// Describes an Ethernet device and what its driver can do.
struct Port {
  /// Throws on failure.
  Port(std::uint16_t port, std::size_t port_mtu) : id{port}, mtu{port_mtu} {
    require_success(::rte_eth_dev_info_get(id, &info), "cannot query the DPDK port");
    name = ::rte_dev_name(info.device);
    driver = info.driver_name;
    const auto supports = [&](std::uint64_t offload) { return (info.tx_offload_capa & offload) != 0; };
    if (supports(RTE_ETH_TX_OFFLOAD_UDP_CKSUM))
      checksums = supports(RTE_ETH_TX_OFFLOAD_IPV4_CKSUM) ? packet::ChecksumMode::all_by_nic
                                                          : packet::ChecksumMode::udp_by_nic;
    driver_copies =
        driver == "net_af_packet" || driver == "net_af_xdp" || driver == "net_memif" || driver == "net_tap";
    if (!supports(RTE_ETH_TX_OFFLOAD_MULTI_SEGS) || info.tx_desc_lim.nb_mtu_seg_max == 1) return;
    if (driver == "net_af_packet") external_memory = ExternalMemory::copied;
    // mlx5 registers memory through verbs, and so reads virtual addresses even with no IOMMU.
    if (driver.starts_with("mlx5") || (DeviceName{name}.pci && ::rte_eal_iova_mode() == RTE_IOVA_VA))
      external_memory = ExternalMemory::dma_mapped;
  }

  /// Drivers differ in what they count in a frame besides the MTU, so one that states its limit is believed.
  [[nodiscard]] std::size_t max_mtu() const noexcept {
    if (info.max_mtu != UINT16_MAX && info.max_rx_pktlen > info.max_mtu) return info.max_mtu;
    return std::min<std::size_t>(info.max_mtu, info.max_rx_pktlen - RTE_ETHER_HDR_LEN - RTE_ETHER_CRC_LEN);
  }

  /// Starts the port, and tells the driver that its MTU is `declared_mtu`. Throws on failure.
  void start(rte_mempool* rx_pool, std::uint16_t count, std::size_t declared_mtu) {
    pool = rx_pool;
    queues = count;
    rte_eth_conf settings{};
    settings.rxmode.mtu = static_cast<std::uint32_t>(declared_mtu);
    settings.rxmode.offloads =
        info.rx_offload_capa & (RTE_ETH_RX_OFFLOAD_IPV4_CKSUM | RTE_ETH_RX_OFFLOAD_UDP_CKSUM);
    // MBUF_FAST_FREE is never set, since it would keep external buffers for good.
    settings.txmode.offloads =
        info.tx_offload_capa &
        (RTE_ETH_TX_OFFLOAD_IPV4_CKSUM | RTE_ETH_TX_OFFLOAD_UDP_CKSUM |
         (external_memory != ExternalMemory::unsupported ? RTE_ETH_TX_OFFLOAD_MULTI_SEGS : 0));
    require_success(::rte_eth_dev_configure(id, queues, queues, &settings),
                    "cannot configure " + name + " for an MTU of " + std::to_string(declared_mtu));
    std::uint16_t rx_descriptors = rx_ring_size;
    std::uint16_t tx_descriptors = tx_ring_size;
    require_success(::rte_eth_dev_adjust_nb_rx_tx_desc(id, &rx_descriptors, &tx_descriptors),
                    "cannot size the queues of " + name);
    const auto socket = static_cast<unsigned>(::rte_eth_dev_socket_id(id));
    for (std::uint16_t queue = 0; queue < queues; ++queue) {
      require_success(::rte_eth_rx_queue_setup(id, queue, rx_descriptors, socket, nullptr, pool),
                      "cannot set up " + name);
      require_success(::rte_eth_tx_queue_setup(id, queue, tx_descriptors, socket, nullptr),
                      "cannot set up " + name);
    }
    if (DeviceName{name}.pci || driver.starts_with("mlx5")) set_device_mtu();
    require_success(::rte_eth_dev_start(id), "cannot start " + name);
    rte_ether_addr address{};
    ::rte_eth_macaddr_get(id, &address);
    std::memcpy(mac.data(), &address, mac.size());
  }

  /// Drivers such as ena, gve and mana tell the device of its MTU only in this call.
  void set_device_mtu() const {
    const int status = ::rte_eth_dev_set_mtu(id, static_cast<std::uint16_t>(mtu));
    // mlx5, mlx4 and mana refuse the call to an ordinary user, even if the device has that MTU already.
    if (status == -ENOTSUP || (status == -EPERM && mtu <= kernel_mtu())) return;
    require_success(status, "cannot give " + name + " an MTU of " + std::to_string(mtu));
  }

  /// Returns the MTU of the device's interface in the kernel, or the standard one if the driver names none.
  [[nodiscard]] std::size_t kernel_mtu() const {
    return std::max<std::size_t>(interface_mtu(info.if_index).value_or(0), RTE_ETHER_MTU);
  }

  [[nodiscard]] bool link_is_up() const noexcept {
    rte_eth_link link{};
    return ::rte_eth_link_get_nowait(id, &link) == 0 && link.link_status == RTE_ETH_LINK_UP;
  }

  /// Returns whether a datagram that came in this mbuf is undamaged.
  [[nodiscard]] bool checksum_ok(const rte_mbuf& mbuf, const packet::Datagram& datagram) const noexcept {
    const std::uint64_t status = mbuf.ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK;
    // A NIC passes a datagram that has no checksum, which ours always have.
    const bool checked = (status == RTE_MBUF_F_RX_L4_CKSUM_GOOD || status == RTE_MBUF_F_RX_L4_CKSUM_NONE) &&
                         datagram.has_udp_checksum();
    return checksums == packet::ChecksumMode::none || checked || datagram.checksums_ok();
  }

  static constexpr std::uint16_t rx_ring_size = 1024;
  static constexpr std::uint16_t tx_ring_size = 512;

  std::uint16_t id;
  std::size_t mtu;
  rte_eth_dev_info info{};
  std::string name;
  std::string driver;
  packet::ChecksumMode checksums = packet::ChecksumMode::software;
  ExternalMemory external_memory = ExternalMemory::unsupported;
  /// The driver is software, and copies each frame both ways.
  bool driver_copies = false;
  packet::Mac mac{};
  std::uint16_t queues = 0;
  rte_mempool* pool = nullptr;
};

}  // namespace headrace::detail::dpdk
