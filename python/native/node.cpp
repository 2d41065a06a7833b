#include "node.hpp"

#include <utility>

#include "headrace/feed/types/options.hpp"

namespace binding {

headrace::AnyNode make_node(Reach reach, headrace::Options options) {
  options = headrace::detail::feed::for_progress_thread(std::move(options));
  if (reach == Reach::network) return Node{options};
  // Shared memory is never reset, and a channel that cannot reconnect has less to do for each message.
  options.reconnect = false;
  return headrace::Node<headrace::Shm>{options};
}

}  // namespace binding
