#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"
#include "headrace/engine/options.hpp"

// This file decides which CPUs an engine's threads run on.
namespace headrace::detail {

using Cpus = std::vector<int>;

inline constexpr unsigned max_engine_threads = 64;

/// It has room for as many CPUs as Linux can have, which one `cpu_set_t` has not.
using CpuMask = std::array<cpu_set_t, 8>;
inline constexpr int max_cpus = 8 * sizeof(CpuMask);

/// Gives the CPUs of the process's first thread, since the caller's may have been placed more narrowly.
inline Cpus allowed_cpus() {
  CpuMask mask{};
  if (::sched_getaffinity(::getpid(), sizeof mask, mask.data()) != 0)
    throw system_failure("cannot read the process's CPUs");
  Cpus cpus;
  for (int cpu = 0; cpu < max_cpus; ++cpu) {
    if (CPU_ISSET_S(static_cast<std::size_t>(cpu), sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

/// With no CPUs, it leaves the calling thread as it is.
inline void run_on(const Cpus& cpus) {
  if (cpus.empty()) return;
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(static_cast<std::size_t>(cpu), sizeof mask, mask.data());
  if (::sched_setaffinity(0, sizeof mask, mask.data()) != 0)
    throw system_failure("cannot place an engine's thread");
}

/// Tells whether a list of the kernel's, such as "0-3,8", has the CPU.
inline bool lists_cpu(std::string_view list, int cpu) {
  return std::ranges::any_of(split_list(list), [&](std::string_view range) {
    const std::size_t dash = range.find('-');
    const auto first = parse_number<int>(range.substr(0, dash));
    const auto last = dash == std::string_view::npos ? first : parse_number<int>(range.substr(dash + 1));
    return first && last && *first <= cpu && cpu <= *last;
  });
}

/// Gives the kernel's list of the CPUs that are local to a network interface or an RDMA device.
inline std::string read_local_cpus(const std::string& device, const std::string& sysfs) {
  const std::string option = "EngineOptions::near: " + in_quotes(device);
  for (const char* const kind : {"/class/net/", "/class/infiniband/"}) {
    const std::string folder = std::string{sysfs}.append(kind).append(device);
    if (device.find('/') != std::string::npos || ::access(folder.c_str(), F_OK) != 0) continue;
    // A virtio device lies one level below its PCI function.
    for (const char* const file : {"/device/local_cpulist", "/device/../local_cpulist"}) {
      if (std::string list; std::ifstream{folder + file} >> list) return list;
    }
    throw Error{Errc::bad_option, option + " is on no PCI device, so no CPU is near it; name a physical NIC"};
  }
  throw Error{Errc::bad_option, option + " is no network interface or RDMA device of this host"};
}

inline std::string format_cpus(const Cpus& cpus) {
  std::string text;
  for (const int cpu : cpus) append_item(text, std::to_string(cpu), ",");
  return text;
}

/// Checks the options, and gives the CPUs of each thread.
inline std::vector<Cpus> place_threads(const EngineOptions& options, const Cpus& allowed,
                                       const std::string& sysfs = "/sys") {
  if (options.threads == 0 || options.threads > max_engine_threads) {
    throw Error{Errc::bad_option,
                "EngineOptions::threads must be from 1 to " + std::to_string(max_engine_threads)};
  }
  if (!options.cpus.empty() && !options.near.empty())
    throw Error{Errc::bad_option, "EngineOptions::cpus and EngineOptions::near cannot both be set"};
  const std::string only = ", and the process may run only on " + format_cpus(allowed);
  for (const int cpu : options.cpus) {
    if (std::ranges::find(allowed, cpu) == allowed.end())
      throw Error{Errc::bad_option, "EngineOptions::cpus names CPU " + std::to_string(cpu) + only};
  }
  Cpus local;
  if (!options.near.empty()) {
    const std::string list = read_local_cpus(options.near, sysfs);
    std::ranges::copy_if(allowed, std::back_inserter(local), [&](int cpu) { return lists_cpu(list, cpu); });
    if (local.empty()) {
      throw Error{Errc::bad_option,
                  "EngineOptions::near: " + in_quotes(options.near) + " is near CPUs " + list + only};
    }
  }
  std::vector<Cpus> placed(options.threads, local);
  for (std::size_t index = 0; index < placed.size() && !options.cpus.empty(); ++index)
    placed[index] = {options.cpus[index % options.cpus.size()]};
  return placed;
}

}  // namespace headrace::detail
