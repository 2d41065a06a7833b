#include "process.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace bench::feed {
namespace {

constexpr char failure_mark = '!';

[[noreturn]] void run_child(pid_t parent, int lines, const std::function<void(const Process::Say&)>& body) {
  // The parent may have gone before the request was made.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) std::_Exit(EXIT_FAILURE);
  // It may be frozen. If the user's shell exits, the kernel hangs up on a group that has a stopped member.
  setpgid(0, 0);
  const Process::Say say = [lines](std::string line) {
    std::ranges::replace(line, '\n', ' ');
    line += '\n';
    if (write(lines, line.data(), line.size()) < 0) std::_Exit(EXIT_FAILURE);
  };
  try {
    body(say);
  } catch (const std::exception& error) {
    say(failure_mark + std::string{error.what()});
    std::_Exit(EXIT_FAILURE);
  }
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace

Process::Process(std::string name, const std::function<void(const Say&)>& body) : name_{std::move(name)} {
  // An ignored SIGCHLD is inherited, and would discard the child's status.
  std::signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  std::array<int, 2> ends{};
  pid_ = pipe(ends.data()) == 0 ? fork() : -1;
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start " + name_);
  if (pid_ == 0) run_child(parent, ends[1], body);
  close(ends[1]);
  lines_ = ends[0];
}

Process::~Process() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  close(lines_);
}

std::string Process::hear() {
  std::string line;
  for (char letter = 0; read(lines_, &letter, 1) == 1; line += letter) {
    if (letter != '\n') continue;
    if (line.starts_with(failure_mark)) throw std::runtime_error(name_ + ": " + line.substr(1));
    return line;
  }
  throw std::runtime_error(name_ + " ended early");
}

int Process::halted_by() const {
  siginfo_t change{};
  waitid(P_PID, static_cast<id_t>(pid_), &change, WEXITED | WSTOPPED | WNOHANG | WNOWAIT);
  return change.si_pid == 0 || change.si_code == CLD_EXITED ? 0 : change.si_status;
}

SharedCounters::SharedCounters(std::size_t count) {
  void* const start =
      mmap(nullptr, count * sizeof(Counter), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map counters");
  counters_ = {static_cast<Counter*>(start), count};
}

SharedCounters::~SharedCounters() { munmap(counters_.data(), counters_.size_bytes()); }

}  // namespace bench::feed
