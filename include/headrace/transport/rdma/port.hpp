#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "headrace/core/address.hpp"
#include "headrace/core/interface.hpp"
#include "headrace/transport/rdma/device.hpp"
#include "headrace/transport/rdma/handshake.hpp"

namespace headrace::detail::rdma {

inline constexpr Gid ipv4_prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

inline bool is_ipv4(const Gid& gid) noexcept { return std::memcmp(gid.data(), ipv4_prefix.data(), 12) == 0; }

inline bool is_link_local(const Gid& gid) noexcept { return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80; }

inline Gid gid_of(const SocketAddress& address) noexcept {
  Gid gid = ipv4_prefix;
  if (address.family() == AF_INET6) {
    std::memcpy(gid.data(), &reinterpret_cast<const sockaddr_in6*>(address.get())->sin6_addr, gid.size());
  } else {
    std::memcpy(&gid[12], &reinterpret_cast<const sockaddr_in*>(address.get())->sin_addr, 4);
  }
  return gid;
}

inline std::string text_of(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
  return text.data();
}

inline std::string describe(const PortAddress& address) {
  constexpr std::array names{"InfiniBand", "RoCE v2", "RoCE v1", "iWARP"};
  return names.at(static_cast<std::size_t>(address.protocol)) + std::string{" with GID "} +
         text_of(address.gid);
}

/// Says where a rail leaves this host: the device, its port, and the port's GID.
struct Port {
  std::shared_ptr<Device> device;
  std::uint8_t number = 1;
  /// The channel knows the port by this name. It is the device's, with the number if that has several ports.
  std::string nic;
  std::uint8_t gid_index = 0;
  std::uint16_t pkey_index = 0;
  /// This is the index of its network interface, if it has one.
  std::uint32_t interface = 0;
  /// The port was like this when it was found.
  ibv_port_attr attributes{};
  PortAddress address;
  /// Only an iWARP port has this.
  SocketAddress ip;

  static Port of_gid(std::shared_ptr<Device> device, const ibv_gid_entry& entry) {
    Port port = of_number(std::move(device), static_cast<std::uint8_t>(entry.port_num));
    port.gid_index = static_cast<std::uint8_t>(entry.gid_index);
    port.interface = entry.ndev_ifindex;
    std::ranges::copy(entry.gid.raw, port.address.gid.begin());
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) port.address.protocol = Protocol::roce_v1;
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) port.address.protocol = Protocol::roce_v2;
    port.address.needs_grh =
        entry.gid_type != IBV_GID_TYPE_IB || (port.attributes.flags & IBV_QPF_GRH_REQUIRED) != 0;
    if (entry.gid_type != IBV_GID_TYPE_IB) port.fit_mtu_to_interface();
    return port;
  }

  static Port of_ip(std::shared_ptr<Device> device, std::uint8_t number, const SocketAddress& ip,
                    std::uint32_t interface) {
    Port port = of_number(std::move(device), number);
    port.address.gid = gid_of(ip);
    port.address.protocol = Protocol::iwarp;
    port.interface = interface;
    port.ip = ip;
    return port;
  }

  [[nodiscard]] bool active() const noexcept { return attributes.state == IBV_PORT_ACTIVE; }
  [[nodiscard]] std::string name() const { return device->name() + " port " + std::to_string(number); }
  [[nodiscard]] std::string description() const { return name() + ", GID " + text_of(address.gid); }

 private:
  /// A GID may be on a VLAN whose MTU is less than the port's, and irdma's ports leave no room for headers.
  void fit_mtu_to_interface() {
    constexpr std::size_t roce_headers = 96;
    const auto most = interface_mtu(interface);
    while (most && address.mtu > IBV_MTU_256 && (std::size_t{128} << address.mtu) + roce_headers > *most)
      --address.mtu;
  }

  static Port of_number(std::shared_ptr<Device> device, std::uint8_t number) {
    Port port;
    port.attributes = device->port(number);
    port.nic = device->name() + (device->limits().phys_port_cnt > 1 ? ":" + std::to_string(number) : "");
    port.device = std::move(device);
    port.number = number;
    port.address.lid = port.attributes.lid;
    port.address.mtu = static_cast<std::uint8_t>(std::max(port.attributes.active_mtu, IBV_MTU_256));
    return port;
  }
};

}  // namespace headrace::detail::rdma
