#pragma once

#include <net/if.h>
#include <sys/ioctl.h>

#include <cstddef>
#include <optional>

#include "headrace/core/socket.hpp"

namespace headrace::detail {

/// It gives nothing if no network interface has this index. It may throw.
inline std::optional<std::size_t> interface_mtu(unsigned index) {
  ifreq request{};
  if (::if_indextoname(index, request.ifr_name) == nullptr) return std::nullopt;
  if (::ioctl(open_socket(AF_UNIX, SOCK_DGRAM).get(), SIOCGIFMTU, &request) != 0) return std::nullopt;
  return static_cast<std::size_t>(request.ifr_mtu);
}

}  // namespace headrace::detail
