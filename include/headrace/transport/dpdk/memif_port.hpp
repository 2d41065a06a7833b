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
#include "headrace/transport/dpdk/transmitter.hpp"

namespace headrace::detail::dpdk {

/// What a memif client must say to its server.
struct MemifKey {
  std::uint64_t secret = 0;
  std::uint64_t id = 0;
};

/// One of DPDK's memif devices, and our end of its control socket. The driver handles that socket on the
/// EAL's thread and takes no lock, so the device is made and closed there too.
class MemifPort {
 public:
  enum class Role : std::uint8_t { server, client };

  /// Throws.
  MemifPort(Role role, const MemifKey& key, std::size_t mtu) {
    const Eal::Lock held = Eal::lock();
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
    const Eal::Lock held = Eal::lock();
    close();
  }

  [[nodiscard]] const Port& port() const noexcept { return *port_; }
  [[nodiscard]] Transmitter& transmitter() noexcept { return *transmitter_; }
  [[nodiscard]] const Fd& control() const noexcept { return control_; }

 private:
  struct Process {
    Secret server_socket = make_secret();
    bool anchored = false;
    std::uint64_t made = 0;
  };

  static Process& process() {
    static Process only;
    return only;
  }

  /// The EAL's thread makes its epoll set anew whenever a port comes or goes, and aborts if it cannot.
  static void require_descriptors() {
    int missing = 24;
    for (std::size_t above = descriptor_limit(); above != 0 && missing != 0; --above) {
      if (::fcntl(static_cast<int>(above - 1), F_GETFD) < 0) --missing;
    }
    if (missing != 0) throw system_failure("a memif rail needs 24 free descriptors", EMFILE);
  }

  static void probe(const std::string& device) {
    Eal::forget_log();
    if (::rte_eth_dev_count_total() >= RTE_MAX_ETHPORTS) {
      throw Error{Errc::no_transport, "each memif rail is a port, and DPDK allows a process " +
                                          std::to_string(RTE_MAX_ETHPORTS) +
                                          "; name an Options::dpdk.device"};
    }
    require_success(::rte_dev_probe(device.c_str()),
                    "cannot make a memif port (is the package dpdk installed?)");
  }

  void open(Role role, const MemifKey& key, std::size_t mtu) {
    Process& shared = process();
    const bool server = role == Role::server;
    const Secret socket = server ? shared.server_socket : make_secret();
    const Fd listener = server ? Fd{} : listen_locally(socket);
    const std::string name = "net_memif_hr" + std::to_string(++shared.made);
    const std::string where =
        std::string{server ? ",role=server" : ",role=client"} + ",socket=" + local_name(socket);
    const std::size_t slot = round_up(mtu + sizeof(packet::EthernetHeader), cache_line);
    pool_ = create_pool(name, 511, mtu);
    Eal::on_event_thread([&] {
      // The driver leaks its listening socket when the last server goes, so one that is never started stays.
      if (server && !shared.anchored) probe("net_memif_hr0" + where + ",id=0");
      shared.anchored |= server;
      probe(name + where + ",id=" + std::to_string(key.id & 0xffffffff) +
            ",secret=" + std::to_string(key.secret) + ",bsize=" + std::to_string(slot) +
            ",rsize=" + std::to_string(64 - std::countl_zero(mib / slot)));
      Port& port = port_.emplace(find_port(name).value(), mtu);
      port.sums = packet::Sums::none;
      port.outside = Outside::copied;
      // It carries whatever fits a slot, though it admits to no more than this.
      port.start(pool_, 1, 1500);
    });
    transmitter_.emplace(*port_, 0, nullptr);
    control_ = server ? dial_own(socket) : accept_own(listener);
  }

  /// Waits for the driver's greeting. It aborts the process if a caller has gone before it is greeted, and it
  /// queues only two.
  static Fd dial_own(const Secret& socket) {
    Fd control = dial_locally(socket);
    pollfd greeting{control.get(), POLLIN, 0};
    while (::poll(&greeting, 1, 5000) < 0 && errno == EINTR) {
    }
    return control;
  }

  static Fd accept_own(const Fd& listener) {
    while (Fd caller = accept_socket(listener)) {
      ucred who{};
      socklen_t size = sizeof who;
      if (::getsockopt(caller.get(), SOL_SOCKET, SO_PEERCRED, &who, &size) == 0 && who.pid == ::getpid())
        return caller;
    }
    throw system_failure("cannot reach the memif driver");
  }

  void close() noexcept {
    transmitter_.reset();
    try {
      if (port_) {
        Eal::on_event_thread([&] {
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
  std::optional<Transmitter> transmitter_;
  Fd control_;
};

}  // namespace headrace::detail::dpdk
