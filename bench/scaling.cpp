// CPU time and resident memory at the usual number of channels, requests and tags, and at ten times that.
// Both ends run on one thread, so no time goes on waiting. Then the length of a short wait beside busy
// channels.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <fstream>
#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

namespace bench::scaling {
namespace {

namespace hr = headrace;
using namespace std::chrono_literals;

struct Usage {
  double microseconds = 0;
  double kibibytes = 0;
};

Usage usage_so_far() {
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream{"/proc/self/statm"} >> mapped_pages >> resident_pages;
  return {1e6 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC,
          resident_pages * static_cast<double>(::sysconf(_SC_PAGESIZE)) / 1024};
}

void require_success(const hr::Result& result) {
  if (result.error) throw std::system_error{result.error};
}

/// Two nodes and the channels between them. What a workload leaves here counts as its memory.
struct Nodes {
  hr::AnyNode near;
  hr::AnyNode far;
  hr::Listener listener = far.listen("127.0.0.1:0");
  hr::Buffer source = near.allocate(64 << 10);
  hr::Buffer destination = far.allocate(64 << 10);
  // NOLINTBEGIN(readability-redundant-member-init)
  std::vector<hr::Channel> dialled{};
  std::vector<hr::Channel> accepted{};
  std::vector<hr::Request> sends{};
  std::vector<hr::Request> receives{};
  // NOLINTEND(readability-redundant-member-init)

  void connect() {
    hr::Request ready = dialled.emplace_back(near.connect(listener.address())).ready();
    while (!ready.test()) far.poll();
    if (ready.wait().error) throw std::runtime_error{dialled.back().stats().reason};
    accepted.push_back(listener.accept());
  }

  void carry(std::size_t channel, std::size_t size) {
    hr::Request receive = accepted[channel].recv(hr::Tag{1}, destination);
    hr::Request send = dialled[channel].send(hr::Tag{1}, source.slice(0, size));
    finish(send, receive);
  }

  void finish(hr::Request& send, hr::Request& receive) {
    while (!send.test() || !receive.test()) far.poll();
    require_success(send.wait());
    require_success(receive.wait());
  }
};

void use_channels(Nodes& nodes, std::size_t count) {
  while (nodes.dialled.size() <= count) nodes.connect();
  for (std::size_t turn = 0; turn < 10; ++turn) {
    for (std::size_t channel = 1; channel <= count; ++channel)
      nodes.carry(channel, turn == 0 ? 64 << 10 : 64);
  }
}

/// Too long to go without its receive, so every send is outstanding.
void use_requests(Nodes& nodes, std::size_t count) {
  while (nodes.sends.size() < count) nodes.sends.push_back(nodes.dialled[0].send(hr::Tag{1}, nodes.source));
  while (nodes.receives.size() < count)
    nodes.receives.push_back(nodes.accepted[0].recv(hr::Tag{1}, nodes.destination));
  for (std::size_t index = 0; index < count; ++index) nodes.finish(nodes.sends[index], nodes.receives[index]);
}

/// The messages come first, in the reverse order of their receives.
void use_tags(Nodes& nodes, std::size_t count) {
  for (std::size_t tag = count + 1; tag > 1; --tag)
    nodes.sends.push_back(nodes.dialled[0].send(hr::Tag{tag}, nodes.source.slice(0, 0)));
  nodes.carry(0, 0);
  for (std::size_t tag = 2; tag <= count + 1; ++tag)
    nodes.receives.push_back(nodes.accepted[0].recv(hr::Tag{tag}, nodes.destination));
  for (std::size_t left = count; left != 0; --left)
    require_success(nodes.receives[nodes.far.wait_any(nodes.receives, 0s).value()].wait());
}

struct Workload {
  const char* name;
  std::size_t usual;
  void (*run)(Nodes&, std::size_t count);
};

template <class Transport>
Usage usage_of_each(const Workload& workload, std::size_t count) {
  Usage before;
  Usage full;
  {
    Nodes nodes{hr::Node<Transport>{}, hr::Node<Transport>{}};
    nodes.connect();
    // What only the first messages cost: code pages, and a ring's.
    for (int round = 0; round < 1000; ++round) nodes.carry(0, round == 0 ? 64 << 10 : 1024);
    before = usage_so_far();
    workload.run(nodes, count);
    full = usage_so_far();
  }
  const auto items = static_cast<double>(count);
  return {(usage_so_far().microseconds - before.microseconds) / items,
          (full.kibibytes - before.kibibytes) / items};
}

/// Each run has a process of its own, so that none finds memory that another has freed.
template <class Transport>
Usage median_usage(const Workload& workload, std::size_t count) {
  using Runs = std::array<Usage, 5>;
  void* const shared =
      ::mmap(nullptr, sizeof(Runs), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc{};
  Runs& runs = *new (shared) Runs;
  for (Usage& run : runs) {
    static_cast<void>(std::fflush(stdout));
    const pid_t child = ::fork();
    if (child == 0) {
      run = usage_of_each<Transport>(workload, count);
      ::_exit(0);
    }
    int status = 0;
    if (child < 0 || ::waitpid(child, &status, 0) != child || status != 0)
      throw std::runtime_error{"a run failed"};
  }
  std::ranges::sort(runs, {}, &Usage::microseconds);
  const Usage median = runs[runs.size() / 2];
  ::munmap(shared, sizeof(Runs));
  return median;
}

template <class Transport>
void print_row(const char* transport, const Workload& workload) {
  const Usage usual = median_usage<Transport>(workload, workload.usual);
  const Usage tenfold = median_usage<Transport>(workload, 10 * workload.usual);
  std::printf("%-9s %-9s %6zu %9.2f %9.2f %9.2f %9.2f\n", workload.name, transport, workload.usual,
              usual.microseconds, tenfold.microseconds, usual.kibibytes, tenfold.kibibytes);
}

/// Keeps 16 messages of 4 MiB under way on each channel, in one direction.
class Streams {
 public:
  Streams(hr::AnyNode& node, std::span<hr::Channel> channels, bool sends)
      : channels_{channels}, sends_{sends}, requests_(channels.size() * depth) {
    while (buffers_.size() < (sends ? 1 : channels.size())) {
      const std::span<std::byte> bytes = buffers_.emplace_back(node.allocate(4 << 20)).bytes();
      std::memset(bytes.data(), 1, bytes.size());
    }
    for (std::size_t index = 0; index < requests_.size(); ++index) post(index);
  }

  /// Replaces requests that have ended, after waiting this long for the first.
  void refill(hr::AnyNode& node, hr::Timeout timeout) {
    for (std::size_t count = 0; count < depth; ++count) {
      const auto index = node.wait_any(requests_, count == 0 ? timeout : 0s);
      if (!index || requests_[*index].wait().error) return;
      post(*index);
    }
  }

 private:
  static constexpr std::size_t depth = 16;

  void post(std::size_t index) {
    hr::Channel& channel = channels_[index / depth];
    requests_[index] =
        sends_ ? channel.send(hr::Tag{1}, buffers_[0]) : channel.recv(hr::Tag{1}, buffers_[index / depth]);
  }

  std::span<hr::Channel> channels_;
  bool sends_;
  std::vector<hr::Buffer> buffers_;
  std::vector<hr::Request> requests_;
};

double thread_milliseconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) * 1e3 + static_cast<double>(time.tv_nsec) / 1e6;
}

/// Times `wait(1ms)` on an idle request, while the node's channels stream to or from another thread.
template <class Transport>
void print_waits(const char* transport, bool sends) {
  constexpr std::size_t busy = 64;
  const hr::Options options{.cancel_grace = 0s};
  hr::Node<Transport> node{options};
  hr::Listener listener = node.listen("127.0.0.1:0");
  const std::jthread peer{[&, address = listener.address()](const std::stop_token& stop) {
    hr::Node<Transport> own{options};
    std::vector<hr::Channel> channels;
    while (channels.size() < busy) channels.push_back(own.connect(address));
    for (Streams streams{own, channels, !sends}; !stop.stop_requested();) streams.refill(own, 10ms);
  }};
  std::vector<hr::Channel> channels;
  while (channels.size() < busy) channels.push_back(listener.accept());
  Streams streams{node, channels, sends};
  std::array<std::byte, 8> bytes{};
  hr::Request idle = channels[0].recv(hr::Tag{2}, bytes);

  std::vector<double> times(2000);
  const auto start = std::chrono::steady_clock::now();
  for (double& time : times) {
    streams.refill(node, 0s);
    const double before = thread_milliseconds();
    if (idle.wait(1ms).error != hr::Errc::timed_out) throw std::runtime_error{channels[0].stats().reason};
    time = thread_milliseconds() - before;
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  std::ranges::sort(times);
  double total = 0;
  double least = 1e18;
  for (const hr::Channel& channel : channels) {
    const auto moved = static_cast<double>(channel.stats().bytes_sent + channel.stats().bytes_received);
    total += moved;
    least = std::min(least, moved);
  }
  std::printf("%-9s %-9s %6zu %9.2f %9.2f %9.2f %9.2f %9.2f\n", sends ? "sending" : "receiving", transport,
              busy, times[times.size() / 2], times[times.size() * 99 / 100], times.back(),
              total / elapsed.count() / 1e9, least * busy / total);
}

void print_usage_table() {
  std::puts("of        transport  usual   us each   tenfold  KiB each   tenfold");
  for (const Workload& workload :
       {Workload{"channels", 100, &use_channels}, Workload{"requests", 5000, &use_requests},
        Workload{"tags", 5000, &use_tags}}) {
    print_row<hr::Tcp>("tcp", workload);
    print_row<hr::Shm>("shm", workload);
  }
}

/// `least` is the share of the channel that moved least, where 1 is an equal share.
void print_wait_table() {
  std::puts("wait(1ms) transport   busy CPU ms p50      p99       max      GB/s     least");
  for (const bool sends : {false, true}) {
    print_waits<hr::Tcp>("tcp", sends);
    print_waits<hr::Shm>("shm", sends);
  }
}

}  // namespace
}  // namespace bench::scaling

int main(int argc, char** argv) {
  try {
    using namespace bench::scaling;
    rlimit descriptors{};
    ::getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &descriptors);

    const std::string_view table = argc > 1 ? argv[1] : "";
    if (argc > 2 || (argc == 2 && table != "usage" && table != "waits"))
      throw std::invalid_argument{"give `usage` or `waits` for one table, or nothing for both"};
    if (table != "waits") print_usage_table();
    if (table != "usage") print_wait_table();
    return 0;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "scaling: %s\n", error.what()));
    return 1;
  }
}
