// The only file of the tools that names transports.
#include <stdexcept>
#include <string>

#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>
#ifdef HEADRACE_TOOLS_RDMA
#include <headrace/transport/rdma.hpp>
#endif
#ifdef HEADRACE_WITH_FABRIC
#include <headrace/transport/fabric.hpp>
#endif
#ifdef HEADRACE_TOOLS_DPDK
#include <headrace/transport/dpdk.hpp>
#endif

#include "settings.hpp"

namespace bench {
namespace {

[[noreturn, maybe_unused]] void fail_not_built(const std::string& transport, const std::string& packages) {
  throw std::invalid_argument("--transport " + transport + " is not in this build; install " + packages +
                              ", and rebuild");
}

template <class... Others>
hr::AnyNode make_dpdk_node(const Settings& settings) {
#ifdef HEADRACE_TOOLS_DPDK
  if (settings.congestion == Congestion::cubic)
    return hr::Node<hr::BasicDpdk<hr::Cubic>, Others...>{settings.options};
  return hr::Node<hr::Dpdk, Others...>{settings.options};
#else
  fail_not_built(settings.transport, "libdpdk-dev and pkg-config");
#endif
}

}  // namespace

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
  if (name == "rdma" || name == "rdma+tcp") fail_not_built(name, "libibverbs-dev and librdmacm-dev");
#endif
#ifdef HEADRACE_WITH_FABRIC
  if (name == "fabric") return hr::Node<hr::Fabric>{settings.options};
  if (name == "fabric+tcp") return hr::Node<hr::Fabric, hr::Tcp>{settings.options};
#else
  if (name == "fabric" || name == "fabric+tcp") fail_not_built(name, "libfabric-dev");
#endif
  if (name == "dpdk") return make_dpdk_node<>(settings);
  if (name == "dpdk+tcp") return make_dpdk_node<hr::Tcp>(settings);
  throw std::invalid_argument(
      "--transport " + name +
      " is unknown; use tcp, shm, rdma, rdma+tcp, fabric, fabric+tcp, dpdk, dpdk+tcp or auto");
}

Host make_host(const Settings& settings) {
  if (settings.threads == 0) return Host{make_node(settings)};
  const auto make_threads_node = [own = settings](const hr::Options& options) mutable {
    own.options = options;
    return make_node(own);
  };
  return Host{hr::AnyEngine{make_threads_node, settings.options, {.threads = settings.threads}}};
}

}  // namespace bench
