// A forked child sees the batches that were held at the fork as they were then.
#include <sys/resource.h>

#include <headrace/channel/extension.hpp>
#include <headrace/memory/fork_guard.hpp>

#include "feed/actor.hpp"
#include "support/process.hpp"
#include "support/runner.hpp"

namespace test {
namespace {

TEST_CASE("a child's batches stay as they were, while its parent reuses all its memory") {
  FOR_EACH_SETTING;
  const std::string landing = GENERATE("borrowed", "own pool", "fixed pool", "pinned", "caller's pool");
  INFO(landing);
  // Batches of this size share pages with their neighbours.
  constexpr std::size_t size = lendable + 64;
  feed::LoaderOptions options{.prefetch = 2, .borrow = landing == "borrowed"};
  if (landing == "fixed pool") options.pool_bytes = 4 * size;
  if (landing == "pinned") options.memory = hr::Memory::pinned;
  if (landing == "caller's pool") options.pool = hr::Pool{setting.node().allocate(4 * size)};
  const Thrown lock = error_of([&] { static_cast<void>(setting.node().allocate(2 * mib, options.memory)); });
  if (lock.code) return skip(lock.text);

  const FarCrew far{setting, serving(80, 16 * lendable), numbered(size)};
  feed::AnyLoader loader = make_loader(setting, {far.address}, std::move(options));
  feed::Epoch epoch = loader.epoch(0);
  std::vector<Child> children;
  for (std::uint64_t index = 0; index < 80; index += 8) {
    EXPECT(drain(epoch, 2) == range(index, index + 2));
    {
      const std::array held{take(epoch), take(epoch)};
      children.emplace_back([&](const Line& parent) {
        parent.hear();
        EXPECT(std::ranges::all_of(held, intact));
      });
      EXPECT(std::ranges::all_of(held, intact));
    }
    EXPECT(drain(epoch, 4) == range(index + 4, index + 8));
  }
  // The children hold more than the worker may lend, and it lends on.
  if (landing == "borrowed" && setting.lends()) CHECK(stats_of(loader, far.address).bytes_lent >= 30 * size);
  for (Child& child : children) {
    child.line().say();
    child.join();
  }
  CHECK(loader.stats().batches == 80);
}

TEST_CASE("a loan that a child may read is returned only to a worker that will not reuse it") {
  const bool keepable = GENERATE(true, false);
  Actor worker{on_shm()};
  feed::AnyLoader loader = make_loader(on_shm(), {worker.listener.address()}, {.prefetch = 2});
  feed::Epoch epoch = loader.epoch(0);
  const std::array requests{worker.await_request(2), worker.receive<wire::Ask>().value().request};
  hr::Buffer slot = worker.node.allocate(lendable);
  hr::detail::Region& region = *hr::detail::Internals::of(slot).get()->region;
  REQUIRE(hr::detail::export_region(worker.channel, region));
  Bytes header;
  wire::append_entry(header, "data", feed::DType::uint8, std::array{std::int64_t{lendable}});
  for (const std::uint64_t request : requests) {
    worker.send(wire::Ready{
        .request = request, .size = lendable, .region = region.id(), .header = header, .keepable = keepable});
  }

  feed::Batch exposed = take(epoch);
  Child{[](const Line&) {}}.join();
  exposed = {};
  if (keepable) {
    const wire::Drop drop = worker.receive<wire::Drop>().value();
    CHECK((drop.request == requests[0] && drop.keep));
  }
  // This one was only prefetched at the fork.
  CHECK(take(epoch).lent());
  const wire::Drop drop = worker.receive<wire::Drop>().value();
  CHECK((drop.request == requests[1] && !drop.keep));
}

TEST_CASE("a fork copies only the pages of a batch, wherever its pool lies") {
  using hr::detail::huge_page;
  const auto allocate = [] { return hr::detail::Region::allocate(huge_page, hr::Memory::host, true); };
  std::unique_ptr<hr::detail::Region> pool = allocate();
  if (pool->file_page_size() == huge_page) return skip("reserved huge pages are copied whole");
  // Each spacer moves the pool by a page, until it lies as one of huge pages would.
  std::vector<hr::detail::Mapping> spacers;
  while (reinterpret_cast<std::uintptr_t>(pool->bytes().data()) % huge_page != 0 && spacers.size() < 1024) {
    pool.reset();
    spacers.push_back(hr::detail::Mapping::map(huge_page + hr::detail::page_size(), PROT_NONE,
                                               MAP_PRIVATE | MAP_ANONYMOUS, -1));
    pool = allocate();
  }
  const hr::detail::ForkSnapshot snapshot{*pool, pool->bytes().first(64)};
  Child child{[&](const Line& parent) {
    parent.hear();
    EXPECT(pool->bytes().front() == std::byte{0} && pool->bytes().back() == std::byte{1});
  }};
  std::ranges::fill(pool->bytes(), std::byte{1});
  child.line().say();
  child.join();
  CHECK(pool->shared());
}

#ifndef HEADRACE_SANITIZED
TEST_CASE("a batch that there is no memory to copy does not kill the child") {
  check_in_child([] {
    const auto pool = hr::detail::Region::allocate(33 * mib, hr::Memory::host, true);
    const hr::detail::ForkSnapshot giant{*pool, pool->bytes().first(32 * mib + 64)};
    const hr::detail::ForkSnapshot neighbour{*pool, pool->bytes().subspan(32 * mib + 64)};
    pool->bytes().back() = std::byte{7};
    limit_resource(RLIMIT_AS, status_bytes("VmSize") + 8 * mib);
    Child{[&](const Line&) { EXPECT(pool->bytes().back() == std::byte{7}); }}.join();
  });
}
#endif

}  // namespace
}  // namespace test
