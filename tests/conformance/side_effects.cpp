// Contract 10: the library leaves its host process as it found it.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/time.h>

#include <csignal>
#include <cstdio>

#include "support/catch.hpp"
#include "support/hub.hpp"
#include "support/process.hpp"

namespace test {
namespace {

struct HostState {
  bool operator==(const HostState&) const = default;

  std::vector<void (*)(int)> handlers;
  std::vector<int> blocked_signals;
  std::vector<std::size_t> cores;
  std::vector<std::string> environment;
  std::size_t threads = 0;
};

HostState host_state() {
  HostState state;
  sigset_t mask{};
  EXPECT(::pthread_sigmask(SIG_BLOCK, nullptr, &mask) == 0);
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    state.handlers.push_back(action.sa_handler);
    if (::sigismember(&mask, number) == 1) state.blocked_signals.push_back(number);
  }
  cpu_set_t cores{};
  checked(::sched_getaffinity(0, sizeof cores, &cores), "sched_getaffinity");
  for (std::size_t core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) state.cores.push_back(core);
  }
  for (char* const* entry = environ; *entry != nullptr; ++entry) state.environment.emplace_back(*entry);
  state.threads = thread_count();
  return state;
}

// Goes through set-up, traffic and a broken connection, and calls `look` while all is in use.
void use_the_library(const std::function<void()>& look) {
  Hub hub{backend()};
  Peer peer = hub.spawn([](Remote& remote) {
    give_echo(remote.node, remote.channel);
    remote.serve();
  });
  ask_echo(hub.node, peer.channel);
  look();

  // Writing to a dead peer's socket raises SIGPIPE unless the library asks it not to.
  peer.process.kill();
  const Bytes source = pattern(small, 1);
  repeat_until([&] {
    hub.node.poll();
    return static_cast<bool>(peer.channel.send(tag, std::span{source}).wait(patience()).error);
  });
}

TEST_CASE("handlers, signal mask, affinity, environment and threads are unchanged") {
  check_in_child([] {
    HostState before = host_state();
    if (backend().has_runtime) ++before.threads;
    use_the_library([&] { EXPECT(host_state() == before); });
    EXPECT(host_state() == before);
  });
}

TEST_CASE("nothing is printed") {
  check_in_child([] {
    const Descriptor output{checked(::memfd_create("output", 0), "memfd_create")};
    checked(::dup2(output.get(), STDOUT_FILENO), "dup2");
    checked(::dup2(output.get(), STDERR_FILENO), "dup2");
    use_the_library([] {});
    checked(std::fflush(nullptr), "fflush");
    EXPECT(::lseek(output.get(), 0, SEEK_END) == 0);
  });
}

TEST_CASE("no descriptor would survive an exec") {
  // Their drivers open their own, out of the library's reach.
  if (backend().has_runtime || backend().has_providers) return;
  const std::vector<int> inherited = open_descriptors();
  Link link{backend()};
  const hr::Buffer source = filled(link.tx_node, large, 1);
  Bytes destination(large);
  std::array requests{link.tx.send(tag, source), link.rx.recv(tag, std::span{destination})};
  REQUIRE(link.finish_all(requests) == success);
  for (const int fd : open_descriptors()) {
    if (std::ranges::count(inherited, fd) == 0) CHECK((::fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0);
  }
}

TEST_CASE("the host's own signals neither end a wait nor stretch it") {
  check_in_child([] {
    Link link{backend()};
    struct sigaction action{};
    action.sa_handler = [](int) {};
    checked(::sigaction(SIGALRM, &action, nullptr), "sigaction");
    const timeval period{.tv_sec = 0, .tv_usec = 5000};
    const itimerval timer{.it_interval = period, .it_value = period};
    checked(::setitimer(ITIMER_REAL, &timer, nullptr), "setitimer");

    Bytes destination(small);
    const Stopwatch watch;
    EXPECT_CODE(link.rx.recv(tag, std::span{destination}).wait(60ms).error, hr::Errc::timed_out);
    EXPECT(watch.elapsed() >= 60ms);
    EXPECT(link.carries(8 * large));
  });
}

}  // namespace
}  // namespace test
