// Pools and their leases.
#include <random>

#include "support/catch.hpp"
#include "support/link.hpp"
#include "support/nodes.hpp"
#include "support/process.hpp"

namespace test {
namespace {

hr::Pool pool_of(std::size_t size) { return hr::Pool{make_node<TcpNode>({}).allocate(size)}; }

bool aligned(const hr::Buffer& lease) {
  return reinterpret_cast<std::uintptr_t>(lease.bytes().data()) % 64 == 0;
}

TEST_CASE("a lease has its exact size, and takes a multiple of 64 bytes") {
  hr::Pool pool = pool_of(4 * kib);
  CHECK(pool.capacity() == 4 * kib);
  {
    const hr::Buffer first = pool.acquire(1);
    const hr::Buffer second = pool.acquire(65);
    const hr::Buffer empty = pool.acquire(0);
    CHECK(first.size() == 1);
    CHECK(second.size() == 65);
    CHECK(empty.size() == 0);
    CHECK(aligned(first));
    CHECK(aligned(second));
    CHECK(pool.available() == 4 * kib - 64 - 128);
  }
  CHECK(pool.available() == 4 * kib);
}

TEST_CASE("the capacity is a hard cap, and all of it can be leased") {
  const std::size_t capacity = GENERATE(as<std::size_t>{}, 100U, 4 * kib, mib + 1);
  CAPTURE(capacity);
  hr::Pool pool = pool_of(capacity);
  CHECK_FALSE(pool.try_acquire(capacity + 1).has_value());
  CHECK_FALSE(pool.try_acquire(SIZE_MAX).has_value());
  CHECK(thrown_by([&] { return pool.acquire(capacity + 1); }).code == hr::Errc::short_buffer);

  const hr::Buffer all = pool.acquire(capacity);
  CHECK(pool.available() == 0);
  CHECK_FALSE(pool.try_acquire(1).has_value());
  const Thrown error = thrown_by([&] { return pool.acquire(1); });
  CHECK(error.code == hr::Errc::pool_exhausted);
  CHECK(contains(error.text, "held"));
}

TEST_CASE("a pool over unaligned memory gives aligned leases within it") {
  hr::AnyNode node = make_node<TcpNode>({});
  hr::Buffer memory = node.allocate(4 * kib);
  hr::Pool pool{node.adopt(memory.slice(3, 1000).bytes())};
  std::vector<hr::Buffer> leases;
  while (std::optional<hr::Buffer> lease = pool.try_acquire(50)) {
    CHECK(aligned(*lease));
    fill(lease->bytes(), 1);
    leases.push_back(std::move(*lease));
  }
  CHECK(leases.size() >= 14);
  CHECK(all_zero(memory.slice(0, 3).bytes()));
  CHECK(all_zero(memory.slice(1003).bytes()));
}

TEST_CASE("random leases never overlap, and the pieces join up again") {
  hr::Pool pool = pool_of(mib);
  std::mt19937_64 random{1};
  std::vector<hr::Buffer> leases(64);
  std::vector<std::uint64_t> seeds(leases.size());
  std::size_t granted = 0;
  for (std::uint64_t round = 0; round < 20'000; ++round) {
    const std::size_t slot = random() % leases.size();
    EXPECT(matches(leases[slot].bytes(), seeds[slot]));
    leases[slot] = pool.try_acquire(1 + random() % (40 * kib)).value_or(hr::Buffer{});
    fill(leases[slot].bytes(), seeds[slot] = round);
    if (leases[slot].size() != 0) ++granted;
  }
  CHECK(granted > 10'000);
  leases.clear();
  CHECK(pool.try_acquire(mib).has_value());
}

TEST_CASE("the memory is freed with the last of the pool and its leases") {
  hr::Pool pool = pool_of(bulk);
  hr::Buffer lease = pool.acquire(small);
  const std::size_t held = status_bytes("VmSize");
  destroy(pool);
  fill(lease.bytes(), 1);
  CHECK(status_bytes("VmSize") > held - bulk / 2);
  destroy(lease);
  CHECK(status_bytes("VmSize") < held - bulk / 2);
}

TEST_CASE("a moved-from pool gives invalid_handle") {
  hr::Pool pool = pool_of(small);
  destroy(pool);
  CHECK(thrown_by([&] { return pool.acquire(1); }).code == hr::Errc::invalid_handle);
}

}  // namespace
}  // namespace test
