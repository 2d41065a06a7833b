// The only file of the tools that names transports.
#include <stdexcept>
#include <string>

#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>
#ifdef HEADRACE_TOOLS_RDMA
#include <headrace/transport/rdma.hpp>
#endif

#include "settings.hpp"

namespace bench {

hr::AnyNode make_node(const Settings& settings) {
  const std::string& name = settings.transport;
  if (name == "tcp") return hr::Node<hr::Tcp>{settings.options};
  if (name == "shm") return hr::Node<hr::Shm>{settings.options};
#ifdef HEADRACE_TOOLS_RDMA
  if (name == "rdma") return hr::Node<hr::Rdma>{settings.options};
  if (name == "rdma+tcp") return hr::Node<hr::Rdma, hr::Tcp>{settings.options};
  if (name == "auto") return hr::Node<hr::Shm, hr::Rdma, hr::Tcp>{settings.options};
#else
  if (name == "auto") return hr::Node<hr::Shm, hr::Tcp>{settings.options};
  if (name == "rdma" || name == "rdma+tcp") {
    throw std::invalid_argument(
        "--transport " + name +
        " is not in this build; install libibverbs-dev and librdmacm-dev, and rebuild");
  }
#endif

  const bool reserved = name == "dpdk" || name == "dpdk+tcp";
  throw std::invalid_argument("--transport " + name + (reserved ? " is not in this version" : " is unknown") +
                              "; use tcp, shm, rdma, rdma+tcp or auto");
}

}  // namespace bench
