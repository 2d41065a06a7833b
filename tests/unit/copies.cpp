#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <vector>

#include "headrace/core/uncached.hpp"
#include "headrace/transport/shm/copier.hpp"
#include "support/catch.hpp"

using namespace headrace::detail;

namespace {

/// A trial reads it four times: around the cached copy, and then around the uncached one.
struct ScriptedClock {
  static std::chrono::nanoseconds now() noexcept { return std::chrono::nanoseconds{readings[next++ % 4]}; }

  static inline std::array<int, 4> readings{};
  static inline std::size_t next = 0;
};

/// Sends a burst of records as a ring does, and tells whether the copier wanted most of them.
bool bypasses_cache(shm::Copier<ScriptedClock>& copier, int cached_ns, int uncached_ns) {
  ScriptedClock::readings = {0, cached_ns, 0, uncached_ns};
  const std::vector<std::byte> from(4 * kib);
  std::vector<std::byte> to(from.size());
  int wanted = 0;
  for (int record = 0; record < 4000; ++record) {
    if (!copier.wants_next()) continue;
    copier.copy(to.data(), from, false);
    ++wanted;
  }
  return wanted > 2000;
}

}  // namespace

TEST_CASE("an uncached copy fills just its range, at any alignment") {
  const auto copy = GENERATE(false, true) ? &copy_uncached_interleaved : &copy_uncached;
  std::vector<std::byte> from(700);
  for (std::size_t at = 0; at < from.size(); ++at) from[at] = static_cast<std::byte>(at % 251 + 1);
  std::size_t wrong = 0;
  for (std::size_t offset = 0; offset <= cache_line; ++offset) {
    for (std::size_t size = 0; size < 600; ++size) {
      std::vector<std::byte> to(from.size());
      std::vector<std::byte> expected = to;
      std::copy_n(&from[size % 17], size, &expected[offset]);
      copy(&to[offset], &from[size % 17], size);
      wrong += to != expected;
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("a ring's copier follows whichever way is quicker, as that changes") {
  shm::Copier<ScriptedClock> copier;
  CHECK_FALSE(bypasses_cache(copier, 100, 300));
  CHECK(bypasses_cache(copier, 1500, 300) == can_copy_uncached);
  CHECK(copier.prefers_uncached(true) == can_copy_uncached);
  CHECK(bypasses_cache(copier, 450, 300) == can_copy_uncached);
  CHECK_FALSE(copier.prefers_uncached(true));
  CHECK_FALSE(bypasses_cache(copier, 100, 300));
}
