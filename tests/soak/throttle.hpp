// Keeps all the processes together to a third of a core. The supervisor grants credit, and all spend it.
#pragma once

#include <sys/resource.h>

#include <algorithm>

#include "soak/board.hpp"

namespace test::soak {

class Throttle {
 public:
  static void grant(std::chrono::nanoseconds passed) {
    constexpr std::int64_t most = 50'000'000;
    if (board->cpu_credit < most) board->cpu_credit += std::min(passed.count() / 3, most);
  }

  // Pays for what this process has used since the last call.
  void pay() {
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    const std::int64_t total = (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1'000'000'000 +
                               (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * 1'000;
    const std::int64_t used = total - std::exchange(paid_, total);
    board->cpu_credit -= used;
  }

  // Whether to start more work. Some starts even in debt, or a slow machine would look like a hang.
  bool allows() {
    pay();
    if (board->cpu_credit <= 0 && Clock::now() - allowed_ < 500ms) return false;
    allowed_ = Clock::now();
    return true;
  }

 private:
  std::int64_t paid_ = 0;
  Clock::time_point allowed_;
};

}  // namespace test::soak
