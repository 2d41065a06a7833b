// The doctor's drawing of a host: its NUMA nodes, PCI switches, NICs and GPUs, and which NICs serve what.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include <headrace/channel/progress/node_impl.hpp>
#include <headrace/headrace.hpp>
#include <headrace/topology/drawing.hpp>

namespace bench::doctor {

class HostMap {
 public:
  /// It throws if the topology file is unusable.
  HostMap() : host_{""} {}

  /// Takes the NICs that the node's transports have found.
  void add_nics_of(const headrace::AnyNode& node) {
    const auto found = headrace::detail::Internals::of(node)->nics.all();
    nics_.insert(nics_.end(), found.begin(), found.end());
  }

  /// It starts the CUDA driver, if there is one.
  void add_gpus() {
    headrace::detail::DeviceRuntime* const runtime = headrace::detail::find_device_runtime();
    try {
      while (runtime != nullptr)
        gpus_.push_back(host_.place_of(runtime->pci_address(static_cast<int>(gpus_.size()))));
    } catch (const headrace::Error&) {
      // There is no further GPU. The trial of the first says why, if there is none at all.
      return;
    }
  }

  [[nodiscard]] std::string source() const { return host_.file().empty() ? "sysfs" : host_.file(); }

  /// It is empty if there is no GPU, or the transport has no NIC.
  [[nodiscard]] std::string nic_of_first_gpu(std::string_view transport) const {
    std::vector<PlacedNic> nics = nics_;
    std::erase_if(nics, [&](const PlacedNic& nic) { return nic.transport != transport; });
    if (gpus_.empty() || nics.empty()) return {};
    return best_nics(nics, costs_to_gpu(nics, gpus_.front(), {})).front()->name;
  }

  [[nodiscard]] std::vector<std::string> lines() const {
    const headrace::detail::NumaDistances distances = host_.numa_distances();
    headrace::detail::PciDrawing drawing{distances.table.size()};
    for (const PlacedNic& nic : nics_) drawing.add(nic);
    for (std::size_t gpu = 0; gpu < gpus_.size(); ++gpu) drawing.add(gpus_[gpu], gpu_name(gpu));
    add_interfaces(drawing);
    std::vector<std::string> lines = drawing.lines();
    for (std::size_t gpu = 0; gpu < gpus_.size(); ++gpu) {
      lines.push_back(gpu_name(gpu) + ": " +
                      (nics_.empty() ? "staged through host memory, since there is no RDMA NIC"
                                     : describe_gpu_route(nics_, gpus_[gpu], {})));
    }
    for (std::size_t node = 0; node < distances.table.size() && !nics_.empty(); ++node) {
      const auto costs = costs_to_numa_node(nics_, static_cast<int>(node), distances);
      lines.push_back("memory of NUMA node " + std::to_string(node) + ": by " +
                      names_of(best_nics(nics_, costs)));
    }
    return lines;
  }

 private:
  using PlacedNic = headrace::detail::PlacedNic;
  using PciPlace = headrace::detail::PciPlace;

  static std::string gpu_name(std::size_t index) { return "GPU " + std::to_string(index); }

  /// Adds the kernel's interfaces that are on a PCI device of their own.
  void add_interfaces(headrace::detail::PciDrawing& drawing) const {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator{"/sys/class/net", ignored}) {
      const std::string name = entry.path().filename();
      const PciPlace place = host_.place_of(headrace::detail::Nic{name, entry.path(), {}});
      const auto is_there = [&](const PlacedNic& nic) { return nic.place.address == place.address; };
      if (place.known() && std::ranges::none_of(nics_, is_there)) drawing.add(place, name, "tcp");
    }
  }

  headrace::detail::HostTopology host_;
  std::vector<PlacedNic> nics_;
  std::vector<PciPlace> gpus_;
};

}  // namespace bench::doctor
