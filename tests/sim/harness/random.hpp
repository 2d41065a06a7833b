// Random numbers that are the same with every standard library, so that a seed replays anywhere.
#pragma once

#include <chrono>
#include <cstdint>
#include <initializer_list>

namespace test::sim {

class Random {
 public:
  explicit Random(std::uint64_t seed) : state_{seed} {}

  // SplitMix64.
  std::uint64_t next() {
    std::uint64_t mixed = state_ += 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ (mixed >> 30U)) * 0xBF58476D1CE4E5B9U;
    mixed = (mixed ^ (mixed >> 27U)) * 0x94D049BB133111EBU;
    return mixed ^ (mixed >> 31U);
  }

  std::uint64_t below(std::uint64_t limit) { return next() % limit; }
  bool one_in(std::uint64_t count) { return below(count) == 0; }

  std::chrono::nanoseconds up_to(std::chrono::nanoseconds limit) {
    return std::chrono::nanoseconds{
        static_cast<std::int64_t>(below(static_cast<std::uint64_t>(limit.count()) + 1))};
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::uint64_t state_;
};

}  // namespace test::sim
