// Sends one message from a node to itself, and succeeds if it arrives over the transport named in argv[1].
#include <algorithm>
#include <chrono>
#include <iostream>
#include <span>
#include <string_view>

#include <headrace/headrace.hpp>

#ifdef USE_TCP
#include <headrace/transport/tcp.hpp>
using Node = headrace::Node<headrace::Tcp>;
#else
#include <headrace/transport/shm.hpp>
using Node = headrace::Node<headrace::Shm>;
#endif

namespace {

bool delivers_over(std::string_view transport) {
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

int main(int argc, char** argv) {
  try {
    if (argc == 2 && delivers_over(argv[1])) return 0;
    std::cerr << "the message did not arrive as sent\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
