#pragma once

#include <fcntl.h>
#include <poll.h>

#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "headrace/core/local_socket.hpp"
#include "headrace/transport/dpdk/tx_queue.hpp"

namespace headrace::detail::dpdk {

/// A memif client must present this to its server.
struct MemifKey {
  std::uint64_t secret = 0;
  std::uint64_t id = 0;
};

/// Owns one of DPDK's memif devices, and our end of its control socket. The driver handles that socket on the
/// EAL's thread and takes no lock, so the device is made and closed there too.
class MemifPort {
 public:
  enum class Role : std::uint8_t { server, client };

  /// Throws on failure.
  MemifPort(Role role, const MemifKey& key, std::size_t mtu) {
    const Eal::Lock lock = Eal::lock();
    require_descriptors();
    try {
      open(role, key, mtu);
    } catch (...) {
      close();
      throw;
    }
  }

  MemifPort(const MemifPort&) = delete;
  MemifPort& operator=(const MemifPort&) = delete;

  ~MemifPort() {
    const Eal::Lock lock = Eal::lock();
    close();
  }

  [[nodiscard]] const Port& port() const noexcept { return *port_; }
  [[nodiscard]] TxQueue& tx_queue() noexcept { return *tx_queue_; }
  [[nodiscard]] const Fd& control() const noexcept { return control_; }

  /// Takes back the mbufs that a thread has kept for itself. That thread must not be using the port.
  void flush_cache(unsigned lcore) noexcept {
    if (rte_mempool_cache* const cache = ::rte_mempool_default_cache(pool_, lcore))
      ::rte_mempool_cache_flush(cache, pool_);
  }

 private:
  /// Newer releases of DPDK take at most 127 characters for a device, which leaves this name eleven digits.
  /// It need only be unique, since anyone on the host can list it.
  static Secret make_socket_name() { return {make_secret()[0] % 100'000'000'000, 0}; }

  /// All memif ports share this, under the EAL's lock.
  struct Shared {
    static constexpr const char* process_key = "dpdk::MemifPort 1";

    Secret server_socket = make_socket_name();
    bool has_idle_server = false;
    /// This makes each device's name unique.
    std::uint64_t ports_created = 0;
  };

  /// The EAL's thread makes its epoll set anew whenever a port comes or goes, and aborts if it cannot.
  static void require_descriptors() {
    int missing = 24;
    for (std::size_t above = descriptor_limit(); above != 0 && missing != 0; --above) {
      if (::fcntl(static_cast<int>(above - 1), F_GETFD) < 0) --missing;
    }
    if (missing != 0) throw system_failure("a memif rail needs 24 free descriptors", EMFILE);
  }

  static void probe(const std::string& device) {
    Eal::clear_log();
    if (::rte_eth_dev_count_total() >= RTE_MAX_ETHPORTS) {
      throw Error{Errc::no_transport, "each memif rail is a port, and DPDK allows a process " +
                                          std::to_string(RTE_MAX_ETHPORTS) +
                                          "; name an Options::dpdk.device"};
    }
    require_success(::rte_dev_probe(device.c_str()),
                    "cannot make a memif port (is the package dpdk installed?)");
  }

  void open(Role role, const MemifKey& key, std::size_t mtu) {
    auto& shared = eal_wide<Shared>();
    const bool server = role == Role::server;
    const Secret socket = server ? shared.server_socket : make_socket_name();
    const Fd listener = server ? Fd{} : listen_locally(socket);
    ++shared.ports_created;
    const std::string name = "net_memif_hr" + std::to_string(shared.ports_created);
    const std::string role_arguments =
        std::string{server ? ",role=server" : ",role=client"} + ",socket=" + local_name(socket);
    const std::size_t slot_size = round_up(mtu + sizeof(packet::EthernetHeader), cache_line);
    // A smaller cache would overflow with each burst, and all of the pool would then pass through the CPU's.
    pool_ = create_pool(name, 511, 6 * max_burst, mtu, SOCKET_ID_ANY);
    Eal::run_on_event_thread([&] {
      // The driver leaks its listening socket when the last server goes, so one that is never started stays.
      if (server && !shared.has_idle_server) probe("net_memif_hr0" + role_arguments + ",id=0");
      shared.has_idle_server |= server;
      probe(name + role_arguments + ",id=" + std::to_string(key.id & 0xffffffff) +
            ",secret=" + std::to_string(key.secret) + ",bsize=" + std::to_string(slot_size) +
            ",rsize=" + std::to_string(64 - std::countl_zero(mib / slot_size)));
      Port& port = port_.emplace(find_port(name).value(), mtu);
      port.checksums = packet::ChecksumMode::none;
      port.external_memory = ExternalMemory::copied;
      // The driver carries whatever fits a slot, though it refuses to be told of an MTU above this.
      port.start(pool_, 1, 1500);
    });
    tx_queue_.emplace(*port_, 0, nullptr);
    control_ = server ? dial_driver(socket) : accept_driver(listener);
  }

  /// Connects to the driver, and waits for its hello. The driver aborts the process if a connection has
  /// closed before that is sent, and it queues only two connections.
  static Fd dial_driver(const Secret& socket) {
    Fd control = dial_locally(socket);
    pollfd hello{control.get(), POLLIN, 0};
    while (::poll(&hello, 1, 5000) < 0 && errno == EINTR) {
    }
    return control;
  }

  static Fd accept_driver(const Fd& listener) {
    while (Fd accepted = accept_socket(listener)) {
      ucred credentials{};
      socklen_t size = sizeof credentials;
      if (::getsockopt(accepted.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size) == 0 &&
          credentials.pid == ::getpid())
        return accepted;
    }
    throw system_failure("cannot reach the memif driver");
  }

  void close() noexcept {
    tx_queue_.reset();
    try {
      if (port_) {
        Eal::run_on_event_thread([&] {
          ::rte_eth_dev_stop(port_->id);
          ::rte_eth_dev_close(port_->id);
          ::rte_dev_remove(port_->info.device);
        });
      }
      ::rte_mempool_free(pool_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): with no memory for an alarm, the port stays
    }
  }

  rte_mempool* pool_ = nullptr;
  std::optional<Port> port_;
  std::optional<TxQueue> tx_queue_;
  Fd control_;
};

}  // namespace headrace::detail::dpdk
