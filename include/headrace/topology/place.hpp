#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/options.hpp"

// This file is the model of a host's PCI tree. It does no I/O.
namespace headrace::detail {

/// Says where a device is plugged in. A software device has an empty place.
struct PciPlace {
  /// This is written as sysfs does, as in "0000:0c:00.0".
  std::string address;
  std::optional<int> numa_node;
  std::string host_bridge;
  /// These are the addresses of the switches above the device, from the host bridge down.
  std::vector<std::string> switches;

  [[nodiscard]] bool known() const noexcept { return !host_bridge.empty(); }
};

inline bool is_pci_address(std::string_view text) noexcept {
  constexpr std::size_t without_domain = std::string_view{":00:00.0"}.size();
  if (text.size() < 4 + without_domain) return false;
  const std::string_view tail = text.substr(text.size() - without_domain);
  return text.find_first_not_of("0123456789abcdef:.") == std::string_view::npos && tail[0] == ':' &&
         tail[3] == ':' && tail[6] == '.';
}

/// A device whose NUMA node is not known counts as on the other's.
inline PciDistance pci_distance(const PciPlace& one, const PciPlace& other) {
  if (!one.switches.empty() && !other.switches.empty() && one.switches.front() == other.switches.front())
    return one.switches == other.switches ? PciDistance::same_switch : PciDistance::switches;
  if (one.numa_node && other.numa_node && one.numa_node != other.numa_node) return PciDistance::system;
  return one.known() && one.host_bridge == other.host_bridge ? PciDistance::host_bridge
                                                             : PciDistance::numa_node;
}

/// Gives the name of the enumerator.
inline std::string_view name_of(PciDistance distance) noexcept {
  constexpr std::array names{"same_switch", "switches", "host_bridge", "numa_node", "system"};
  return names[static_cast<std::size_t>(distance)];
}

/// Completes "the NIC is ...".
inline std::string_view describe(PciDistance distance) noexcept {
  constexpr std::array words{"on the same PCI switch", "across several PCI switches", "across a host bridge",
                             "across the host bridges of a NUMA node", "on another NUMA node"};
  return words[static_cast<std::size_t>(distance)];
}

/// Holds the firmware's distances between NUMA nodes, where 10 is a node's own memory.
struct NumaDistances {
  /// Nodes of one socket are nearer than this.
  static constexpr int other_socket = 20;

  /// Rows and columns go by the number of the node. It may be empty.
  std::vector<std::vector<int>> table;

  [[nodiscard]] int between(int from, int to) const noexcept {
    const auto row = static_cast<std::size_t>(from);
    const auto column = static_cast<std::size_t>(to);
    if (row < table.size() && column < table[row].size()) return table[row][column];
    return from == to ? 10 : other_socket;
  }
};

}  // namespace headrace::detail
