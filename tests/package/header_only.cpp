// Succeeds if the feed works with a key on each transport, with the headers alone.
#include <cstdlib>
#include <iostream>
#include <string_view>

#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#include "every_header.hpp"
#include "user/feeds.hpp"

namespace {

template <class Transport>
void require_feed(const std::string& name, const std::string& host = "127.0.0.1") {
  std::cout << name << '\n';
  if (!feeds_intact<headrace::Node<Transport>>(host)) throw std::runtime_error{name + " damaged a batch"};
}

}  // namespace

int main(int argc, char** argv) try {
  require_feed<headrace::Shm>("Shm");
  require_feed<headrace::Tcp>("Tcp");
  if (argc > 1 && std::string_view{argv[1]} == "--no-devices") return 0;
#ifdef HEADRACE_WITH_RDMA
  const char* const device_address = secure_getenv("HEADRACE_RDMA_TO");
  require_feed<headrace::Rdma>("Rdma", device_address != nullptr ? device_address : "127.0.0.1");
#endif
#ifdef HEADRACE_WITH_DPDK
  require_feed<headrace::Dpdk>("Dpdk");
#endif
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
