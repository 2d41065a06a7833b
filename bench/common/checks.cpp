#include "checks.hpp"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <headrace/transport/dpdk/host_checks.hpp>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>

#include "gpu.hpp"
#include "host_map.hpp"
#include "pattern.hpp"

namespace bench::doctor {
namespace {

constexpr std::size_t trial_size = pattern_piece;

void say(std::string_view subject, std::string_view verdict, std::string_view words) {
  std::cout << std::left << std::setw(15) << subject << std::setw(6) << verdict << words << '\n'
            << std::flush;
}

hr::AnyNode node_of(MakeNode make, const std::string& transport, const std::string& rdma_device = {}) {
  hr::Options options;
  options.rdma.devices = rdma_device;
  options.handshake_timeout = std::chrono::seconds{4};
  return make(transport, options);
}

/// Sends a message from the node to itself, checks it, and gives the sender's stats.
hr::ChannelStats send_round(hr::AnyNode& node, hr::Memory memory) {
  constexpr std::chrono::seconds patience{10};
  hr::Listener listener = node.listen("127.0.0.1:0");
  hr::Channel out = node.connect(listener.address());
  const auto require = [&](const hr::Result& result) {
    const std::string reason = out.stats().reason;
    if (result.error) throw std::runtime_error{reason.empty() ? result.error.message() : reason};
  };
  require(out.ready().wait(patience));
  std::optional<hr::Channel> in = listener.try_accept(patience);
  if (!in) throw std::runtime_error{listener.stats().last_refusal};

  hr::Buffer source = node.allocate(trial_size, memory);
  hr::Buffer destination = node.allocate(trial_size, memory);
  memory.cuda_device() ? fill_on_gpu(source, 1, 0) : fill_pattern(source.bytes(), 1);
  hr::Request send = out.send(hr::Tag{1}, source);
  require(in->recv(hr::Tag{1}, destination).wait(patience));
  require(send.wait(patience));
  memory.cuda_device() ? check_on_gpu(destination, 1, 0) : check_pattern(destination.bytes(), 1);
  return out.stats();
}

/// `trial` prints its own success. Tells whether there was one.
bool examine(const std::string& subject, const std::function<void()>& trial) {
  try {
    trial();
    return true;
  } catch (const std::exception& error) {
    // The line's subject says as much.
    const std::string preamble = "no transport is usable: " + subject + ": ";
    const std::string_view words = error.what();
    say(subject, "no", words.substr(words.starts_with(preamble) ? preamble.size() : 0));
    return false;
  }
}

void say_fallbacks(const hr::ChannelStats& stats) {
  for (const hr::Fallback& fallback : stats.fallbacks) say("", "but", fallback.what + ": " + fallback.reason);
}

void try_transport(MakeNode make, const std::string& name, HostMap& map) {
  hr::AnyNode node = node_of(make, name);
  map.add_nics_of(node);
  const hr::ChannelStats stats = send_round(node, hr::Memory::host);
  say(name, "yes", node.report().at(0).detail);
  say_fallbacks(stats);
}

void try_pinning(MakeNode make, const std::string& transport) {
  static_cast<void>(node_of(make, transport).allocate(std::size_t{256} << 20, hr::Memory::pinned));
  say("pinned", "yes", "256 MiB can be locked");
}

void try_gpu(MakeNode make, const std::string& transport, const std::string& rdma_device = {}) {
  hr::AnyNode node = node_of(make, transport, rdma_device);
  const hr::ChannelStats stats = send_round(node, open_gpu(node, 0));
  const hr::GpuRouteStats& route = stats.gpu_routes.at(0);
  say("gpu on " + transport, "yes",
      (route.route == hr::GpuRoute::staged ? "staged: " : "direct: ") + route.reason);
}

void say_limits() {
  cpu_set_t cores{};
  ::sched_getaffinity(0, sizeof cores, &cores);
  const bool several = CPU_COUNT(&cores) > 1;
  say("cores", several ? "yes" : "few",
      std::to_string(CPU_COUNT(&cores)) +
          (several ? "" : ": two ends on one core take turns; allow a second"));

  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const bool enough = limit.rlim_cur >= 1024;
  say("descriptors", enough ? "yes" : "few",
      std::to_string(limit.rlim_cur) + (enough ? "" : ": a channel takes two or more; raise `ulimit -n`"));
}

void say_hugepages() {
  std::size_t pages = 0;
  std::ifstream{"/proc/sys/vm/nr_hugepages"} >> pages;
  say("hugepages", pages != 0 ? "yes" : "no",
      pages != 0 ? std::to_string(pages) + " reserved"
                 : "only DPDK on a NIC needs them: " + hr::detail::dpdk::hugepage_remedy());
}

void say_topology(const HostMap& map) {
  say("topology", "yes", "from " + map.source());
  for (const std::string& line : map.lines()) say("", "", line);
}

}  // namespace

bool examine_host(const std::vector<std::string>& transports, MakeNode make) {
  std::optional<HostMap> map;
  // No node can be made with a topology file that is unusable.
  if (!examine("topology", [&] { map.emplace(); })) return false;
  std::string usable;
  std::vector<std::string> offloading;
  for (const std::string& name : transports) {
    if (!examine(name, [&] { try_transport(make, name, *map); })) continue;
    if (usable.empty()) usable = name;
    if (name == "rdma" || name == "fabric") offloading.push_back(name);
  }
  map->add_gpus();
  if (!usable.empty()) {
    examine("pinned", [&] { try_pinning(make, usable); });
    if (examine("gpu", [&] { try_gpu(make, usable); })) {
      for (const std::string& name : offloading)
        examine("gpu on " + name, [&] { try_gpu(make, name, map->nic_of_first_gpu("rdma")); });
    }
  }
  say_limits();
  if (std::ranges::find(transports, "dpdk") != transports.end()) say_hugepages();
  say_topology(*map);
  return !usable.empty();
}

}  // namespace bench::doctor
