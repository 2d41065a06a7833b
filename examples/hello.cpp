// One message from a sender to a receiver.
//
//   hello receive 127.0.0.1:7000
//   hello send 127.0.0.1:7000 "some text"
#include <strings.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

namespace hr = headrace;
using namespace std::chrono_literals;

// The only line that names a transport. Try hr::Node<hr::Shm>, or hr::Node<hr::Shm, hr::Tcp>.
using Node = hr::Node<hr::Tcp>;

namespace {

constexpr hr::Tag greeting{1};

void check(const hr::Result& result) {
  if (result.error) throw std::system_error(result.error);
}

void receive(std::string_view address) {
  Node node;
  hr::Listener listener = node.listen(address);
  std::cout << "listening on " << listener.address() << '\n' << std::flush;
  hr::Channel channel = listener.accept();

  hr::Buffer buffer = node.allocate(hr::parse_size("1MiB"), hr::Memory::pinned);
  const hr::Result got = channel.recv(greeting, buffer).wait(5s);
  check(got);
  std::string text{reinterpret_cast<const char*>(buffer.bytes().data()), got.size};
  // A peer must not get to steer the terminal.
  std::ranges::replace_if(text, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  std::cout << "received over " << channel.stats().rails.front().transport << ": " << text << '\n';
  check(channel.close().wait(5s));
}

void send(std::string_view address, std::string_view text) {
  Node node;
  hr::Channel channel = node.connect(address);
  check(channel.send(greeting, std::as_bytes(std::span{text})).wait(5s));
  // A send that has ended only frees its source. A close that succeeds means that the message arrived.
  check(channel.close().wait(5s));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string_view> words(argv + 1, argv + argc);
    if (words.size() == 2 && ::strcasecmp(argv[1], "receive") == 0) {
      receive(words[1]);
    } else if (words.size() == 3 && ::strcasecmp(argv[1], "send") == 0) {
      send(words[1], words[2]);
    } else {
      throw std::invalid_argument("the arguments are: receive HOST:PORT, or send HOST:PORT TEXT");
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "hello: " << error.what() << '\n';
    return 1;
  }
}
