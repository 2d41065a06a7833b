// Sends one message from a node to itself, and succeeds if it arrives over the transport that was built in.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <span>
#include <string_view>

#include <headrace/headrace.hpp>

#ifdef USE_TCP
#include <headrace/transport/tcp.hpp>
using Node = headrace::Node<headrace::Tcp>;
constexpr std::string_view transport = "tcp";
#else
#include <headrace/transport/shm.hpp>
using Node = headrace::Node<headrace::Shm>;
constexpr std::string_view transport = "shm";
#endif

namespace {

bool delivers() {
  constexpr std::chrono::seconds patience{20};
  const auto message = std::as_bytes(std::span{"from outside"});

  Node node;
  auto listener = node.listen("127.0.0.1:0");
  auto out = node.connect(listener.address());
  auto in = listener.try_accept(patience).value();

  auto buffer = node.allocate(message.size());
  auto sent = out.send(headrace::Tag{1}, message);
  if (in.recv(headrace::Tag{1}, buffer).wait(patience).error || sent.wait(patience).error) return false;
  return std::ranges::equal(buffer.bytes(), message) && in.stats().rails.at(0).transport == transport;
}

}  // namespace

int main() {
  try {
    if (delivers()) return 0;
    std::cerr << "the message did not arrive as sent\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
