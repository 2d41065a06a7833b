#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/address.hpp"

// A worker names its siblings by how far their ports are from its own, modulo 65,536. That holds for each of
// its rails, and also where a range of ports is forwarded to another.
namespace headrace::detail::feed {

using PortOffsets = std::vector<std::uint16_t>;

/// The worker listens at `address`. Its own port is left out.
inline PortOffsets sibling_offsets(std::string_view address, std::span<const std::uint16_t> ports) {
  const std::uint16_t own = parse_endpoints(address).front().port;
  PortOffsets offsets;
  for (const std::uint16_t port : ports) {
    if (port != own) offsets.push_back(static_cast<std::uint16_t>(port - own));
  }
  return offsets;
}

/// The loader dialled the worker at `address`.
inline std::string sibling_address(std::string_view address, std::uint16_t offset) {
  std::string rails;
  for (Endpoint rail : parse_endpoints(address)) {
    rail.port = static_cast<std::uint16_t>(rail.port + offset);
    append_item(rails, rail.text(), ",");
  }
  return rails;
}

}  // namespace headrace::detail::feed
