#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/core/key.hpp"

namespace headrace {

enum class TcpIo : std::uint8_t { automatic, io_uring, epoll };
enum class TcpZeroCopy : std::uint8_t { automatic, always, never };

/// How a channel with several rails splits large transfers.
enum class ScheduleMode : std::uint8_t {
  /// The most goodput from all rails.
  fastest,
  /// Offload rails carry all that they can, and CPU rails the overflow, within `cpu_budget`.
  offload_first,
  /// By `shares`.
  weighted,
};

/// How far apart two PCI devices are, from near to far. `nvidia-smi topo -m` calls these PIX, PXB, PHB, NODE
/// and SYS.
enum class PciDistance : std::uint8_t { same_switch, switches, host_bridge, numa_node, system };

// Every field has an initialiser, so that designated initialisers may leave any out without a warning.
// NOLINTBEGIN(readability-redundant-member-init)

struct TcpOptions {
  /// `automatic` uses io_uring where it is allowed, and epoll elsewhere.
  TcpIo io = TcpIo::automatic;
  /// `automatic` uses SEND_ZC off loopback, for as long as the kernel does not copy.
  TcpZeroCopy zero_copy = TcpZeroCopy::automatic;
  /// A channel's connections to each address, at most 64. With 0 it starts with one, and opens more while
  /// they add speed. A number at either end holds for both; of two numbers, the smaller does.
  std::uint32_t connections = 0;
};

struct RdmaOptions {
  /// The IP type-of-service byte on RoCE (four times the DSCP), or the service level on InfiniBand.
  std::uint8_t traffic_class = 0;
  /// How long the NIC waits before it sends a packet again. It is rounded up to what the NIC can do.
  std::chrono::nanoseconds ack_timeout = std::chrono::milliseconds{250};
  /// How often it does that before the rail fails: at most 6.
  std::uint8_t retries = 6;
  /// How many queue pairs of a rail carry payload, from 1 to 4. Two ends use the smaller number.
  std::uint8_t data_queue_pairs = 2;
  /// Lets every peer read any buffer that this node has used on the NIC, until the buffer is freed. No chunk
  /// then needs a memory window or a registration of its own.
  bool trusted_peers = false;
  /// Spares `fork` from copying registered buffers. A child sees zeros in their place.
  bool wipe_on_fork = false;
  /// The only devices to use, as in "mlx5_0,mlx5_3:2", where 2 is a port. Empty: those that
  /// HEADRACE_RDMA_DEVICES names, or else all.
  std::string devices{};
};

struct FabricOptions {
  /// A provider of libfabric's, such as "efa", "efa-direct", "tcp" or "shm". Both ends must have the same.
  /// Empty: the first of "efa-direct", "efa" and "tcp" that the host has.
  std::string provider{};
  /// The only devices to use, with commas between, as `fi_info` names them under "domain". Empty: all.
  std::string devices{};
};

struct DpdkOptions {
  /// A PCI address, a virtual device such as "net_af_packet0,iface=eth1", or the name of a port that the
  /// application has probed. With none, each rail is a memif link to a peer on this host.
  std::string device{};
  /// The device's own IPv4 address and prefix, as in "10.0.0.7/24", and the router to other subnets.
  std::string address{};
  std::string gateway{};
  /// The largest IP packet; two ends use the smaller. 0 is 1500 on a device, and 9000 on memif.
  std::uint16_t mtu = 0;
  /// How many nodes of this process may share the device. Each takes a UDP port, from `udp_port` up.
  std::uint16_t nodes = 8;
  std::uint16_t udp_port = 7400;
  /// Arguments for the EAL in place of the library's own, if it has yet to be started.
  std::vector<std::string> eal{};
};

struct GpuOptions {
  /// Lets an RDMA NIC reach device memory by itself. Without it, payload is staged through host memory.
  bool direct_rdma = true;
  /// Lets a peer on `Shm` copy from this process's device memory, which opens whole allocations to it.
  bool ipc = true;
  /// Payload is staged on a NIC that is farther than this from its GPU. Unset, it is `switches`, but
  /// `numa_node` for a GPU that shows no PCI switch above it, as in many virtual machines.
  std::optional<PciDistance> max_nic_distance{};
};

struct ScheduleOptions {
  ScheduleMode mode = ScheduleMode::fastest;
  /// `offload_first`: the share of a core that CPU rails may take at each end. 0 keeps them for failover.
  double cpu_budget = 0.25;
  /// `weighted`: for each dialled address, one share for each of the node's transports but `Shm`. A rail
  /// with none given has 1, and one with 0 is kept for failover.
  std::vector<double> shares{};
  /// How long a rail may be silent, while another answers, before it is given up.
  std::chrono::nanoseconds rail_timeout = std::chrono::milliseconds{80};
};

struct Options {
  /// Admits only peers that have this key too, whichever end dials. It does not encrypt.
  Key key{};
  /// Allows listening beyond loopback with no key. Whoever can reach the port can then connect.
  bool trust_network = false;
  /// The host address that outgoing connections leave from, or one for each dialled address.
  std::string local_address{};
  std::chrono::nanoseconds handshake_timeout = std::chrono::seconds{10};
  /// A channel survives a shorter outage than this. It fails soon after one has lasted this long.
  std::chrono::nanoseconds host_timeout = std::chrono::seconds{10};
  /// How long a cancel lets a begun transfer run before the channel aborts.
  std::chrono::nanoseconds cancel_grace = std::chrono::milliseconds{200};
  /// The longest that a wait polls before it sleeps. It polls for less while that does not pay.
  std::chrono::nanoseconds max_spin = std::chrono::milliseconds{1};
  /// Memory, per channel, for small messages that arrive before their receive.
  std::size_t max_unread_bytes = std::size_t{4} << 20;
  /// How many of a peer's sends may wait for a receive, together with its reads and writes in progress.
  std::uint32_t max_announcements = 65536;
  TcpOptions tcp{};
  RdmaOptions rdma{};
  DpdkOptions dpdk{};
  ScheduleOptions schedule{};
  GpuOptions gpu{};
  /// The file to which the node writes a Chrome trace. Empty: the one that HEADRACE_TRACE names, if any.
  std::string trace_file{};
  /// Lets a channel with one rail replace it and go on, as one with several does. Either end may ask for it.
  bool reconnect = false;
  /// Past the peer's `max_announcements`, a request waits, with all later ones of its channel, and does not
  /// fail.
  bool wait_at_max_announcements = false;
  /// An NCCL topology file that says where NICs and GPUs are, in place of sysfs. Empty: the one that
  /// HEADRACE_TOPOLOGY names, if any.
  std::string topology_file{};
  FabricOptions fabric{};
};

// NOLINTEND(readability-redundant-member-init)

namespace detail {

inline constexpr std::uint32_t max_tcp_connections = 64;
inline constexpr std::uint8_t max_data_queue_pairs = 4;

inline void check_options(const Options& options) {
  using std::chrono::seconds;
  const auto require = [](bool holds, const char* rule) {
    if (!holds) throw Error{Errc::bad_option, std::string{"Options::"} + rule};
  };
  require(options.handshake_timeout > seconds{0}, "handshake_timeout must be above zero");
  require(options.host_timeout >= seconds{2},
          "host_timeout must be at least 2 s: the kernel probes once a second");
  require(options.cancel_grace >= seconds{0}, "cancel_grace must not be negative");
  require(options.max_spin >= seconds{0}, "max_spin must not be negative");
  require(options.max_announcements > 0, "max_announcements must be at least 1");
  require(options.tcp.connections <= max_tcp_connections, "tcp.connections must be at most 64");
  require(options.rdma.ack_timeout > seconds{0}, "rdma.ack_timeout must be above zero");
  require(options.rdma.retries <= 6, "rdma.retries must be at most 6: some devices take 7 to mean for ever");
  require(options.rdma.data_queue_pairs >= 1 && options.rdma.data_queue_pairs <= max_data_queue_pairs,
          "rdma.data_queue_pairs must be from 1 to 4");
  const DpdkOptions& dpdk = options.dpdk;
  require(dpdk.mtu == 0 || (dpdk.mtu >= 576 && dpdk.mtu <= 16000),
          "dpdk.mtu must be 0, or from 576 to 16000");
  require(dpdk.nodes >= 1 && dpdk.nodes <= 128, "dpdk.nodes must be from 1 to 128");
  require(dpdk.udp_port != 0 && dpdk.udp_port + dpdk.nodes <= 65536,
          "dpdk.udp_port must be above 0, and leave a port for each of dpdk.nodes");
  require(!dpdk.device.empty() || (dpdk.address.empty() && dpdk.gateway.empty()),
          "dpdk.address and dpdk.gateway need a dpdk.device");
  const ScheduleOptions& schedule = options.schedule;
  require(schedule.cpu_budget >= 0 && schedule.cpu_budget <= 1,
          "schedule.cpu_budget must be from 0 to 1, a share of one core");
  require(schedule.rail_timeout >= std::chrono::milliseconds{1} &&
              schedule.rail_timeout <= std::chrono::hours{24},
          "schedule.rail_timeout must be from 1 ms to a day");
  require(schedule.shares.empty() || schedule.mode == ScheduleMode::weighted,
          "schedule.shares needs ScheduleMode::weighted");
  for (const double share : schedule.shares)
    require(share >= 0 && share <= 1e9, "schedule.shares must be from 0 to 1e9");
}

}  // namespace detail
}  // namespace headrace
