#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string_view>

#include "headrace/schedule/nic_costs.hpp"
#include "headrace/seam/nic.hpp"
#include "headrace/topology/place.hpp"

// This file decides which NICs should serve a piece of memory. It does no I/O.
namespace headrace::detail {

static_assert(2 * max_nics <= 8 * sizeof(NicCosts));

struct PlacedNic : Nic {
  std::string_view transport;
  PciPlace place;
};

/// Gives the greatest distance over which a NIC reaches a GPU's memory by itself. Many processors pass
/// traffic between devices slowly, so by default it must stay within the switches, as in NCCL. But a virtual
/// machine may hide those, and a GPU that shows none must not lose the NIC that is in truth beside it.
inline PciDistance direct_limit(const PciPlace& gpu, std::optional<PciDistance> chosen) noexcept {
  return chosen.value_or(gpu.switches.empty() ? PciDistance::numa_node : PciDistance::switches);
}

/// Where either place is not known, nothing is staged.
inline bool must_stage(const PciPlace& gpu, const PciPlace& nic, std::optional<PciDistance> chosen) {
  return gpu.known() && nic.known() && pci_distance(gpu, nic) > direct_limit(gpu, chosen);
}

/// Says how one NIC lies to some memory.
struct NicReach {
  int distance = 0;
  bool same_socket = true;
  bool staged = false;
};

/// A NIC with under half the speed of the fastest is never the nearest. Otherwise a management port would
/// carry all the traffic of its NUMA node.
template <class ReachOf>
NicCosts rank_nics(std::span<const PlacedNic> nics, ReachOf reach_of) {
  std::uint32_t fastest = 0;
  for (const PlacedNic& nic : nics) fastest = std::max(fastest, nic.link.gbits);
  const auto slow = [&](const PlacedNic& nic) { return nic.link.gbits != 0 && 2 * nic.link.gbits < fastest; };
  int least = std::numeric_limits<int>::max();
  for (const PlacedNic& nic : nics) {
    if (!slow(nic)) least = std::min(least, reach_of(nic).distance);
  }
  const auto cost_of = [&](const PlacedNic& nic) {
    const NicReach reach = reach_of(nic);
    if (reach.staged) return NicCost::staged;
    if (slow(nic)) return NicCost::far;
    if (reach.distance == least) return NicCost::nearest;
    return reach.same_socket ? NicCost::near : NicCost::far;
  };
  NicCosts costs;
  for (std::size_t index = 0; index < nics.size(); ++index) costs.set(index, cost_of(nics[index]));
  return costs;
}

inline NicCosts costs_to_gpu(std::span<const PlacedNic> nics, const PciPlace& gpu,
                             std::optional<PciDistance> limit) {
  return rank_nics(nics, [&](const PlacedNic& nic) {
    const PciDistance distance = pci_distance(gpu, nic.place);
    return NicReach{static_cast<int>(distance), distance != PciDistance::system,
                    must_stage(gpu, nic.place, limit)};
  });
}

inline NicCosts costs_to_numa_node(std::span<const PlacedNic> nics, int node,
                                   const NumaDistances& distances) {
  return rank_nics(nics, [&](const PlacedNic& nic) {
    const int distance = distances.between(node, nic.place.numa_node.value_or(node));
    return NicReach{distance, distance < NumaDistances::other_socket, false};
  });
}

}  // namespace headrace::detail
