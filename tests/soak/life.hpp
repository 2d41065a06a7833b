// The life of an actor's process.
#pragma once

#include <fcntl.h>
#include <malloc.h>
#include <sys/wait.h>

#include "soak/feed.hpp"
#include "soak/peer.hpp"
#include "support/expect.hpp"

namespace test::soak {

inline std::string describe_exit(int status) {
  return WIFSIGNALED(status) ? "died of signal " + std::to_string(WTERMSIG(status))
                             : "exited with " + std::to_string(WEXITSTATUS(status));
}

[[noreturn]] inline void give_up(std::size_t actor, const std::exception& error) {
  board->fail(std::string{actors[actor].name} + ": " + error.what());
  ::_exit(1);
}

// The child destroys all that it inherited, or not, and then lingers. The parent must notice neither.
template <class Part>
void fork_from(std::optional<Part>& part, Random& random) {
  const bool destroys = random.one_in(2);
  const auto stay = random.up_to(1s);
  board->count(Fault::fork);
  if (checked(::fork(), "fork") != 0) return;
  ::alarm(300);  // a hang in here must not outlive the run
  part->check_inert();
  if (destroys) part.reset();
  std::this_thread::sleep_for(stay);
  ::_exit(0);
}

inline void leak_on_purpose() {
  static std::vector<std::vector<char>> leaked;
  if (sabotaged(Sabotage::memory)) leaked.emplace_back(std::size_t{1} << 20, 'x');
  if (sabotaged(Sabotage::descriptors)) checked(::open("/dev/null", O_RDONLY), "open");
}

template <class Part>
void play(std::size_t actor, Random random) {
  ActorBoard& shared = board->actor[actor];
  std::optional<Part> part{std::in_place, actor, random};
  shared.listening = true;
  Clock::time_point tended;
  try {
    while (part->step()) {
      if (Clock::now() - tended < 250ms) continue;
      tended = Clock::now();
      if (actor == 0) leak_on_purpose();
      const auto heap = ::mallinfo2();
      shared.heap = heap.uordblks + heap.hblkhd;
      if (shared.forks_due.exchange(0) != 0) fork_from(part, random);
      for (int status = 0; ::waitpid(-1, &status, WNOHANG) > 0;) {
        if (status != 0) throw Violation{"a forked child " + describe_exit(status)};
      }
    }
  } catch (const std::exception& error) {
    // While the channels still stand, or a peer might report their end first.
    give_up(actor, error);
  }
}

[[noreturn]] inline void live(std::size_t actor, std::uint64_t life) {
  try {
    const Random random = random_for({actor, life});
    switch (actors[actor].role) {
      case Role::peer: play<Peer<hr::AnyNode>>(actor, random); break;
      case Role::engine: play<Peer<hr::AnyEngine>>(actor, random); break;
      case Role::worker: play<Maker>(actor, random); break;
      case Role::loader: play<Trainer>(actor, random); break;
    }
  } catch (const std::exception& error) {
    give_up(actor, error);
  }
  ::_exit(0);
}

}  // namespace test::soak
