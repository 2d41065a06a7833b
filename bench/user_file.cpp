// A user's file with a node and a loader, which compile_time.py gives to the compiler.
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include <headrace/feed.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

namespace user_file {

using Node = headrace::Node<headrace::Shm, headrace::Tcp>;

/// Reads one epoch from a worker, and sends the sum of its labels to a monitor.
bool report_labels(const std::string& worker, const std::string& monitor) {
  std::int64_t sum = 0;
  headrace::feed::Loader<Node> loader{{worker}};
  for (const headrace::feed::Batch& batch : loader.epoch(0)) {
    for (const std::int64_t label : batch["labels"].as<std::int64_t>()) sum += label;
  }

  Node node;
  headrace::Channel channel = node.connect(monitor);
  const headrace::Result sent = channel.send(headrace::Tag{1}, std::as_bytes(std::span{&sum, 1})).wait();
  return !sent.error && !channel.close().wait().error;
}

}  // namespace user_file
