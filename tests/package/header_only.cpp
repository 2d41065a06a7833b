// Succeeds if the feed works with a key on each transport, with the headers alone.
#include <iostream>

#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#include "every_header.hpp"
#include "user/feeds.hpp"

namespace {

template <class... Transports>
void require_feed(const std::string& name) {
  std::cout << name << '\n';
  if (!feeds_intact<headrace::Node<Transports...>>()) throw std::runtime_error{name + " damaged a batch"};
}

}  // namespace

int main() try {
  require_feed<headrace::Shm>("Shm");
  require_feed<headrace::Tcp>("Tcp");
#ifdef HEADRACE_WITH_RDMA
  // Few machines have an RDMA device. Without one, the node opens the driver and falls back to Tcp.
  require_feed<headrace::Rdma, headrace::Tcp>("Rdma");
#endif
#ifdef HEADRACE_WITH_DPDK
  require_feed<headrace::Dpdk>("Dpdk");
#endif
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
