// The only file of the tools that names transports.
#include <stdexcept>
#include <string>

#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#include "settings.hpp"

namespace bench {

hr::AnyNode make_node(const Settings& settings) {
  const std::string& name = settings.transport;
  if (name == "tcp") return hr::Node<hr::Tcp>{settings.options};
  if (name == "shm") return hr::Node<hr::Shm>{settings.options};
  if (name == "auto") return hr::Node<hr::Shm, hr::Tcp>{settings.options};

  const bool reserved = name == "rdma" || name == "dpdk" || name == "rdma+tcp" || name == "dpdk+tcp";
  throw std::invalid_argument("--transport " + name + (reserved ? " is not in this version" : " is unknown") +
                              "; use tcp, shm or auto");
}

}  // namespace bench
