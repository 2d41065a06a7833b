#include "support/child.hpp"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "support/catch.hpp"
#include "support/expect.hpp"
#include "support/runner.hpp"

namespace test {
namespace {

// The first character of each packet on a line.
constexpr char spoken = '.';
constexpr char failed = '!';
constexpr char unsupported = '?';

constexpr std::string_view finished = "finished";

void wait_for(pid_t pid, int options) {
  while (::waitpid(pid, nullptr, options) < 0 && errno == EINTR) {
  }
}

}  // namespace

void Line::send(char kind, std::string_view words) const {
  const std::string packet = kind + std::string{words};
  // If the other end has gone, the next hear says so.
  ::send(socket_.get(), packet.data(), packet.size(), MSG_NOSIGNAL);
}

void Line::say(std::string_view words) const { send(spoken, words); }

std::string Line::hear(Millis limit) const {
  if (!readable(socket_.get(), limit)) throw std::runtime_error{"the other process stays silent"};
  std::array<char, 4096> packet{};
  const ssize_t size = ::recv(socket_.get(), packet.data(), packet.size(), 0);
  if (size <= 0) throw std::runtime_error{"the other process has died"};
  std::string words{packet.begin() + 1, packet.begin() + size};
  if (packet[0] == failed) throw std::runtime_error{"in a child: " + words};
  if (packet[0] == unsupported) throw Unsupported{words};
  return words;
}

Child::Child(const Body& body) {
  std::array<int, 2> ends{};
  checked(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  line_ = Line{Descriptor{ends[0]}};
  const Line parent{Descriptor{ends[1]}};
  checked(std::fflush(nullptr), "fflush");
  pid_ = checked(::fork(), "fork");
  if (pid_ != 0) return;
  line_ = Line{Descriptor{}};
  run(body, parent);
}

void Child::run(const Body& body, const Line& parent) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Catch2's handlers would report a crash here as if it were the parent's.
  for (const int number : {SIGINT, SIGILL, SIGFPE, SIGSEGV, SIGTERM, SIGABRT, SIGPIPE}) {
    static_cast<void>(std::signal(number, SIG_DFL));
  }
  try {
    body(parent);
    parent.say(finished);
  } catch (const Unsupported& error) {
    parent.send(unsupported, error.what());
  } catch (const std::exception& error) {
    parent.send(failed, error.what());
  }
  ::_exit(0);
}

void Child::kill() noexcept {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  wait_for(std::exchange(pid_, 0), 0);
}

void Child::freeze() const {
  EXPECT(pid_ != 0);
  // If the shell that started the tests exits, the kernel hangs up on a process group that has a stopped
  // member.
  checked(::setpgid(pid_, pid_), "setpgid");
  checked(::kill(pid_, SIGSTOP), "kill");
  wait_for(pid_, WUNTRACED);
}

void Child::thaw() const {
  EXPECT(pid_ != 0);
  checked(::kill(pid_, SIGCONT), "kill");
}

void Child::join() {
  // The body may be a whole test, with many waits of its own.
  EXPECT(line_.hear(3 * patience()) == finished);
  wait_for(std::exchange(pid_, 0), 0);
}

void check_in_child(const std::function<void()>& body) {
  try {
    Child{[&](const Line&) { body(); }}.join();
    SUCCEED("the child's checks held");
  } catch (const Unsupported& error) {
    skip(error.what());
  }
}

}  // namespace test
