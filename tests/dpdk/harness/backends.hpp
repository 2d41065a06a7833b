// Dpdk nodes that any process can make, forked or not.
#pragma once

#include "dpdk/plugin/plugin.hpp"
#include "support/backend.hpp"

namespace test {

// This process's copy, loaded at the first call.
const DpdkPlugin& dpdk_plugin();

// All on memif, until they are given a device.
Backend dpdk_backend();
Backend dpdk_cubic_backend();
Backend dpdk_tcp_backend();

Backend on_port(hr::DpdkOptions port, Backend backend = dpdk_backend());

// What the EAL opens stays until exit, which a test must not take for a leak.
Backend after_first_use(Backend backend);

}  // namespace test
