// Stands in for whatever launches workers in a real job.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace examples {

/// A child that outlasts neither this object nor this process.
class WorkerProcess {
 public:
  using Announce = std::function<void(const std::string& address)>;

  /// Returns once `body` has announced where it listens.
  explicit WorkerProcess(const std::function<void(const Announce&)>& body) {
    std::cout.flush();  // or the child would inherit what is buffered
    const pid_t parent = getpid();
    std::array<int, 2> ends{};
    pid_ = pipe(ends.data()) == 0 ? fork() : -1;
    if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start a worker");
    if (pid_ == 0) run_child(parent, ends[1], body);

    close(ends[1]);
    for (char letter = 0; read(ends[0], &letter, 1) == 1;) address_ += letter;
    close(ends[0]);
    if (address_.empty()) throw std::runtime_error("a worker did not start");
  }
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess() {
    kill();
    waitpid(pid_, nullptr, 0);
  }

  const std::string& address() const { return address_; }
  void kill() const { ::kill(pid_, SIGKILL); }

 private:
  [[noreturn]] static void run_child(pid_t parent, int out,
                                     const std::function<void(const Announce&)>& body) {
    // A worker may wait for ever, so nothing else would end it.
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) std::_Exit(EXIT_FAILURE);
    try {
      body([out](const std::string& address) {
        if (write(out, address.data(), address.size()) < 0) std::_Exit(EXIT_FAILURE);
        close(out);
      });
    } catch (const std::exception& error) {
      std::cerr << program_invocation_short_name << ": worker: " << error.what() << '\n';
    }
    std::_Exit(EXIT_FAILURE);
  }

  pid_t pid_ = 0;
  std::string address_;
};

}  // namespace examples
