#pragma once

#include <glob.h>
#include <ifaddrs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstddef>
#include <fstream>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "headrace/core/error.hpp"
#include "headrace/core/size.hpp"
#include "headrace/core/text.hpp"

// These functions check what a PCI device needs of this host. That is done beforehand, since the EAL gets
// only one try, and prints its failures.
namespace headrace::detail::dpdk {

/// Splits `DpdkOptions::device` into its parts.
struct DeviceName {
  explicit DeviceName(std::string_view option) {
    option = trim(option);
    name = option.substr(0, option.find(','));
    arguments = option.substr(name.size());
    pci = name.find('.') != std::string::npos && name.find(':') != std::string::npos &&
          name.find_first_not_of("0123456789abcdefABCDEF:.") == std::string::npos;
    if (!pci) return;
    for (char& character : name) character = static_cast<char>(std::tolower(character));
    if (std::count(name.begin(), name.end(), ':') == 1) name.insert(0, "0000:");
  }

  [[nodiscard]] std::string text() const { return name + arguments; }

  std::string name;
  std::string arguments;
  bool pci = false;
};

/// Returns the last component of a symbolic link's target, or an empty string.
inline std::string link_target_name(const std::string& path) {
  std::array<char, 512> target{};
  const ssize_t size = ::readlink(path.c_str(), target.data(), target.size());
  const std::string_view text{target.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
  return std::string{text.substr(text.rfind('/') + 1)};
}

inline std::size_t free_hugepage_bytes() {
  glob_t found{};
  std::size_t bytes = 0;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only the expansion of ~ is unsafe
  if (::glob("/sys/kernel/mm/hugepages/hugepages-*kB", 0, nullptr, &found) != 0) return 0;
  for (const std::string folder : std::span{found.gl_pathv, found.gl_pathc}) {
    std::size_t pages = 0;
    std::ifstream{folder + "/free_hugepages"} >> pages;
    bytes += pages * std::stoul(folder.substr(folder.rfind('-') + 1)) * kib;
  }
  ::globfree(&found);
  return bytes;
}

inline void require_hugepages(std::size_t need) {
  const std::size_t free = free_hugepage_bytes();
  if (free >= need) return;
  throw Error{system_code(ENOMEM),
              "DPDK needs " + format_size(need) + " of hugepages, and " + format_size(free) +
                  " are free; reserve more with `sysctl vm.nr_hugepages=" + std::to_string(2 * need / mib) +
                  "`"};
}

/// DPDK shares such a NIC with the kernel, but a started port takes all of the interface's traffic.
inline void require_unused_by_kernel(const std::string& address, const std::string& folder) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw system_failure("cannot list this host's addresses");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list{first, &::freeifaddrs};
  const std::string interfaces = folder + "/net/";
  const ifaddrs* at = first;
  while (at != nullptr && (at->ifa_addr == nullptr || at->ifa_addr->sa_family != AF_INET ||
                           ::access((interfaces + at->ifa_name).c_str(), F_OK) != 0))
    at = at->ifa_next;
  if (at == nullptr) return;
  throw Error{system_code(EBUSY), address + " is " + at->ifa_name +
                                      ", which has an address of the kernel's, and DPDK "
                                      "would take its traffic; name a virtual function of it"};
}

inline void require_pci_device(const std::string& address) {
  const std::string folder = "/sys/bus/pci/devices/" + address;
  if (::access(folder.c_str(), F_OK) != 0)
    throw Error{system_code(ENODEV),
                "there is no PCI device " + address + "; `dpdk-devbind.py -s` lists them"};
  const std::string driver = link_target_name(folder + "/driver");
  if (driver.starts_with("mlx") || driver == "mana") return require_unused_by_kernel(address, folder);
  if (driver.find("uio") != std::string::npos) return;
  if (driver != "vfio-pci") {
    throw Error{system_code(EBUSY), address + " is bound to " + (driver.empty() ? "no driver" : driver) +
                                        "; give it to DPDK with `dpdk-devbind.py -b vfio-pci " + address +
                                        "`"};
  }
  const std::string group = "/dev/vfio/" + link_target_name(folder + "/iommu_group");
  if (::access(group.c_str(), R_OK | W_OK) != 0 && errno == EACCES)
    throw Error{system_code(EACCES), "this user has no permission for " + group + "; grant it with `chown`"};
}

}  // namespace headrace::detail::dpdk
