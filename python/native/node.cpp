#include "node.hpp"

#include <algorithm>
#include <utility>

#include "headrace/feed/types/options.hpp"
#include "headrace/memory/arena.hpp"
#ifdef HEADRACE_WITH_RDMA
#include "headrace/transport/rdma.hpp"
#endif
#ifdef HEADRACE_WITH_FABRIC
#include "headrace/transport/fabric.hpp"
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

namespace {

template <class Transport>
struct Named {
  const char* name;
};

/// Makes a node of `Chosen` and those of the further transports that are in `names`.
template <class... Chosen>
struct NodeChoice {
  using Names = std::vector<std::string>;

  static headrace::AnyNode make(const Names& /*names*/, [[maybe_unused]] const headrace::Options& options) {
    if constexpr (sizeof...(Chosen) == 0) {
      throw headrace::Error{headrace::Errc::no_transport, "no transport is named"};
    } else {
      return headrace::Node<Chosen...>{options};
    }
  }

  template <class Next, class... Rest>
  static headrace::AnyNode make(const Names& names, const headrace::Options& options, Named<Next> next,
                                Named<Rest>... rest) {
    return std::ranges::count(names, next.name) != 0
               ? NodeChoice<Chosen..., Next>::make(names, options, rest...)
               : make(names, options, rest...);
  }
};

}  // namespace

headrace::AnyNode make_node_with(const std::vector<std::string>& transports,
                                 const headrace::Options& options) {
  for (const std::string& name : transports) {
    if ((name == "rdma" && !has_rdma) || (name == "fabric" && !has_fabric))
      throw headrace::Error{headrace::Errc::no_transport, name + " is not in this build"};
  }
  return NodeChoice<>::make(transports, options, Named<headrace::Shm>{"shm"},
#ifdef HEADRACE_WITH_RDMA
                            Named<headrace::Rdma>{"rdma"},
#endif
#ifdef HEADRACE_WITH_FABRIC
                            Named<headrace::Fabric>{"fabric"},
#endif
                            Named<headrace::Tcp>{"tcp"});
}

headrace::AnyNode make_node_of(const std::string& transport, const headrace::Options& options) {
  return make_node_with({transport}, options);
}

headrace::Pool make_message_pool() {
  namespace detail = headrace::detail;
  auto region = detail::Region::allocate(4 * detail::mib, headrace::Memory::host, false);
  headrace::Pool pool{detail::Internals::make<headrace::Buffer>(detail::whole_block(std::move(region)))};
  detail::Arena::of(detail::Internals::of(pool)).allow_overflow();
  return pool;
}

}  // namespace binding
