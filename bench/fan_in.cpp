// An incast on loopback: senders, each a process, stream messages over Tcp to one receiver. Prints a JSON
// object.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/headrace.hpp>
#include <headrace/transport/tcp.hpp>

namespace {

namespace hr = headrace;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::size_t message_size = 4 << 20;
constexpr std::size_t sends_each = 4;
constexpr std::size_t receives_each = 2;
constexpr hr::Tag tag{1};
constexpr const char* fan_in_usage = "usage: fan_in SENDERS RAILS SECONDS, each a whole number from 1 to 64";

std::size_t count_of(std::string_view text) {
  std::size_t count = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc{} || rest != text.end() || count < 1 || count > 64)
    throw std::invalid_argument{fan_in_usage};
  return count;
}

hr::Buffer touched_buffer(hr::AnyNode& node) {
  hr::Buffer buffer = node.allocate(message_size);
  std::ranges::fill(buffer.bytes(), std::byte{1});
  return buffer;
}

void send_until_failure(const std::string& address) {
  hr::Node<hr::Tcp> node;
  const hr::Buffer source = touched_buffer(node);
  hr::Channel channel = node.connect(address);
  std::vector<hr::Request> sends(sends_each);
  for (hr::Request& send : sends) send = channel.send(tag, source);
  for (std::size_t next = 0; !sends[next].wait().error; next = (next + 1) % sends_each)
    sends[next] = channel.send(tag, source);
}

/// A process that sends for as long as this object lives.
class Sender {
 public:
  explicit Sender(const std::string& address) : pid_{::fork()} {
    if (pid_ < 0) throw std::system_error{errno, std::generic_category(), "fork"};
    if (pid_ != 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      send_until_failure(address);
    } catch (const std::exception& error) {
      std::cerr << "fan_in: a sender: " << error.what() << '\n';
    }
    std::_Exit(EXIT_FAILURE);
  }
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;

  ~Sender() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

 private:
  pid_t pid_;
};

class Receiver {
 public:
  explicit Receiver(hr::AnyNode& node) : node_{node} {}

  void add(hr::Channel channel) {
    channels_.push_back(std::move(channel));
    for (std::size_t count = 0; count < receives_each; ++count) {
      buffers_.push_back(touched_buffer(node_));
      receives_.push_back(channels_.back().recv(tag, buffers_.back()));
    }
  }

  /// Gives the messages that came from each sender in this time.
  std::vector<std::size_t> receive_for(Clock::duration time) {
    std::vector<std::size_t> messages(channels_.size());
    for (const Clock::time_point end = Clock::now() + time; Clock::now() < end;) {
      const auto index = node_.wait_any(receives_, 10ms);
      if (!index) continue;
      hr::Channel& channel = channels_[*index / receives_each];
      if (receives_[*index].wait().error) throw std::runtime_error{channel.stats().reason};
      ++messages[*index / receives_each];
      receives_[*index] = channel.recv(tag, buffers_[*index]);
    }
    return messages;
  }

  [[nodiscard]] std::uint64_t failovers() const {
    std::uint64_t count = 0;
    for (const hr::Channel& channel : channels_) {
      for (const hr::RailStats& rail : channel.stats().rails) count += rail.failovers;
    }
    return count;
  }

 private:
  hr::AnyNode& node_;
  std::vector<hr::Channel> channels_;
  std::vector<hr::Buffer> buffers_;
  std::vector<hr::Request> receives_;
};

void run(std::size_t sender_count, std::size_t rails, std::size_t seconds) {
  std::string addresses = "127.0.0.1:0";
  for (std::size_t rail = 2; rail <= rails; ++rail) addresses += ",127.0.0." + std::to_string(rail) + ":0";
  hr::Node<hr::Tcp> node;
  hr::Listener listener = node.listen(addresses);
  Receiver receiver{node};
  std::deque<Sender> senders;
  while (senders.size() < sender_count) senders.emplace_back(listener.address());
  for (std::size_t count = 0; count < sender_count; ++count) {
    std::optional<hr::Channel> channel = listener.try_accept(30s);
    if (!channel) throw std::runtime_error{"a sender did not connect"};
    receiver.add(std::move(*channel));
  }

  receiver.receive_for(1s);
  const std::vector<std::size_t> messages = receiver.receive_for(std::chrono::seconds{seconds});
  const std::size_t bytes = message_size * std::accumulate(messages.begin(), messages.end(), std::size_t{0});
  std::cout << R"({"gbit_per_s": )" << static_cast<double>(bytes) * 8e-9 / static_cast<double>(seconds)
            << R"(, "fewest_messages": )" << std::ranges::min(messages) << R"(, "most_messages": )"
            << std::ranges::max(messages) << R"(, "failovers": )" << receiver.failovers() << "}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument{fan_in_usage};
  run(count_of(argv[1]), count_of(argv[2]), count_of(argv[3]));
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "fan_in: " << error.what() << '\n';
  return EXIT_FAILURE;
}
