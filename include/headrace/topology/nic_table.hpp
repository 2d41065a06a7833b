#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "headrace/topology/choice.hpp"
#include "headrace/topology/host.hpp"
#include "headrace/topology/numa_node.hpp"
#include "headrace/topology/pairing.hpp"

namespace headrace::detail {

/// Holds a node's NICs, and how well each serves each GPU and NUMA node that has been asked about. The list
/// is fixed once the node has been made, since peers know NICs by their indices. The node's thread uses it.
class NicTable {
 public:
  /// The options must outlive this. Throws if the topology file is unusable.
  explicit NicTable(const Options& options, std::string sysfs = "/sys")
      : options_{options}, host_{options.topology_file, std::move(sysfs)} {}

  /// Takes as many as there is room for. The name of the transport must outlive this.
  void add(std::string_view transport, std::vector<Nic> found) {
    if (found.empty()) return;
    std::vector<PlacedNic> placed;
    for (Nic& nic : found) {
      PciPlace place = host_.place_of(nic);
      placed.push_back({std::move(nic), transport, std::move(place)});
    }
    // Names follow the order in which the kernel happened to probe, and so may differ between like hosts.
    std::ranges::sort(placed, {}, [](const PlacedNic& nic) { return std::tie(nic.place.address, nic.name); });
    placed.resize(std::min(placed.size(), max_nics - nics_.size()));
    for (PlacedNic& nic : placed) {
      listed_.push_back({std::string{transport}, nic.link});
      nics_.push_back(std::move(nic));
      spans_numa_nodes_ |= nics_.back().place.numa_node != nics_.front().place.numa_node;
    }
    if (spans_numa_nodes_) numa_distances_ = host_.numa_distances();
  }

  [[nodiscard]] std::span<const PlacedNic> all() const noexcept { return nics_; }
  [[nodiscard]] NicList listed() const noexcept { return listed_; }
  [[nodiscard]] const HostTopology& host() const noexcept { return host_; }

  [[nodiscard]] std::optional<std::uint8_t> find(std::string_view transport, std::string_view name) const {
    const auto found = std::ranges::find_if(
        nics_, [&](const PlacedNic& nic) { return nic.transport == transport && nic.name == name; });
    if (found == nics_.end()) return std::nullopt;
    return static_cast<std::uint8_t>(found - nics_.begin());
  }

  NicCosts costs_to(const Piece& piece) {
    if (piece.device() != nullptr && options_.gpu.direct_rdma) return gpu_of(piece).costs;
    if (!spans_numa_nodes_) return {};
    const std::optional<int> node =
        piece.device() != nullptr ? gpu_of(piece).place.numa_node : numa_node_of(piece);
    if (!node) return {};
    const auto [known, added] = numa_costs_.try_emplace(*node);
    if (added) known->second = costs_to_numa_node(nics_, *node, numa_distances_);
    return known->second;
  }

  /// It is empty unless the NIC is too far from the piece's GPU. The text lives as long as the table.
  std::string_view why_staged(std::size_t nic, const Piece& on_device) {
    return gpu_of(on_device).why_staged[nic];
  }

 private:
  struct Gpu {
    PciPlace place;
    NicCosts costs;
    /// This has an entry for each NIC.
    std::vector<std::string> why_staged;
  };

  const Gpu& gpu_of(const Piece& on_device) {
    const int device = on_device.region()->memory().cuda_device().value_or(0);
    const auto known = gpus_.find(device);
    return known != gpus_.end() ? known->second : add_gpu(device);
  }

  [[gnu::noinline]] const Gpu& add_gpu(int device) {
    const std::optional<PciDistance> limit = options_.gpu.max_nic_distance;
    Gpu gpu;
    gpu.place = host_.place_of(require_device_runtime().pci_address(device));
    gpu.costs = costs_to_gpu(nics_, gpu.place, limit);
    for (const PlacedNic& nic : nics_) {
      std::string& why = gpu.why_staged.emplace_back();
      if (!must_stage(gpu.place, nic.place, limit)) continue;
      const PciDistance distance = pci_distance(gpu.place, nic.place);
      why.append(nic.name).append(" is too far from GPU ").append(std::to_string(device)).append(", ");
      why.append(describe(distance)).append("; to allow that, set Options::gpu.max_nic_distance to ");
      why.append(name_of(distance));
    }
    return gpus_.emplace(device, std::move(gpu)).first->second;
  }

  const Options& options_;
  HostTopology host_;
  std::vector<PlacedNic> nics_;
  std::vector<ListedNic> listed_;
  /// Unless this holds, nothing is gained by finding the NUMA node of host memory.
  bool spans_numa_nodes_ = false;
  NumaDistances numa_distances_;
  std::map<int, NicCosts> numa_costs_;
  std::map<int, Gpu> gpus_;
};

}  // namespace headrace::detail
