// CPU time and resident memory at the usual number of channels, requests and tags, and at ten times that.
// Both ends run on one thread, so no time goes on waiting.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>
#include <stdexcept>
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

}  // namespace
}  // namespace bench::scaling

int main() {
  try {
    using namespace bench::scaling;
    rlimit descriptors{};
    ::getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &descriptors);

    std::puts("of        transport  usual   us each   tenfold  KiB each   tenfold");
    for (const Workload& workload :
         {Workload{"channels", 100, &use_channels}, Workload{"requests", 5000, &use_requests},
          Workload{"tags", 5000, &use_tags}}) {
      print_row<headrace::Tcp>("tcp", workload);
      print_row<headrace::Shm>("shm", workload);
    }
    return 0;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "scaling: %s\n", error.what()));
    return 1;
  }
}
