// DPDK opens descriptors on a thread of its own, in a process that may have closed the standard ones.
#include "dpdk/harness/backends.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"

namespace test {
namespace {

TEST_CASE("output to a closed standard descriptor reaches nothing of DPDK's") {
  check_in_child([] {
    for (const int fd : {0, 1, 2}) ::close(fd);
    Link link{dpdk_backend()};
    EXPECT(link.carries(large));
    for (const int fd : {0, 1, 2}) EXPECT(::write(fd, "stray!\n", 8) < 0 && errno == EBADF);
    EXPECT(link.carries(large));
  });
}

}  // namespace
}  // namespace test
