#include "node.hpp"

#include <algorithm>
#include <utility>

#include "headrace/feed/types/options.hpp"
#include "headrace/memory/arena.hpp"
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

headrace::AnyNode make_node_with(const std::vector<std::string>& transports,
                                 const headrace::Options& options) {
  using headrace::Shm;
  using headrace::Tcp;
  const auto has = [&](const char* name) { return std::ranges::count(transports, name) != 0; };
  if (has("rdma")) {
#ifdef HEADRACE_WITH_RDMA
    using headrace::Rdma;
    if (has("shm") && has("tcp")) return headrace::Node<Shm, Rdma, Tcp>{options};
    if (has("shm")) return headrace::Node<Shm, Rdma>{options};
    if (has("tcp")) return headrace::Node<Rdma, Tcp>{options};
#endif
    return make_node_of("rdma", options);
  }
  if (has("shm") && has("tcp")) return headrace::Node<Shm, Tcp>{options};
  return make_node_of(transports.at(0), options);
}

headrace::Pool make_message_pool() {
  namespace detail = headrace::detail;
  auto region = detail::Region::allocate(4 * detail::mib, headrace::Memory::host, false);
  headrace::Pool pool{detail::Internals::make<headrace::Buffer>(detail::whole_block(std::move(region)))};
  detail::Arena::of(detail::Internals::of(pool)).allow_overflow();
  return pool;
}

}  // namespace binding
