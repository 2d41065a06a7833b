// How a worker gives a batch that must be made alone its turn.
#include <headrace/feed/worker/isolation.hpp>

#include "plan/driver.hpp"

namespace test::plan {
namespace {

TEST_CASE("jobs that must be alone take turns, and a job that hangs holds the others up only for a while") {
  using Turn = Isolation::Action;
  Isolation isolation;
  for (std::uint64_t trainer = 1; trainer <= 3; ++trainer) isolation.add({.trainer = trainer, .request = 1});
  isolation.remove(2, 1);
  const Instant start{1h};
  const Instant idle = Instant::min();
  CHECK(isolation.advance(start, false, start) == Turn::pause);
  CHECK(isolation.advance(start + 1s, false, start) == Turn::none);
  CHECK(isolation.advance(start + 2s, false, idle) == Turn::admit);
  CHECK(isolation.advance(start + 2s, false, idle) == Turn::none);
  CHECK(isolation.advance(start + 3s, false, idle) == Turn::start);
  CHECK(isolation.advance(start + 33s, false, start + 3s) == Turn::none);
  CHECK(isolation.advance(start + 34s, false, start + 3s) == Turn::resume);

  CHECK(isolation.present().trainer == 3);
  CHECK(isolation.advance(start + 34s, false, start + 3s) == Turn::pause);
  CHECK(isolation.advance(start + 34s, false, start + 3s) == Turn::admit);
  CHECK(isolation.advance(start + 35s, true, start + 3s) == Turn::resume);
  CHECK(isolation.empty());
}

}  // namespace
}  // namespace test::plan
