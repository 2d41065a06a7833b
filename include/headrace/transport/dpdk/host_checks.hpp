#pragma once

#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstddef>
#include <fstream>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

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

/// Returns the paths in a folder whose names start with `prefix`, and none if there is no such folder.
inline std::vector<std::string> paths_in(const std::string& folder, const std::string& prefix = {}) {
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only the expansion of ~ is unsafe
  if (::glob((folder + "/" + prefix + "*").c_str(), 0, nullptr, &found) != 0) return {};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner{&found, &::globfree};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

inline std::size_t free_hugepage_bytes() {
  std::size_t bytes = 0;
  for (const std::string& folder : paths_in("/sys/kernel/mm/hugepages", "hugepages-")) {
    std::size_t pages = 0;
    std::ifstream{folder + "/free_hugepages"} >> pages;
    bytes += pages * std::stoul(folder.substr(folder.rfind('-') + 1)) * kib;
  }
  return bytes;
}

/// Returns the command that reserves 512 MiB more. It counts in pages of the default size, which is 2 MiB on
/// most hosts, but 512 MiB on those with 64 KiB pages.
inline std::string hugepage_remedy(std::istream&& meminfo = std::ifstream{"/proc/meminfo"}) {
  std::size_t reserved = 0;
  std::size_t page_kib = 2 * kib;
  for (std::string word; meminfo >> word;) {
    if (word == "HugePages_Total:") meminfo >> reserved;
    if (word == "Hugepagesize:") meminfo >> page_kib;
  }
  const std::size_t more = std::max<std::size_t>(512 * kib / std::max<std::size_t>(page_kib, 1), 1);
  return "`sysctl vm.nr_hugepages=" + std::to_string(reserved + more) + "`";
}

inline void require_hugepages(std::size_t need) {
  const std::size_t free = free_hugepage_bytes();
  if (free >= need) return;
  throw Error{system_code(ENOMEM), "DPDK needs " + format_size(need) + " of hugepages, and " +
                                       format_size(free) + " are free; reserve more with " +
                                       hugepage_remedy()};
}

/// Knows the kernel's network interfaces, as they were when it was made.
class KernelInterfaces {
 public:
  /// Throws on failure.
  KernelInterfaces() {
    ifaddrs* first = nullptr;
    if (::getifaddrs(&first) != 0) throw system_failure("cannot list this host's addresses");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list{first, &::freeifaddrs};
    for (const ifaddrs* at = first; at != nullptr; at = at->ifa_next) {
      // An address may have a label, as in "eth0:1".
      const std::string_view label = at->ifa_name;
      const std::string name{label.substr(0, label.find(':'))};
      if ((at->ifa_flags & IFF_UP) != 0) up_.insert(name);
      if (at->ifa_addr != nullptr && shows_use(*at->ifa_addr)) addressed_.insert(name);
    }
  }

  /// Says how the kernel uses the interface that has this folder in sysfs. The result is empty if it does
  /// not.
  [[nodiscard]] std::string use_of(const std::string& folder) const {
    const std::string name = folder.substr(folder.rfind('/') + 1);
    if (addressed_.contains(name)) return name + ", which has an address of the kernel's";
    // A bridge, a bond, a VLAN and Azure's synthetic interface each leave such a link.
    const std::string prefix = "upper_";
    for (const std::string& link : paths_in(folder, prefix)) {
      const std::string upper = link.substr(link.rfind('/') + 1 + prefix.size());
      // Open vSwitch's interface is down while it is in use, and DPDK itself brings a member up.
      if (up_.contains(name) || up_.contains(upper))
        return (name + ", which carries the kernel's ").append(upper);
    }
    return {};
  }

 private:
  /// Every interface that is up has a link-local IPv6 address.
  static bool shows_use(const sockaddr& address) noexcept {
    if (address.sa_family != AF_INET6) return address.sa_family == AF_INET;
    return !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
  }

  std::set<std::string> up_;
  std::set<std::string> addressed_;
};

/// DPDK shares such a NIC with the kernel, but a started port takes all of the interface's traffic.
inline void require_unused_by_kernel(const std::string& address, const std::string& folder) {
  const KernelInterfaces interfaces;
  for (const std::string& interface : paths_in(folder + "/net")) {
    const std::string use = interfaces.use_of(interface);
    if (use.empty()) continue;
    throw Error{
        system_code(EBUSY),
        (address + " is ").append(use) +
            ", and DPDK would take its traffic; name a virtual function that the kernel does not use"};
  }
}

/// A sub-function, such as "mlx5_core.sf.2", is on the auxiliary bus, and is always shared with the kernel.
inline void require_unused_sub_function(const std::string& name) {
  if (!name.empty()) require_unused_by_kernel(name, "/sys/bus/auxiliary/devices/" + name);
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
