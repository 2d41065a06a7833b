// The actors' processes. The supervisor makes no node, so each of them may start DPDK.
#pragma once

#include <sys/prctl.h>

#include <csignal>

#include "soak/life.hpp"

namespace test::soak {

class Crew {
 public:
  // The children of a killed actor come to this process, which can then wait for them.
  Crew() { checked(::prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl"); }
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  ~Crew() {
    for (std::size_t actor = 0; actor < actors.size(); ++actor) kill(actor);
    while (::wait(nullptr) > 0) {
    }
  }

  [[nodiscard]] pid_t pid(std::size_t actor) const { return pids_[actor]; }
  [[nodiscard]] bool gone() const { return pids_ == decltype(pids_){}; }

  void start(std::size_t actor) {
    const pid_t supervisor = ::getpid();
    ++lives_;
    pids_[actor] = checked(::fork(), "fork");
    if (pids_[actor] != 0) return;
    if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != supervisor) ::_exit(1);
    live(actor, lives_);
  }

  void signal(std::size_t actor, int number) const {
    if (pids_[actor] != 0) ::kill(pids_[actor], number);
  }

  void kill(std::size_t actor) {
    if (pids_[actor] == 0) return;
    signal(actor, SIGKILL);
    ::waitpid(std::exchange(pids_[actor], 0), nullptr, 0);
    board->actor[actor].listening = false;
  }

  // Throws for the processes that have ended by themselves, and should not have.
  void check() {
    std::string exits;
    int status = 0;
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto actor = static_cast<std::size_t>(std::ranges::find(pids_, ended) - pids_.begin());
      const bool known = actor < actors.size();
      if (known) pids_[actor] = 0;
      if (status == 0 && (!known || board->phase == Phase::over)) continue;
      exits += std::string{exits.empty() ? "" : "; "} + (known ? actors[actor].name : "a forked child") +
               " " + describe_exit(status);
    }
    if (!exits.empty()) throw Violation{exits};
  }

 private:
  std::array<pid_t, actors.size()> pids_{};
  std::uint64_t lives_ = 0;
};

}  // namespace test::soak
