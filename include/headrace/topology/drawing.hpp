#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/text.hpp"
#include "headrace/topology/choice.hpp"

// This file puts a topology into text, for the doctor. It does no I/O.
namespace headrace::detail {

/// Draws devices below their NUMA nodes, host bridges and switches.
class PciDrawing {
 public:
  /// The first `numa_nodes` are drawn even if they have no device.
  explicit PciDrawing(std::size_t numa_nodes) : has_one_node_{numa_nodes == 1} {
    for (std::size_t node = 0; node < numa_nodes; ++node) root_.child("NUMA node " + std::to_string(node));
  }

  void add(const PciPlace& place, const std::string& name, const std::string& remark = {}) {
    Branch* branch = &root_.child(top_label_of(place));
    // A topology file has no host bridges.
    if (place.known() && !is_pci_address(place.host_bridge))
      branch = &branch->child("host bridge " + place.host_bridge);
    for (const std::string& address : place.switches) branch = &branch->child("switch " + address);
    std::string label = name;
    if (!place.address.empty()) label += " at " + place.address;
    if (!remark.empty()) label += ": " + remark;
    branch->child(label);
  }

  void add(const PlacedNic& nic) {
    constexpr std::array kinds{"", " on InfiniBand", " on RoCE", " on iWARP"};
    std::string remark = std::string{nic.transport} + kinds.at(static_cast<std::size_t>(nic.link.kind));
    if (nic.link.gbits != 0) append_item(remark, std::to_string(nic.link.gbits) + " Gbit/s");
    add(nic.place, nic.name, remark);
  }

  [[nodiscard]] std::vector<std::string> lines() const {
    std::vector<std::string> lines;
    for (const Branch& top : root_.children) {
      lines.push_back(top.label);
      top.draw_children("", lines);
    }
    return lines;
  }

 private:
  struct Branch {
    std::string label;
    /// They are in the order of their labels.
    std::vector<Branch> children;

    /// Finds or adds it.
    Branch& child(const std::string& named) {
      const auto at = std::ranges::lower_bound(children, named, {}, &Branch::label);
      return at != children.end() && at->label == named ? *at : *children.insert(at, {named, {}});
    }

    void draw_children(const std::string& margin, std::vector<std::string>& lines) const {
      for (const Branch& below : children) {
        const bool last = &below == &children.back();
        lines.push_back(margin + (last ? "`- " : "|- ") + below.label);
        below.draw_children(margin + (last ? "   " : "|  "), lines);
      }
    }
  };

  /// The firmware of a host with one node often gives its devices none.
  [[nodiscard]] std::string top_label_of(const PciPlace& place) const {
    if (!place.known()) return "no PCI place";
    if (!place.numa_node && !has_one_node_) return "no NUMA node";
    return "NUMA node " + std::to_string(place.numa_node.value_or(0));
  }

  bool has_one_node_;
  Branch root_;
};

/// Gives the NICs that a transfer with these costs would take, if each had a rail.
inline std::vector<const PlacedNic*> best_nics(std::span<const PlacedNic> nics, NicCosts costs) {
  NicCost least = NicCost::staged;
  for (std::size_t index = 0; index < nics.size(); ++index) least = std::min(least, costs.of(index));
  std::vector<const PlacedNic*> best;
  for (std::size_t index = 0; index < nics.size(); ++index) {
    if (costs.of(index) == least) best.push_back(&nics[index]);
  }
  return best;
}

inline std::string names_of(std::span<const PlacedNic* const> nics) {
  std::string names;
  for (const PlacedNic* const nic : nics) append_item(names, nic->name);
  return names;
}

/// Says which NICs serve a GPU, and by which route. There must be a NIC.
inline std::string describe_gpu_route(std::span<const PlacedNic> nics, const PciPlace& gpu,
                                      std::optional<PciDistance> limit) {
  const std::vector<const PlacedNic*> best = best_nics(nics, costs_to_gpu(nics, gpu, limit));
  const auto distance_of = [&](const PlacedNic* nic) { return pci_distance(gpu, nic->place); };
  const PlacedNic* const nearest = std::ranges::min(best, {}, distance_of);
  const std::string distance{describe(distance_of(nearest))};
  if (must_stage(gpu, nearest->place, limit))
    return "staged through host memory, since the nearest NIC, " + nearest->name + ", is " + distance;
  return "direct by " + names_of(best) + ", " +
         (gpu.known() && nearest->place.known() ? distance : "at a distance that is not known");
}

}  // namespace headrace::detail
