#pragma once

#include <ifaddrs.h>
#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "headrace/core/limits.hpp"
#include "headrace/seam/nic.hpp"
#include "headrace/transport/rdma/port.hpp"

// This file describes a port to the channel, which pairs NICs and chooses among them.
namespace headrace::detail::rdma {

/// It is zero for a code that is not known here.
inline std::uint32_t gbits_of(const ibv_port_attr& port) noexcept {
  const auto by_bit = [](unsigned code, std::initializer_list<std::uint32_t> values) {
    const auto bit = static_cast<std::size_t>(std::countr_zero(code));
    return bit < values.size() ? values.begin()[bit] : 0;
  };
  const std::uint32_t lanes = by_bit(port.active_width, {1, 4, 8, 12, 2});
  // These are SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR, in Mbit/s.
  return lanes * by_bit(port.active_speed, {2500, 5000, 10'000, 10'000, 14'000, 25'000, 50'000, 100'000}) /
         1000;
}

/// Gives the mask of the interface that has this GID as its address, or else the usual one of its kind.
inline Gid netmask_of(const Gid& gid, const ifaddrs* interfaces) noexcept {
  for (const ifaddrs* at = interfaces; at != nullptr; at = at->ifa_next) {
    if (at->ifa_addr == nullptr || at->ifa_netmask == nullptr) continue;
    const SocketAddress address{at->ifa_addr};
    if (address && gid_of(address) == gid) return gid_of(SocketAddress{at->ifa_netmask});
  }
  Gid mask{};
  std::fill_n(mask.begin(), is_ipv4(gid) ? 15 : 8, 0xff);
  return mask;
}

/// This is FNV-1a, since both ends must get the same value, whatever their standard libraries.
inline std::uint32_t subnet_of(const Gid& gid, const ifaddrs* interfaces) noexcept {
  const Gid mask = netmask_of(gid, interfaces);
  std::uint32_t hash = 2166136261;
  for (std::size_t index = 0; index < gid.size(); ++index)
    hash = (hash ^ static_cast<std::uint32_t>(gid[index] & mask[index])) * 16777619;
  return hash;
}

inline Nic nic_of(const Port& port, const ifaddrs* interfaces, bool named) {
  const LinkKind kind = port.address.protocol == Protocol::infiniband ? LinkKind::infiniband : LinkKind::roce;
  return {port.nic,
          std::string{port.device->context()->device->ibdev_path} + "/device",
          {kind, subnet_of(port.address.gid, interfaces), gbits_of(port.attributes)},
          named};
}

/// The kernel gives that namespace a fixed inode number.
inline bool is_in_first_user_namespace() noexcept {
  constexpr ino_t first_namespace = 0xeffffffd;
  struct stat status{};
  return ::stat("/proc/self/ns/user", &status) != 0 || status.st_ino == first_namespace;
}

/// The memlock limit does not bind such a process. It does bind the root of a rootless container.
inline bool may_lock_any_memory() noexcept {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return ::syscall(SYS_capget, &header, sets.data()) == 0 && (sets[0].effective & 1U << CAP_IPC_LOCK) != 0 &&
         is_in_first_user_namespace();
}

/// Rails that nobody asked for leave half of the memlock limit to the program's buffers and other channels.
inline bool can_pin_for_another_nic() noexcept {
  constexpr std::size_t rail_with_staging = 2 * mib;
  const std::size_t limit = resource_limit(RLIMIT_MEMLOCK);
  return limit == no_limit || may_lock_any_memory() ||
         process_bytes("VmPin:") + rail_with_staging <= limit / 2;
}

}  // namespace headrace::detail::rdma
