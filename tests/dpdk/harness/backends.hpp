// Dpdk nodes that any process can make, forked or not.
#pragma once

#include "dpdk/plugin/plugin.hpp"
#include "support/backend.hpp"

namespace test {

// Loads a new copy of a shared object, and returns its handle.
void* load_copy(const char* path);

// Returns this process's copy, which is loaded at the first call.
const DpdkPlugin& dpdk_plugin();

// These all run on memif, until they are given a device.
Backend dpdk_backend();
Backend dpdk_cubic_backend();
Backend dpdk_tcp_backend();

Backend on_port(hr::DpdkOptions port, Backend backend = dpdk_backend());

// What the EAL opens stays until exit, which a test must not take for a leak.
Backend after_first_use(Backend backend);

}  // namespace test
