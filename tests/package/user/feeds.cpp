// Succeeds if the feed works with a key, over the transport that was built in.
#include "feeds.hpp"

#include <iostream>

#ifdef USE_TCP
#include <headrace/transport/tcp.hpp>
using FeedNode = headrace::Node<headrace::Tcp>;
#else
#include <headrace/transport/shm.hpp>
using FeedNode = headrace::Node<headrace::Shm>;
#endif

int main() try { return feeds_intact<FeedNode>() ? 0 : 1; } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
