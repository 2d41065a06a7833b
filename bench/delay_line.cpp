// Carries packets between the TUN devices that `rig line` gives to its two hosts. It delays them, and may
// hold each TCP connection to a rate, as clouds do. It prints a line when it is ready, and ends with its
// input.
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Packet = std::vector<char>;

constexpr const char* usage =
    "usage: delay_line ROUND_TRIP_MS MBIT_PER_CONNECTION, within a rig after `rig line`; a rate of 0 is no "
    "cap";

int checked(int result, const std::string& what) {
  if (result < 0) throw std::system_error{errno, std::generic_category(), what};
  return result;
}

double number_of(std::string_view text) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), number);
  const bool valid = error == std::errc{} && rest == text.end() && number >= 0 && number <= 1e6;
  if (!valid) throw std::invalid_argument{usage};
  return number;
}

Clock::duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>{seconds});
}

/// Moves this process to the host's namespace, and opens the device there.
int open_device(const std::string& host) {
  const std::string path = "/run/netns/" + host;
  checked(::setns(checked(::open(path.c_str(), O_RDONLY), path), CLONE_NEWNET), "setns");
  const int device = checked(::open("/dev/net/tun", O_RDWR | O_NONBLOCK), "/dev/net/tun");
  ifreq request{};
  request.ifr_flags = IFF_TUN | IFF_NO_PI;
  std::string_view{"line"}.copy(request.ifr_name, IFNAMSIZ - 1);
  checked(::ioctl(device, TUNSETIFF, &request), "the device of " + host);
  return device;
}

class DelayLine {
 public:
  DelayLine(Clock::duration one_way, double bytes_per_second) : delay_{one_way}, cap_{bytes_per_second} {}

  void run() {
    std::array<pollfd, 3> inputs{{{near_, POLLIN, 0}, {far_, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}}};
    while (inputs[2].revents == 0) {
      const timespec limit = time_to_next();
      checked(::ppoll(inputs.data(), inputs.size(), &limit, nullptr), "ppoll");
      if (inputs[0].revents != 0) take(near_, far_);
      if (inputs[1].revents != 0) take(far_, near_);
      deliver_due();
    }
  }

 private:
  struct Delivery {
    int device;
    Packet packet;
  };

  /// These are the two addresses and the pair of ports, so each direction has a cap of its own.
  using Connection = std::tuple<std::uint32_t, std::uint32_t, std::uint32_t>;

  static constexpr int packets_per_turn = 32;

  static Connection connection_of(const Packet& packet) {
    struct {
      iphdr ip;
      std::uint32_t ports;
    } head{};
    std::memcpy(&head, packet.data(), std::min(sizeof head, packet.size()));
    return {head.ip.saddr, head.ip.daddr, head.ports};
  }

  [[nodiscard]] timespec time_to_next() const {
    if (queue_.empty()) return {1, 0};
    const std::chrono::nanoseconds wait = std::max(queue_.begin()->first - Clock::now(), Clock::duration{});
    return {wait.count() / std::nano::den, wait.count() % std::nano::den};
  }

  /// A packet waits for the earlier ones of its connection. None is dropped, so TCP's buffers bound the
  /// queue.
  Clock::time_point departure_of(const Packet& packet) {
    if (cap_ == 0) return Clock::now();
    Clock::time_point& free_at = free_at_[connection_of(packet)];
    free_at = std::max(free_at, Clock::now()) + from_seconds(static_cast<double>(packet.size()) / cap_);
    return free_at;
  }

  void take(int from, int to) {
    for (int count = 0; count < packets_per_turn; ++count) {
      const ssize_t size = ::read(from, buffer_.data(), buffer_.size());
      if (size < 0 && errno == EAGAIN) return;
      Packet packet(buffer_.begin(), buffer_.begin() + checked(static_cast<int>(size), "read"));
      const Clock::time_point due = departure_of(packet) + delay_;
      queue_.emplace(due, Delivery{to, std::move(packet)});
    }
  }

  void deliver_due() {
    const Clock::time_point now = Clock::now();
    for (; !queue_.empty() && queue_.begin()->first <= now; queue_.erase(queue_.begin())) {
      const auto& [device, packet] = queue_.begin()->second;
      checked(static_cast<int>(::write(device, packet.data(), packet.size())), "write");
    }
  }

  Clock::duration delay_;
  double cap_;
  int near_ = open_device("near");
  int far_ = open_device("far");
  Packet buffer_ = Packet(IP_MAXPACKET);
  std::multimap<Clock::time_point, Delivery> queue_;
  std::map<Connection, Clock::time_point> free_at_;
};

}  // namespace

int main(int argc, char** argv) try {
  // Outside a rig, namespaces of these names would be someone else's.
  const char* const rig = secure_getenv("HEADRACE_RIG");
  if (argc != 3 || rig == nullptr || std::string_view{rig} != "built") throw std::invalid_argument{usage};
  DelayLine line{from_seconds(number_of(argv[1]) / 2e3), number_of(argv[2]) * 1e6 / 8};
  std::cout << "ready\n" << std::flush;
  line.run();
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "delay_line: " << error.what() << '\n';
  return EXIT_FAILURE;
}
