#include "ends.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <variant>

#include "gpu.hpp"
#include "report.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;

// Scripts start both ends together, so the listener may be a moment late.
constexpr auto redial_for = 2s;

void pin_to(unsigned cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);  // ignores a core past the set's end, and an empty set is refused
  if (sched_setaffinity(0, sizeof set, &set) != 0) {
    throw std::invalid_argument("--cpu: this process may not run on core " + std::to_string(cpu));
  }
}

/// A listener of either kind.
class Acceptor {
 public:
  Acceptor(Host& host, const std::string& addresses) : host_{&host}, listener_{host.listen(addresses)} {}

  std::string address() {
    return std::visit([](auto& listener) { return listener.address(); }, listener_);
  }

  hr::ListenerStats stats() {
    return std::visit([](auto& listener) { return listener.stats(); }, listener_);
  }

  std::optional<Link> try_accept(hr::Timeout timeout) {
    return std::visit(
        [&](auto& listener) -> std::optional<Link> {
          auto channel = listener.try_accept(timeout);
          if (!channel) return std::nullopt;
          return Link{*host_, std::move(*channel)};
        },
        listener_);
  }

 private:
  Host* host_;
  AnyListener listener_;
};

Link dial(Host& host, const std::string& address) {
  const auto give_up = Clock::now() + redial_for;
  for (;;) {
    Link link{host, host.connect(address)};
    const hr::Result ready = link.ready();
    if (ready.error != std::errc::connection_refused || Clock::now() >= give_up) {
      link.check(ready);
      return link;
    }
    std::this_thread::sleep_for(50ms);
  }
}

/// An end that lacks its GPU says so before it involves the other.
void require_gpu(Host& host, const Settings& settings) {
  if (settings.memory == MemoryKind::cuda) open_gpu(host, settings.device);
}

int run_connector(const Settings& settings, const std::string& address, const Roles& roles) {
  if (!settings.cpus.empty()) pin_to(settings.cpus.back());
  Host host = make_host(settings);
  require_gpu(host, settings);
  Link link = dial(host, address);
  roles.connector(link, [&] { return dial(host, address); });
  link.check(link.close());
  return EXIT_SUCCESS;
}

void serve(Acceptor& listener, Link& link, const Roles& roles) {
  roles.listener(link, [&] {
    std::optional<Link> another = listener.try_accept(hr::Options{}.handshake_timeout);
    if (!another) throw LinkError("the connecting end did not open another channel");
    return std::move(*another);
  });
  // The connector closes once it has printed the run, and needs this end to poll until that is over.
  const hr::Result last = link.recv(signal_tag);
  if (last.error != hr::Errc::closed) link.check(last);
  link.check(link.close());
}

/// A process that is killed if it is still running when this object, or this process, goes.
class Child {
 public:
  explicit Child(const std::function<int()>& body) : pid_{fork()} {
    if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start the connecting end");
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::_Exit(body());
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (status_) return;
    kill(pid_, SIGKILL);
    reap(0);
  }

  bool running() { return !reap(WNOHANG); }

  /// Waits for the exit status. Throws for death by a signal, which the child could not report itself.
  int finish() {
    reap(0);
    const int status = status_.value_or(0);
    if (WIFEXITED(status)) return WEXITSTATUS(status);
    throw std::runtime_error("the connecting end was killed by signal " + std::to_string(WTERMSIG(status)));
  }

 private:
  bool reap(int flags) {
    int status = 0;
    if (!status_ && waitpid(pid_, &status, flags) != 0) status_ = status;
    return status_.has_value();
  }

  pid_t pid_;
  std::optional<int> status_;
};

/// Carries one short text to a child that was forked before the text was known.
class Note {
 public:
  Note() {
    if (pipe2(ends_.data(), O_CLOEXEC) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot make a pipe");
  }
  Note(const Note&) = delete;
  Note& operator=(const Note&) = delete;
  ~Note() {
    for (const int end : ends_) close(end);
  }

  void write(const std::string& text) const {
    if (::write(ends_[1], text.data(), text.size()) < 0)
      throw std::system_error(errno, std::generic_category(), "cannot reach the connecting end");
  }

  /// Empty if the parent has gone.
  std::string read() {
    close(std::exchange(ends_[1], -1));
    std::array<char, PIPE_BUF> text{};
    const ssize_t size = ::read(ends_[0], text.data(), text.size());
    return {text.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
  }

 private:
  std::array<int, 2> ends_{};
};

Host make_listening_host(const Settings& settings) {
  if (!settings.cpus.empty()) pin_to(settings.cpus.front());
  return make_host(settings);
}

std::string loopback_addresses(unsigned count) {
  std::string addresses = "127.0.0.1:0";
  for (unsigned host = 2; host <= count; ++host)
    addresses.append(",127.0.0.").append(std::to_string(host)).append(":0");
  return addresses;
}

/// A caller with the wrong key does not end the wait, but whoever started this end should hear of it.
Link await_connector(const std::string& program, Acceptor& listener) {
  for (std::uint64_t refused = 0;;) {
    if (std::optional<Link> link = listener.try_accept(200ms)) return std::move(*link);
    const hr::ListenerStats callers = listener.stats();
    if (std::exchange(refused, callers.refused) != callers.refused &&
        callers.last_refusal.ends_with("Options::key"))
      std::cerr << program << ": refused " << callers.last_refusal << '\n';
  }
}

int run_both(const std::string& program, const Settings& settings, const Roles& roles) {
  // An ignored SIGCHLD is inherited, and would discard the child's status.
  std::signal(SIGCHLD, SIG_DFL);
  // Declared before the child: when this end throws, the child dies before it can see the channel end and
  // print a second line.
  std::optional<Host> host;
  std::optional<Acceptor> listener;
  std::optional<Link> link;
  Note address;
  // Before any node: a child that is forked after CUDA or DPDK has started cannot use it.
  Child child{[&] {
    return run_reporting_failure(program, [&] { return run_connector(settings, address.read(), roles); });
  }};
  host.emplace(make_listening_host(settings));
  listener.emplace(*host, loopback_addresses(settings.rails));
  address.write(listener->address());

  while (!link && child.running()) link = listener->try_accept(50ms);
  try {
    if (link) serve(*listener, *link, roles);
  } catch (const LinkError&) {
    link.reset();
    if (child.finish() == EXIT_SUCCESS) throw;
  }
  return child.finish();
}

}  // namespace

int run_ends(const std::string& program, const Settings& settings, const Roles& roles) {
  if (!settings.connect.empty()) return run_connector(settings, settings.connect, roles);
  if (settings.listen.empty()) return run_both(program, settings, roles);

  Host host = make_listening_host(settings);
  require_gpu(host, settings);
  // It lasts the whole run: a lost rail comes back through it.
  Acceptor listener{host, settings.listen};
  print_listening(settings, listener.address());
  Link link = await_connector(program, listener);
  serve(listener, link, roles);
  return EXIT_SUCCESS;
}

int run_reporting_failure(const std::string& program, const std::function<int()>& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    std::string line = program + ": " + error.what();
    std::ranges::replace(line, '\n', ' ');
    std::cerr << line + '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace bench
