#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace headrace::detail {

/// A node uses no more NICs than this, over all its transports.
inline constexpr std::size_t max_nics = 32;

/// NICs of different kinds cannot reach each other. The values go on the wire.
enum class LinkKind : std::uint8_t { other, infiniband, roce, iwarp };

/// Says what a NIC is plugged into, which is all that the peer learns of it.
struct NicLink {
  LinkKind kind = LinkKind::other;
  /// This is a hash of the subnet's prefix. NICs of different subnets may still reach each other.
  std::uint32_t subnet = 0;
  /// It is zero if the speed is not known.
  std::uint32_t gbits = 0;
};

/// Describes one port on which a driver can open rails.
struct Nic {
  /// `RailParams::nic` and a rail's `nic` give this name.
  std::string name;
  /// This leads to the NIC's PCI function in sysfs, or to something below that.
  std::string sysfs_path;
  NicLink link;
  /// The user has asked for this NIC by name.
  bool named = false;
};

}  // namespace headrace::detail
