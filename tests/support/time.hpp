// Time limits that stretch on slow machines.
#pragma once

#include <chrono>
#include <stdexcept>

#include "support/sanitized.hpp"

namespace test {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Millis = std::chrono::milliseconds;

// How many times slower than real hardware this machine is. Set once, before the first test.
inline int& slowdown() {
  static int factor = 1;
  return factor;
}

inline Millis scaled(Millis time) { return time * slowdown(); }

// How long to wait for what must happen. Only a failing test waits this long.
inline Millis patience() {
#ifdef HEADRACE_SANITIZED
  // Some waits cover tens of thousands of messages, which take ten seconds here on an idle machine.
  return scaled(60s);
#else
  return scaled(20s);
#endif
}

// How long to watch for what must not happen.
inline Millis a_moment() { return scaled(30ms); }

class Stopwatch {
 public:
  [[nodiscard]] Millis elapsed() const { return std::chrono::duration_cast<Millis>(Clock::now() - start_); }

 private:
  Clock::time_point start_ = Clock::now();
};

// Repeats `step` until it gives true, and throws when that takes too long.
template <class Step>
void repeat_until(Step step) {
  const Stopwatch watch;
  while (!step()) {
    if (watch.elapsed() > patience()) throw std::runtime_error{"gave up waiting"};
  }
}

}  // namespace test
