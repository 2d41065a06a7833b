// Succeeds if the feed works over Tcp, with a key.
#include "feeds.hpp"

#include <iostream>

#include <headrace/transport/tcp.hpp>

int main() try {
  return feeds_intact<headrace::Node<headrace::Tcp>>() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
