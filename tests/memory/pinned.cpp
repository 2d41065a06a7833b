// Pinned memory, as the kernel sees it.
#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include <random>

#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"
#include "support/runner.hpp"

namespace test {
namespace {

Backend any_backend() { return GENERATE(false, true) ? Backend::of<ShmNode>() : Backend::of<TcpNode>(); }

std::size_t page_size() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

std::size_t locked() { return status_bytes("VmLck"); }

// Asks the kernel, since root may or may not be exempt from the limit.
bool may_lock(std::span<std::byte> bytes) {
  return ::syscall(SYS_mlock, bytes.data(), bytes.size()) == 0 &&
         ::syscall(SYS_munlock, bytes.data(), bytes.size()) == 0;
}

TEST_CASE("a pinned pool locks its size and no more, however it is used, and gives it back") {
  hr::AnyNode node = any_backend().node();
  // Just over a power of two, where rounding up would waste the most.
  const std::size_t size = (may_lock(node.allocate(130 * mib).bytes()) ? 129 * mib : 4 * mib + 512 * kib) + 1;
  CAPTURE(size);
  const std::size_t before = locked();
  {
    hr::Pool pool{node.allocate(size, hr::Memory::pinned)};
    CHECK(locked() - before == size - 1 + page_size());

    std::mt19937_64 random{1};
    std::array<hr::Buffer, 3> batches;
    for (std::size_t round = 0; round < 1000; ++round) {
      hr::Buffer& batch = batches.at(round % batches.size());
      batch = hr::Buffer{};
      batch = pool.acquire(1 + random() % (size / 6));
      EXPECT(batch.memory() == hr::Memory::pinned);
    }
    CHECK(locked() - before == size - 1 + page_size());
  }
  CHECK(locked() == before);
}

TEST_CASE("adopted memory stays locked for as long as any buffer needs it") {
  hr::AnyNode node = any_backend().node();
  const std::size_t page = page_size();
  const std::size_t before = locked();
  hr::Buffer memory = node.allocate(4 * page);
  CHECK(locked() == before);

  // The two share the second page, and the kernel does not count locks.
  hr::Buffer first = node.adopt(memory.slice(1, page + 10).bytes(), hr::Memory::pinned);
  hr::Buffer second = node.adopt(memory.slice(page + 20, page).bytes(), hr::Memory::pinned);
  CHECK(first.memory() == hr::Memory::pinned);
  CHECK(locked() - before == 3 * page);
  destroy(first);
  CHECK(locked() - before == 2 * page);
  destroy(second);
  CHECK(locked() == before);
}

TEST_CASE("passing the memlock limit gives the limit, the need and the remedy") {
  const Backend chosen = any_backend();
  check_in_child([&] {
    limit_locked_memory(64 * kib);
    hr::AnyNode node = chosen.node();
    hr::Buffer own = node.allocate(64 * mib);
    const std::size_t descriptors = open_descriptors().size();
    for (const Thrown& error : {thrown_by([&] { return node.allocate(64 * mib, hr::Memory::pinned); }),
                                thrown_by([&] { return node.adopt(own.bytes(), hr::Memory::pinned); })}) {
      EXPECT_CODE(error.code, hr::Errc::memlock_limit);
      EXPECT(contains(error.text, "64 KiB"));
      EXPECT(contains(error.text, "64 MiB"));
      EXPECT(contains(error.text, "ulimit -l"));
    }
    EXPECT(open_descriptors().size() == descriptors);
    EXPECT(locked() == 0);
    EXPECT(node.allocate(64 * kib, hr::Memory::pinned).size() == 64 * kib);
  });
}

TEST_CASE("memory can be bound to a NUMA node that exists") {
  if (int mode = 0; ::syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) != 0) {
    return skip("NUMA policies are not allowed here");
  }
  hr::AnyNode node = any_backend().node();
  unsigned here = 0;
  checked(::syscall(SYS_getcpu, nullptr, &here, nullptr), "getcpu");
  for (const hr::Memory kind : {hr::Memory::host, hr::Memory::pinned}) {
    const hr::Memory bound = kind.on_numa_node(static_cast<int>(here));
    hr::Buffer buffer = node.allocate(mib, bound);
    int mode = 0;
    checked(::syscall(SYS_get_mempolicy, &mode, nullptr, 0, buffer.bytes().data(), MPOL_F_ADDR),
            "get_mempolicy");
    CHECK(mode == MPOL_BIND);
    CHECK(buffer.memory() == bound);

    const Thrown error = thrown_by([&] { return node.allocate(mib, kind.on_numa_node(999)); });
    CHECK(error.code == hr::Errc::bad_option);
    CHECK(contains(error.text, "999"));
  }
}

}  // namespace
}  // namespace test
