#include "node.hpp"

#include <utility>

#include "headrace/feed/types/options.hpp"
#ifdef HEADRACE_WITH_RDMA
#include "headrace/transport/rdma.hpp"
#endif

namespace binding {

#ifdef HEADRACE_WITH_RDMA
using NetworkNode = headrace::Node<headrace::Shm, headrace::Rdma, headrace::Tcp>;
#else
using NetworkNode = headrace::Node<headrace::Shm, headrace::Tcp>;
#endif

headrace::AnyNode make_node(Reach reach, headrace::Options options) {
  options = headrace::detail::feed::for_progress_thread(std::move(options));
  if (reach == Reach::network) return NetworkNode{options};
  // Shared memory is never reset, and a channel that cannot reconnect has less to do for each message.
  options.reconnect = false;
  // The trainer and its workers want the same cores.
  options.max_spin = {};
  return headrace::Node<headrace::Shm>{options};
}

headrace::AnyNode make_node_of(const std::string& transport, const headrace::Options& options) {
  if (transport == "shm") return headrace::Node<headrace::Shm>{options};
  if (transport == "tcp") return headrace::Node<headrace::Tcp>{options};
#ifdef HEADRACE_WITH_RDMA
  if (transport == "rdma") return headrace::Node<headrace::Rdma>{options};
#endif
  throw headrace::Error{headrace::Errc::no_transport, transport + " is not in this build"};
}

}  // namespace binding
