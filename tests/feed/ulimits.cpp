// Under each resource limit the feed works, or gives an error that names the limit.
#include <sys/resource.h>

#include "feed/fixture.hpp"
#include "support/process.hpp"

namespace test {
namespace {

// A sanitizer maps terabytes, and has threads of its own.
#ifndef HEADRACE_SANITIZED

struct MemoryLimit {
  void allow(std::size_t bytes) const { limit_resource(resource, status_bytes(field) + bytes); }

  int resource;
  const char* field;
  const char* name;
};

constexpr MemoryLimit address_limit{RLIMIT_AS, "VmSize", "ulimit -v"};
constexpr MemoryLimit data_limit{RLIMIT_DATA, "VmData", "ulimit -d"};

// Epoch 1 has a batch that no test allows memory for.
Make numbered_with_giant(std::size_t size) {
  return [size](feed::BatchId id, feed::BatchWriter& out) {
    if (id.epoch != 1 || id.index != 0) return write_numbered(id, out, size);
    static_cast<void>(out.add("data", feed::DType::uint8, {128 * mib}));
  };
}

TEST_CASE("a worker that is short of memory serves a trainer that hoards, and names the limit for a giant") {
  const MemoryLimit limit = GENERATE(address_limit, data_limit);
  const Setting setting = limit.resource == RLIMIT_AS ? on_shm() : on_tcp();
  const Child worker{[&](const Line& parent) {
    const Crew crew{setting, serving(40, 2048 * mib), numbered_with_giant(large), 4};
    parent.say(crew.address());
    parent.hear();
    limit.allow(24 * mib);
    parent.say();
    for (;;) ::pause();
  }};
  feed::AnyLoader loader = make_loader(setting, {worker.line().hear()}, {.pool_bytes = 64 * mib});
  await_threads(loader, 4);
  worker.line().say();
  worker.line().hear();
  feed::Epoch epoch = loader.epoch(0);
  std::vector<feed::Batch> hoard;
  while (std::optional<feed::Batch> batch = next_of(epoch)) hoard.push_back(std::move(*batch));
  CHECK((hoard.size() == 40 && std::ranges::all_of(hoard, intact)));
  hoard.clear();

  feed::Epoch giants = loader.epoch(1);
  const Thrown error = next_error(giants);
  CHECK(error.code == hr::Errc::batch_failed);
  CHECK(contains(error.text, limit.name));
  CHECK(drain(loader.epoch(2)) == range(0, 40));
  CHECK(loader.stats().workers.at(0).losses == 0);
}

TEST_CASE("a trainer that is short of memory works in less, and names the limit for a giant") {
  const MemoryLimit limit = GENERATE(address_limit, data_limit);
  FOR_EACH_SETTING;
  const FarCrew far{setting, serving(40, 2048 * mib), numbered_with_giant(large)};
  check_in_child([&] {
    // The worker's slots are mapped here too.
    const bool maps_slots = setting.lends() && limit.resource == RLIMIT_AS;
    feed::AnyLoader loader = make_loader(
        setting, {far.address}, {.prefetch = maps_slots ? 4U : 32U, .borrow = limit.resource == RLIMIT_AS});
    await_threads(loader, 1);
    limit.allow(32 * mib);
    EXPECT(drain(loader.epoch(0)) == range(0, 40));
    EXPECT(stats_of(loader, far.address).losses == 0);
    feed::Epoch giants = loader.epoch(1);
    const Thrown error = next_error(giants);
    expect(contains(error.text, limit.name), error.text.c_str(), __FILE__, __LINE__);
    EXPECT(drain(loader.epoch(2)) == range(0, 40));
  });
}

TEST_CASE("a trainer with no addresses for a worker's slots has its batches copied instead of lent") {
  const FarCrew far{on_shm(), serving(40), numbered_with_giant(lendable)};
  check_in_child([&] {
    feed::AnyLoader loader = make_loader(on_shm(), {far.address});
    await_threads(loader, 1);
    // What is left is then under an eighth of the limit.
    const auto taken = hr::detail::Mapping::map(4096 * mib, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    address_limit.allow(128 * mib);
    feed::Epoch epoch = loader.epoch(0);
    for (int count = 0; count < 40; ++count) {
      const feed::Batch batch = take(epoch);
      EXPECT(intact(batch) && !batch.lent());
    }
    EXPECT(stats_of(loader, far.address).losses == 0);
  });
}

TEST_CASE("a thread that cannot start names the limit") {
  const std::string limit = GENERATE("ulimit -u", "ulimit -v");
  check_in_child([&] {
    give_up_root();
    // Stacks that earlier threads left behind would be reused.
    std::vector<feed::AnyLoader> loaders;
    limit == "ulimit -u" ? limit_resource(RLIMIT_NPROC, 1) : address_limit.allow(4 * mib);
    const Thrown for_loader = error_of([&] {
      for (int count = 0; count < 16; ++count) loaders.push_back(make_loader(on_tcp(), {}));
    });
    const Thrown for_worker =
        error_of([&] { const feed::AnyWorker worker{on_tcp().node(), "127.0.0.1:0", serving(1)}; });
    for (const Thrown& error : {for_loader, for_worker})
      expect(contains(error.text, limit), error.text.c_str(), __FILE__, __LINE__);
  });
}

TEST_CASE("the feed's threads do not take the stack that `ulimit -s` would give them") {
  check_in_child([] {
    // The limit is read only when a program starts, and becomes this default.
    pthread_attr_t attributes;
    ::pthread_attr_init(&attributes);
    ::pthread_attr_setstacksize(&attributes, 4096 * mib);
    EXPECT(::pthread_setattr_default_np(&attributes) == 0);
    address_limit.allow(1024 * mib);
    feed::AnyWorker worker{on_tcp().node(), "127.0.0.1:0", serving(2)};
    feed::AnyLoader loader = make_loader(on_tcp(), {worker.address()});
    feed::Epoch epoch = loader.epoch(0);
    repeat_until([&] { return worker.run(numbered(), 1ms) && epoch.wait(0s); });
    EXPECT(intact(take(epoch)));
  });
}

#endif

TEST_CASE("under `ulimit -f`, batches that fit are lent and the others are sent") {
  check_in_child([] {
    limit_resource(RLIMIT_FSIZE, large);
    const Crew crew{on_shm(), serving(10), [](feed::BatchId id, feed::BatchWriter& out) {
                      write_numbered(id, out, id.index == 5 ? 2 * large : lendable);
                    }};
    feed::AnyLoader loader = make_loader(on_shm(), {crew.address()});
    feed::Epoch epoch = loader.epoch(0);
    while (const std::optional<feed::Batch> batch = next_of(epoch))
      EXPECT(intact(*batch) && batch->lent() == (batch->id().index != 5));
  });
}

}  // namespace
}  // namespace test
