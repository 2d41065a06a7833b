#pragma once

#include <array>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/size.hpp"
#include "headrace/seam/nic.hpp"
#include "headrace/topology/nccl_file.hpp"

namespace headrace::detail {

/// Finds where this host's devices are plugged in: in the user's topology file if that lists them, and else
/// in sysfs, whose paths spell out the PCI tree. What cannot be read is not known, and is no error.
class HostTopology {
 public:
  /// With an empty `file`, it takes the one that HEADRACE_TOPOLOGY names, if any. Throws if that is unusable.
  explicit HostTopology(std::string file, std::string sysfs = "/sys")
      : file_{std::move(file)}, sysfs_{std::move(sysfs)} {
    const char* const variable = ::secure_getenv("HEADRACE_TOPOLOGY");
    if (file_.empty() && variable != nullptr) file_ = variable;
    if (file_.empty()) return;
    const std::string subject = "the topology file " + in_quotes(file_);
    const std::optional<std::string> text = read_file(file_);
    if (!text) throw Error{Errc::bad_option, system_failure("cannot read " + subject).what()};
    try {
      listed_ = NcclTopology{*text};
    } catch (const Error& error) {
      throw Error{Errc::bad_option, subject + " " + error.what()};
    }
  }

  /// It is empty if there is none.
  [[nodiscard]] const std::string& file() const noexcept { return file_; }

  [[nodiscard]] PciPlace place_of(const std::string& pci_address) const {
    if (pci_address.empty()) return {};
    if (auto listed = listed_.find(pci_address)) return std::move(*listed);
    PciPlace place = read_place(sysfs_ + "/bus/pci/devices/" + pci_address);
    place.address = pci_address;
    return place;
  }

  /// Only a NIC that has no PCI address is looked up by name, since names may change at a reboot.
  [[nodiscard]] PciPlace place_of(const Nic& nic) const {
    PciPlace place = read_place(nic.sysfs_path);
    return listed_.find(place.known() ? place.address : nic.name).value_or(std::move(place));
  }

  /// The table is empty if the nodes' numbers have gaps, since the kernel's columns then skip those.
  [[nodiscard]] NumaDistances numa_distances() const {
    NumaDistances distances;
    const std::string prefix = sysfs_ + "/devices/system/node/node";
    while (const auto text = read_file(prefix + std::to_string(distances.table.size()) + "/distance")) {
      std::vector<int>& row = distances.table.emplace_back();
      for (const std::string_view word : split(trim(*text), ' '))
        row.push_back(parse_number<int>(word).value_or(NumaDistances::other_socket));
    }
    if (!distances.table.empty() && distances.table.front().size() != distances.table.size()) return {};
    return distances;
  }

 private:
  static constexpr std::size_t max_file_size = 4 * mib;

  /// It sets `errno` when it gives nothing.
  static std::optional<std::string> read_file(const std::string& path) {
    std::FILE* const file = std::fopen(path.c_str(), "re");
    if (file == nullptr) return std::nullopt;
    std::string text;
    std::array<char, 4 * kib> buffer;
    while (text.size() <= max_file_size && std::feof(file) == 0 && std::ferror(file) == 0)
      text.append(buffer.data(), std::fread(buffer.data(), 1, buffer.size(), file));
    const bool whole = std::feof(file) != 0;
    const int error = std::ferror(file) != 0 ? errno : EFBIG;
    std::fclose(file);
    errno = error;
    return whole ? std::optional{std::move(text)} : std::nullopt;
  }

  /// A device's real path has its host bridge, a root port, two ports for each switch, and then the device.
  static PciPlace read_place(const std::string& link) {
    std::array<char, PATH_MAX> real{};
    if (::realpath(link.c_str(), real.data()) == nullptr) return {};
    const std::string_view path = real.data();
    PciPlace place;
    std::vector<std::string_view> functions;
    for (const std::string_view step : split(path, '/')) {
      if (!place.known() && step.starts_with("pci") && step.find(':') != std::string_view::npos)
        place.host_bridge = step.substr(3);
      if (place.known() && is_pci_address(step)) functions.push_back(step);
    }
    if (functions.empty()) return {};
    place.address = functions.back();
    for (std::size_t index = 1; index + 1 < functions.size(); index += 2)
      place.switches.emplace_back(functions[index]);
    const std::string folder{path.substr(0, path.rfind(functions.back()) + functions.back().size())};
    const int node = parse_number<int>(trim(read_file(folder + "/numa_node").value_or(""))).value_or(-1);
    if (node >= 0) place.numa_node = node;
    return place;
  }

  std::string file_;
  std::string sysfs_;
  NcclTopology listed_;
};

}  // namespace headrace::detail
