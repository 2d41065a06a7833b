// Memory that a child has inherited.
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"

namespace test {
namespace {

TEST_CASE("an inherited pool leases nothing, and the parent's is unharmed") {
  hr::Pool pool{make_node<ShmNode>({}).allocate(2 * small)};
  hr::Buffer held = pool.acquire(small);
  fill(held.bytes(), 1);
  check_in_child([&] {
    destroy(held);  // the parent still holds it, so it must not come up for lease here
    EXPECT(!pool.try_acquire(small));
    EXPECT_CODE(thrown_by([&] { return pool.acquire(small); }).code, hr::Errc::forked);
    destroy(pool);

    hr::Pool own{make_node<ShmNode>({}).allocate(small)};
    fill(own.acquire(small).bytes(), 2);
  });
  CHECK(matches(held.bytes(), 1));
  CHECK(pool.available() == small);
  CHECK(pool.try_acquire(small).has_value());
}

}  // namespace
}  // namespace test
