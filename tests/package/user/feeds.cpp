// Feeds a trainer over Tcp, with a key, and succeeds if each batch comes as it was made.
#include <cstdint>
#include <iostream>
#include <thread>

#include <headrace/auth.hpp>
#include <headrace/feed.hpp>
#include <headrace/transport/tcp.hpp>

int main() try {
  namespace feed = headrace::feed;
  using TcpNode = headrace::Node<headrace::Tcp>;
  const headrace::Options keyed{.key = headrace::make_key("sixteen bytes or more")};

  feed::Worker<TcpNode> worker{"127.0.0.1:0", {.dataset = "numbers", .batches = 4, .node = keyed}};
  const std::jthread maker{[&] {
    worker.run(
        [](feed::BatchId id, feed::BatchWriter& out) { out.add<std::uint64_t>("index", {1})[0] = id.index; });
  }};
  std::uint64_t intact = 0;
  {
    feed::Loader<TcpNode> loader{{worker.address()}, {.node = keyed}};
    for (const feed::Batch& batch : loader.epoch(0))
      intact += batch["index"].as<std::uint64_t>()[0] == batch.id().index;
  }
  worker.stop();
  return intact == 4 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
