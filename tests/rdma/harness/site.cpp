#include "rdma/harness/site.hpp"

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <headrace/transport/rdma.hpp>
#include <headrace/transport/tcp.hpp>

#include "support/key.hpp"
#include "support/link.hpp"

namespace test {
namespace {

// On the software NICs' profile `mixed`, nodes get the two NICs in turn. A forked peer gets the one after its
// parent's.
template <class Node>
hr::AnyNode make_site_node(const hr::Options& options) {
  static std::atomic<unsigned> made{0};
  const char* const nics = secure_getenv("HEADRACE_VERBS");
  hr::Options own = options;
  if (nics != nullptr && std::string_view{nics} == "mixed" && own.rdma.devices.empty())
    own.rdma.devices = made++ % 2 == 0 ? "mlx5_0" : "bnxt_re1";
  return Node{own};
}

Backend survey() {
  Backend backend;
  backend.factory = &make_site_node<hr::Node<hr::Rdma>>;
  backend.options.rdma.trusted_peers = secure_getenv("HEADRACE_TEST_TRUSTED_PEERS") != nullptr;
  backend.rails = {"rdma"};
  backend.stages_raw_spans = true;
  if (const char* const nics = secure_getenv("HEADRACE_VERBS"))
    backend.registers_chunks = contains(nics, "no_windows") || contains(nics, "mixed");
  if (const char* const from = secure_getenv("HEADRACE_RDMA_FROM")) backend.options.local_address = from;
  if (const char* const to = secure_getenv("HEADRACE_RDMA_TO")) {
    backend.listen = std::string{to} + ":0";
    backend.options.trust_network = true;
  }
  if (in_guest()) {
    if (const char* const driver = secure_getenv("HEADRACE_GUEST_DRIVER")) backend.detail = driver;
    backend.slowdown = 2;
    backend.bulk = 8 * mib;
    backend.shrink *= 10;
  }
  backend.missing = thrown_by([&] { return backend.node(); }).text;
  // librdmacm keeps a device open from its first use on, which a test must not take for a leak.
  if (backend.missing.empty()) const Link first_use{backend};
  return backend;
}

}  // namespace

Backend rdma_backend() {
  static const Backend surveyed = survey();
  return surveyed;
}

Backend rdma_tcp_backend() {
  Backend backend = rdma_backend();
  backend.factory = &make_site_node<hr::Node<hr::Rdma, hr::Tcp>>;
  backend.rails = {"rdma", "tcp"};
  backend.options.key = some_key();
  // The ends have different addresses, so a trial could open connections while a test counts allocations or
  // wake-ups.
  backend.options.tcp.connections = 1;
  backend.copies = {.at_sender = 1, .at_receiver = 1};
  return backend;
}

bool in_guest() {
  std::string line;
  std::getline(std::ifstream{"/proc/cmdline"}, line);
  return contains(line, "headrace_guest");
}

}  // namespace test
