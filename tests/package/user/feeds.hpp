#pragma once

#include <cstdint>
#include <string>
#include <thread>

#include <headrace/auth.hpp>
#include <headrace/feed.hpp>

/// Feeds a trainer, with a key, and tells whether each batch came as it was made.
template <class Node>
bool feeds_intact(const std::string& host = "127.0.0.1") {
  namespace feed = headrace::feed;
  const headrace::Options keyed{.key = headrace::make_key("sixteen bytes or more")};

  feed::Worker<Node> worker{host + ":0", {.dataset = "numbers", .batches = 4, .node = keyed}};
  const std::jthread maker{[&] {
    worker.run(
        [](feed::BatchId id, feed::BatchWriter& out) { out.add<std::uint64_t>("index", {1})[0] = id.index; });
  }};
  std::uint64_t intact = 0;
  {
    feed::Loader<Node> loader{{worker.address()}, {.node = keyed}};
    for (const feed::Batch& batch : loader.epoch(0))
      intact += batch["index"].as<std::uint64_t>()[0] == batch.id().index;
  }
  worker.stop();
  return intact == 4;
}
