// The size that a loader's pool takes, for series of batches.
#include <deque>
#include <headrace/feed/plan/pool_sizer.hpp>
#include <numeric>
#include <random>

#include "support/bytes.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

// A pool that always holds the whole prefetch, and has no fragments.
struct SizedPool {
  void place(std::size_t size, std::size_t count = 1) {
    for (; count != 0; --count) {
      while (held.size() >= prefetch) held.pop_front();
      if (const auto wanted = sizer.review(capacity, size, prefetch)) {
        capacity = *wanted;
        peak = std::max(peak, capacity);
        ++resizes;
      }
      const bool missed = std::accumulate(held.begin(), held.end(), size) > capacity;
      sizer.on_placed(size, missed);
      held.push_back(missed ? 0 : size);
      misses += missed ? 1 : 0;
    }
  }

  std::size_t prefetch = 8;
  headrace::detail::feed::PoolSizer sizer;
  std::deque<std::size_t> held;
  std::size_t capacity = 0;
  std::size_t peak = 0;
  int resizes = 0;
  int misses = 0;
};

TEST_CASE("a pool for equal batches is sized once, for the prefetch and four more, and a quarter") {
  SizedPool pool;
  pool.place(mib, 1000);
  CHECK(pool.capacity == 15 * mib);
  CHECK(pool.sizer.max_batches() == 15);
  CHECK(pool.resizes == 1);
  CHECK(pool.misses == 1);
}

TEST_CASE("one outlier never changes the pool, wherever it comes") {
  SizedPool pool;
  pool.place(mib, GENERATE(0U, 1U, 2U, 3U, 127U, 200U));
  pool.place(256 * mib);
  pool.place(mib, 500);
  CHECK(pool.peak == 15 * mib);
  CHECK(pool.capacity == 15 * mib);
  CHECK(pool.sizer.sizes().usual() == mib);
}

TEST_CASE("a burst of large batches is not multiplied by the prefetch, and is soon forgotten") {
  SizedPool pool;
  pool.prefetch = 100;
  pool.place(mib, 300);
  const std::size_t before = pool.capacity;
  pool.place(256 * mib, 6);
  pool.place(mib, 450);
  CHECK(pool.peak <= before + 6 * 320 * mib);
  CHECK(pool.capacity == before);
}

TEST_CASE("the pool follows a lasting change of size, in a few steps each way") {
  SizedPool pool;
  pool.place(mib, 300);
  pool.place(32 * mib, 30);
  const int misses = pool.misses;
  pool.place(32 * mib, 300);
  CHECK(pool.misses == misses);
  CHECK(pool.capacity <= 15 * 32 * mib);
  pool.place(mib, 260);
  CHECK(pool.capacity == 15 * mib);
  CHECK(pool.resizes <= 6);
}

TEST_CASE("the pool follows the prefetch both ways, but not its every swing") {
  SizedPool pool;
  pool.place(mib, 300);
  for (int swing = 0; swing < 10; ++swing) {
    pool.prefetch = 128;
    pool.place(mib, 100);
    pool.prefetch = 8;
    pool.place(mib, 100);
  }
  CHECK(pool.capacity == 165 * mib);
  CHECK(pool.resizes == 2);
  CHECK(pool.misses == 5);
  pool.place(mib, 520);
  CHECK(pool.capacity == 15 * mib);
}

TEST_CASE("large batches that keep coming get room, but only for as many as come together") {
  SizedPool pool;
  for (int round = 0; round < 100; ++round) {
    pool.place(mib, 19);
    pool.place(64 * mib);
  }
  CHECK(pool.capacity <= 100 * mib);
  CHECK(pool.misses <= 5);
}

TEST_CASE("batches of scattered sizes seldom miss, and seldom replace the pool") {
  SizedPool pool;
  std::mt19937 random{GENERATE(1U, 2U, 3U)};
  for (int count = 0; count < 5000; ++count) pool.place((64 * kib << random() % 6) + random() % mib);
  CHECK(pool.misses <= 25);
  CHECK(pool.resizes <= 8);
}

}  // namespace
}  // namespace test
