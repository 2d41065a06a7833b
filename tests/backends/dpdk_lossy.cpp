// Dpdk on af_packet, through a bridge that drops 1% of the full-size frames. The others are spared because
// many cases wait for a small message without polling its sender, and only a poll resends. dpdk/loss.cpp
// drops frames of every kind.
#include "dpdk/harness/backends.hpp"
#include "dpdk/harness/bridge.hpp"
#include "support/link.hpp"

namespace test {
namespace {

const Bridge& lossy_bridge() {
  static const Bridge bridge;
  return bridge;
}

// Two nodes on one port would meet without the wire, so a process's nodes take turns on two.
hr::AnyNode node_on_lossy_bridge(const hr::Options& given) {
  static pid_t owner = 0;
  static std::vector<hr::DpdkOptions> ports;
  static std::size_t turn = 0;
  if (std::exchange(owner, ::getpid()) != ::getpid()) {
    ports.clear();
    turn = 0;
  }
  if (ports.size() < 2) ports.push_back(lossy_bridge().plug());
  hr::Options options = given;
  options.dpdk = ports.at(turn++ % 2);
  return dpdk_plugin().swift(options);
}

Backend lossy_backend() {
  Backend backend = dpdk_backend();
  backend.factory = &node_on_lossy_bridge;
  backend.detail = "af_packet";
  backend.loses_full_frames = true;
  backend.bulk = 8 * mib;
  backend.shrink *= 3;
  try {
    lossy_bridge().drop("meta length ge 1450 " + one_percent);
    Link link{backend};
    repeat_until([&] { return link.carries(large) && lossy_bridge().dropped() > 0; });
  } catch (const Unsupported& error) {
    backend.missing = error.what();
  }
  return backend;
}

}  // namespace
}  // namespace test

test::Backend test::backend() {
  static const Backend surveyed = lossy_backend();
  return surveyed;
}
