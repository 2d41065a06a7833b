// What the machine can do with no protocol at all: the limits that headrace's figures lie close to.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <stdexcept>
#include <string>

#include "common/duet.hpp"
#include "common/histogram.hpp"
#include "common/layout.hpp"
#include "common/quantity.hpp"

namespace {

using duet::map_memory;
using duet::require;

struct Trial {
  std::size_t size;
  std::size_t working_set;
  duet::Seconds duration;
  std::size_t receiver_cpu;
  std::size_t sender_cpu;
};

/// Places for messages, taken in turn: one, or enough for the working set.
class Places {
 public:
  explicit Places(const Trial& trial)
      : size_{trial.size},
        memory_{map_memory(std::max(trial.working_set / size_, std::size_t{1}) * size_, MAP_PRIVATE)} {}

  std::span<char> next() {
    offset_ = offset_ + size_ == memory_.size() ? 0 : offset_ + size_;
    return memory_.subspan(offset_, size_);
  }

 private:
  std::size_t size_;
  std::span<char> memory_;
  std::size_t offset_ = 0;
};

/// As in `pingpong`, the clock is read while the message is on its way.
template <class Send, class Receive>
void report_latency(duet::Seconds duration, Send send, Receive receive) {
  bench::Histogram round_trips_ns;
  send();
  for (const duet::Seconds phase : {duration / 5, duration}) {
    round_trips_ns.clear();
    auto before = duet::Clock::now();
    for (const auto end = before + phase; before < end;) {
      receive();
      send();
      const auto now = duet::Clock::now();
      round_trips_ns.add(static_cast<std::uint64_t>(std::chrono::nanoseconds{now - before}.count()));
      before = now;
    }
  }
  std::cout << R"({"p50_us": )" << static_cast<double>(round_trips_ns.percentile(0.5)) / 2000 << "}\n";
}

/// A line each way, as when neither process may write the other's memory.
void cache_line(const Trial& trial) {
  char* const memory = map_memory(4096, MAP_SHARED).data();
  const std::atomic_ref ping{*reinterpret_cast<std::uint64_t*>(memory)};
  const std::atomic_ref pong{*reinterpret_cast<std::uint64_t*>(memory + 2048)};
  std::uint64_t turn = 0;
  const auto await = [&turn](const std::atomic_ref<std::uint64_t>& word) {
    while (word.load(std::memory_order_acquire) != turn) {
    }
  };
  const duet::Partner echo{trial.sender_cpu, [&] {
                             for (turn = 1;; pong.store(turn++, std::memory_order_release)) await(ping);
                           }};
  report_latency(
      trial.duration, [&] { ping.store(++turn, std::memory_order_release); }, [&] { await(pong); });
}

void copy(const Trial& trial) {
  Places from{trial};
  Places to{trial};
  const std::size_t batch = std::max<std::size_t>((1 << 20) / trial.size, 1);
  duet::report_stream(trial.size, trial.duration, 0, [&] {
    for (std::size_t count = 0; count < batch; ++count) {
      std::memcpy(to.next().data(), from.next().data(), trial.size);
      std::atomic_signal_fence(std::memory_order_seq_cst);  // or the copy is dead code
    }
    return batch;
  });
}

/// Copies the working set in shuffled pieces, as `throughput --piece` moves one message.
void copy_scattered(const Trial& trial) {
  const std::size_t size = std::max(trial.working_set, trial.size);
  const bench::Layout from{size, trial.size, bench::Side::source};
  const bench::Layout to{size, trial.size, bench::Side::destination};
  const std::span<char> source = map_memory(from.extent(), MAP_PRIVATE);
  const std::span<char> destination = map_memory(to.extent(), MAP_PRIVATE);
  duet::report_stream(size, trial.duration, 0, [&] {
    for (std::size_t index = 0; index < from.pieces(); ++index)
      std::memcpy(&destination[to[index].in_memory], &source[from[index].in_memory], from[index].size);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return 1;
  });
}

/// The two ends of a connection over loopback.
std::array<int, 2> connect_sockets() {
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  const int caller = socket(AF_INET, SOCK_STREAM, 0);
  require(bind(listener, name, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, name, &length) == 0 && connect(caller, name, length) == 0,
          "cannot connect over loopback");
  const std::array<int, 2> ends{accept(listener, nullptr, nullptr), caller};
  const int on = 1;
  for (const int end : ends)
    require(setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "no socket");
  return ends;
}

/// Spins on `send` or `recv` until all of the message has moved.
template <class Call>
void move_all(Call call, int socket, std::span<char> message) {
  while (!message.empty()) {
    const ssize_t count = call(socket, message.data(), message.size(), MSG_DONTWAIT);
    require(count > 0 || (count < 0 && errno == EAGAIN), "the connection broke");
    message = message.subspan(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
}

void socket_latency(const Trial& trial) {
  const std::array<int, 2> ends = connect_sockets();
  const duet::Partner echo{trial.sender_cpu, [&] {
                             for (Places in{trial}, out{trial};; move_all(::send, ends[1], out.next()))
                               move_all(::recv, ends[1], in.next());
                           }};
  Places in{trial};
  Places out{trial};
  report_latency(
      trial.duration, [&] { move_all(::send, ends[0], out.next()); },
      [&] { move_all(::recv, ends[0], in.next()); });
}

/// With a `step`, the receiver spins until that much has come, and does not chase the sender.
template <int step>
void socket_stream(const Trial& trial) {
  const std::array<int, 2> ends = connect_sockets();
  const int low_water = step;
  require(step == 0 || setsockopt(ends[0], SOL_SOCKET, SO_RCVLOWAT, &low_water, sizeof low_water) == 0,
          "no socket");
  const auto receive = [](int socket, char* data, std::size_t size, int flags) {
    for (pollfd ready{socket, POLLIN, 0}; step != 0 && poll(&ready, 1, 0) == 0;) {
    }
    return recv(socket, data, size, flags);
  };
  const duet::Partner sender{trial.sender_cpu, [&] {
                               for (Places places{trial};;) move_all(::send, ends[1], places.next());
                             }};
  Places places{trial};
  duet::report_stream(trial.size, trial.duration, sender.pid(), [&] {
    move_all(receive, ends[0], places.next());
    return 1;
  });
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::map<std::string, void (*)(const Trial&)> limits{
        {"cache-line", cache_line},           {"memcpy", copy},
        {"scattered-memcpy", copy_scattered}, {"socket-latency", socket_latency},
        {"socket-stream", socket_stream<0>},  {"socket-steps", socket_stream<256 * 1024>}};
    if (argc != 7 || !limits.contains(bench::lower_case(argv[1])) || bench::whole_number_of(argv[2]) == 0) {
      throw std::invalid_argument(
          "the arguments are cache-line, memcpy, scattered-memcpy, socket-latency, socket-stream or "
          "socket-steps, and then BYTES WORKING_SET SECONDS RECEIVER_CPU SENDER_CPU");
    }
    const Trial trial{bench::whole_number_of(argv[2]), bench::whole_number_of(argv[3]),
                      duet::Seconds{bench::seconds_of(argv[4])}, bench::whole_number_of(argv[5]),
                      bench::whole_number_of(argv[6])};
    duet::pin(trial.receiver_cpu);
    limits.at(bench::lower_case(argv[1]))(trial);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << "limits: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
