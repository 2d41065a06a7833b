// Moves a fixed number of messages between two nodes of one thread, for callgrind to count the instructions
// in `measured_bursts`. The tools cannot serve for that, since each of their ends spins while the other
// works.
//
//   main shm|tcp SIZE BURST BURSTS
#include <chrono>
#include <cstddef>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

namespace instructions {

namespace hr = headrace;

hr::AnyNode node_for(const std::string& transport) {
  if (transport == "shm") return hr::Node<hr::Shm>{};
  if (transport == "tcp") return hr::Node<hr::Tcp>{};
  throw std::invalid_argument{"the transport must be shm or tcp"};
}

class NodePair {
 public:
  NodePair(const std::string& transport, std::size_t size, std::size_t burst)
      : sender_{node_for(transport)},
        receiver_{node_for(transport)},
        source_{sender_.allocate(size)},
        destination_{receiver_.allocate(size)},
        sends_(burst),
        receives_(burst) {
    hr::Listener listener = receiver_.listen("127.0.0.1:0");
    out_ = sender_.connect(listener.address());
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{30};
    while (std::chrono::steady_clock::now() < deadline) {
      sender_.poll();
      if (auto accepted = listener.try_accept(std::chrono::milliseconds{1})) {
        in_ = std::move(*accepted);
        return;
      }
    }
    throw std::runtime_error{"the nodes did not connect"};
  }

  void move_burst() {
    for (hr::Request& receive : receives_) receive = in_.recv(hr::Tag{1}, destination_);
    for (hr::Request& send : sends_) send = out_.send(hr::Tag{1}, source_);
    sender_.poll();
    for (hr::Request& receive : receives_) finish(receive, sender_);
    for (hr::Request& send : sends_) finish(send, receiver_);
  }

 private:
  static void finish(hr::Request& request, hr::AnyNode& peer) {
    while (!request.test()) peer.poll();
    if (const hr::Result result = request.wait(); result.error) throw std::system_error{result.error};
  }

  hr::AnyNode sender_;
  hr::AnyNode receiver_;
  hr::Channel out_;
  hr::Channel in_;
  hr::Buffer source_;
  hr::Buffer destination_;
  std::vector<hr::Request> sends_;
  std::vector<hr::Request> receives_;
};

[[gnu::noinline]] void measured_bursts(NodePair& nodes, std::size_t count) {
  for (std::size_t done = 0; done < count; ++done) nodes.move_burst();
}

}  // namespace instructions

int main(int argc, char** argv) try {
  const std::vector<std::string> words{argv + 1, argv + argc};
  if (words.size() != 4) throw std::invalid_argument{"the arguments are shm or tcp, SIZE, BURST and BURSTS"};
  instructions::NodePair nodes{words[0], std::stoul(words[1]), std::stoul(words[2])};
  const std::size_t count = std::stoul(words[3]);
  // Queues and caches reach their full size in the warm-up.
  for (std::size_t done = 0; done <= count / 4; ++done) nodes.move_burst();
  instructions::measured_bursts(nodes, count);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
