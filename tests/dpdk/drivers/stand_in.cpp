#include "dpdk/drivers/stand_in.hpp"

#include <rte_dev.h>
#include <rte_ethdev.h>
#include <sched.h>

#include <cstring>
#include <headrace/transport/dpdk/eal.hpp>

// With --wrap=NAME, the linker sends calls of NAME to __wrap_NAME, and those of __real_NAME to NAME.
namespace test::wrapped {

decltype(rte_dev_probe) real_probe asm("__real_rte_dev_probe");
decltype(rte_eth_dev_info_get) real_info_get asm("__real_rte_eth_dev_info_get");
decltype(rte_eth_dev_start) real_start asm("__real_rte_eth_dev_start");
decltype(rte_pktmbuf_pool_create) real_pool_create asm("__real_rte_pktmbuf_pool_create");

const char* device_name(const rte_device* device) asm("__wrap_rte_dev_name");
int probe(const char* device) asm("__wrap_rte_dev_probe");
rte_iova_mode iova_mode() asm("__wrap_rte_eal_iova_mode");
int info_get(std::uint16_t port, rte_eth_dev_info* info) asm("__wrap_rte_eth_dev_info_get");
int socket_id(std::uint16_t port) asm("__wrap_rte_eth_dev_socket_id");
int set_mtu(std::uint16_t port, std::uint16_t mtu) asm("__wrap_rte_eth_dev_set_mtu");
int start(std::uint16_t port) asm("__wrap_rte_eth_dev_start");
int reset(std::uint16_t port) asm("__wrap_rte_eth_dev_reset");
int callback_register(std::uint16_t port, rte_eth_event_type event, rte_eth_dev_cb_fn callback,
                      void* argument) asm("__wrap_rte_eth_dev_callback_register");
rte_mempool* pool_create(const char* name, unsigned count, unsigned cached, std::uint16_t private_size,
                         std::uint16_t room, int socket) asm("__wrap_rte_pktmbuf_pool_create");

namespace {

rte_eth_dev_cb_fn reset_callback = nullptr;
void* reset_argument = nullptr;

}  // namespace

// The port keeps its own name, as those of mana and idpf do.
const char* device_name(const rte_device* /*device*/) { return StandInNic::address; }

// DPDK 24.11 has this limit, and 22.11 has none.
int probe(const char* device) { return std::strlen(device) >= 128 ? -E2BIG : real_probe(device); }

rte_iova_mode iova_mode() { return stand_in_nic().has_iommu ? RTE_IOVA_VA : RTE_IOVA_PA; }

int info_get(std::uint16_t port, rte_eth_dev_info* info) {
  const int status = real_info_get(port, info);
  info->driver_name = stand_in_nic().driver;
  info->if_index = stand_in_nic().interface_index;
  info->max_mtu = stand_in_nic().max_mtu;
  info->max_rx_pktlen = stand_in_nic().max_mtu + stand_in_nic().frame_overhead;
  return status;
}

int socket_id(std::uint16_t /*port*/) { return stand_in_nic().numa_node; }

int set_mtu(std::uint16_t /*port*/, std::uint16_t mtu) {
  stand_in_nic().calls.push_back("mtu " + std::to_string(mtu));
  return stand_in_nic().set_mtu_status;
}

int start(std::uint16_t port) {
  stand_in_nic().calls.emplace_back("start");
  return real_start(port);
}

int reset(std::uint16_t /*port*/) {
  stand_in_nic().calls.emplace_back("reset");
  return stand_in_nic().reset_status;
}

int callback_register(std::uint16_t /*port*/, rte_eth_event_type event, rte_eth_dev_cb_fn callback,
                      void* argument) {
  if (event != RTE_ETH_EVENT_INTR_RESET) return 0;
  reset_callback = callback;
  reset_argument = argument;
  return 0;
}

rte_mempool* pool_create(const char* name, unsigned count, unsigned cached, std::uint16_t private_size,
                         std::uint16_t room, int socket) {
  stand_in_nic().pool_numa_nodes.push_back(socket);
  return real_pool_create(name, count, cached, private_size, room, socket);
}

}  // namespace test::wrapped

namespace test {

StandInNic& stand_in_nic() {
  static StandInNic nic;
  return nic;
}

headrace::DpdkOptions StandInNic::start() {
  headrace::detail::dpdk::Eal::ensure_started(
      {.eal = {"--no-huge", "-m", "256", "--no-shconf", "--no-pci", "--no-telemetry", "--vdev=net_ring0",
               "--lcores=0@" + std::to_string(::sched_getcpu())}});
  return {.device = address, .address = "192.0.2.1/24", .nodes = 1};
}

void StandInNic::ask_for_reset() {
  if (wrapped::reset_callback != nullptr)
    wrapped::reset_callback(0, RTE_ETH_EVENT_INTR_RESET, wrapped::reset_argument, nullptr);
}

}  // namespace test
