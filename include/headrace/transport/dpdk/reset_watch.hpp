#pragma once

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <string>

#include "headrace/transport/dpdk/port.hpp"

namespace headrace::detail::dpdk {

/// Remembers that a port's driver has asked for a reset, as a virtual function's does when its physical
/// function has been reset. The port passes nothing until then. A reset frees the queues, which nodes use
/// with no lock, so it waits until the port is next opened. Any thread may use it.
class ResetWatch {
 public:
  /// Resets the port if that is due, and watches it for good. The caller holds the EAL's lock, and no node
  /// has the port. Throws on failure.
  static void prepare(std::uint16_t port) {
    Eal::clear_log();
    require_success(::rte_eth_dev_callback_register(port, RTE_ETH_EVENT_INTR_RESET, &on_event, &due(port)),
                    "cannot watch the DPDK port");
    // This is cleared first, since the driver may ask again meanwhile.
    if (!due(port).exchange(false)) return;
    const int status = ::rte_eth_dev_reset(port);
    if (status == 0 || status == -ENOTSUP) return;
    due(port) = true;
    throw Eal::failure("cannot reset the DPDK port", -status);
  }

  static bool is_due(const Port& port) { return due(port.id); }

  static std::string explain(const Port& port) {
    return "the driver of " + port.name +
           " has asked for a reset, which it gets once all of its nodes are destroyed and one is made again";
  }

 private:
  struct Table {
    static constexpr const char* process_key = "dpdk::ResetWatch 1";

    std::array<std::atomic<bool>, RTE_MAX_ETHPORTS> due{};
  };

  static std::atomic<bool>& due(std::uint16_t port) { return eal_wide<Table>().due[port]; }

  /// This runs on a thread of DPDK's.
  static int on_event(std::uint16_t /*port*/, rte_eth_event_type /*event*/, void* due,
                      void* /*result*/) noexcept {
    static_cast<std::atomic<bool>*>(due)->store(true);
    return 0;
  }
};

}  // namespace headrace::detail::dpdk
