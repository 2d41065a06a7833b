// A worker that is told to go, and first delivers what it was asked for.
#include <headrace/feed/worker/drain.hpp>

#include "feed/actor.hpp"

namespace test {
namespace {

void await_stop(feed::AnyWorker& worker) {
  sleep_until([&] { return !worker.run(numbered(lendable), 0s); });
}

void await_no_threads(Actor& trainer) {
  repeat_until([&] { return trainer.receive<wire::Status>().value().threads == 0; });
}

TEST_CASE("a drain lasts until no trainer is owed a batch and all are quiet, or until its limit") {
  const hr::detail::Instant start{100s};
  wire::Drain drain{start, 20s};
  CHECK(drain.is_over(false, start));
  drain.on_trainer(false, start - 50s, start);
  CHECK(!drain.is_over(true, start + 900ms));
  CHECK(drain.is_over(true, start + 1100ms));

  drain.on_trainer(true, start - 50s, start + 5s);
  drain.on_trainer(false, start - 50s, start + 5s);
  CHECK(!drain.is_over(true, start + 5900ms));
  drain.on_trainer(false, start + 5500ms, start + 6s);
  CHECK(!drain.is_over(true, start + 6400ms));
  CHECK(drain.is_over(true, start + 6600ms));

  drain.on_trainer(true, start + 20s, start + 20s);
  CHECK(drain.is_over(true, start + 20s));
}

TEST_CASE("a draining worker delivers its queue, and its successor makes the rest", "[transport]") {
  FOR_EACH_SETTING;
  Brake brake;
  std::array<std::atomic<int>, 12> times_made{};
  const Make counted = [&](feed::BatchId id, feed::BatchWriter& out) {
    ++times_made.at(id.index);
    brake.hold();
    write_numbered(id, out, lendable);
  };
  Crew leaving{setting, serving(12), counted, 3};
  const std::string address = leaving.address();
  feed::AnyLoader loader = make_loader(setting, {address}, {.prefetch = 4, .prefetch_next_epoch = false});
  await_threads(loader, 3);
  feed::Epoch epoch = loader.epoch(0);
  sleep_until([&] { return brake.held() == 3; });
  leaving.worker.drain(hr::forever);
  await_threads(loader, 0);
  brake.release();
  CHECK(drain(epoch, 4) == range(0, 4));
  sleep_until([&] { return stats_of(loader, address).state != feed::WorkerState::ready; });
  await_stop(leaving.worker);
  CHECK(times_made.at(4) == 0);

  const Crew successor{setting, serving(12), counted, 1, address};
  CHECK(drain(epoch) == range(4, 12));
  CHECK(std::ranges::all_of(times_made, [](const std::atomic<int>& times) { return times == 1; }));
  CHECK(loader.stats().asked_again == 0);
  CHECK(loader.stats().failures == 0);
}

TEST_CASE("a drain makes no batch of a place twice") {
  Brake brake;
  std::atomic<int> made{0};
  const Make counted = [&](feed::BatchId id, feed::BatchWriter& out) {
    ++made;
    brake.hold();
    write_numbered(id, out);
  };
  Crew leaving{on_tcp(), taking_arguments(), counted};
  feed::AnyLoader loader = make_loader(on_tcp(), {});
  loader.add_worker(leaving.address(), 0);
  feed::Epoch epoch = loader.open_epoch(0);
  for (int count = 0; count < 6; ++count) epoch.request({}, 0);
  sleep_until([&] { return brake.held() == 1; });
  leaving.worker.drain(hr::forever);
  await_threads(loader, 0);
  // The port is free by now, though its first holder is still at work.
  const Crew successor{on_tcp(), taking_arguments(), counted, 1, leaving.address()};
  brake.release();
  CHECK(drain(epoch, 6) == range(0, 6));
  CHECK(made == 6);
  CHECK(loader.stats().asked_again == 0);
}

TEST_CASE("a trainer of the first release is served to the end of a drain, even a request that crossed it") {
  Crew crew{on_tcp(), serving(10)};
  Actor trainer{on_tcp()};
  trainer.channel = trainer.node.connect(crew.address());
  trainer.send(wire::Ask{.request = 1, .batch = {.index = 3}});
  REQUIRE(trainer.receive<wire::Ready>());
  crew.worker.drain(hr::forever);
  await_no_threads(trainer);
  trainer.send(wire::Ask{.request = 2, .batch = {.index = 4}});
  REQUIRE(trainer.receive<wire::Ready>());
  for (const std::uint64_t request : Indices{1, 2}) {
    Bytes payload(small);
    hr::Request receive = trainer.channel.recv(hr::Tag{request}, payload);
    trainer.send(wire::Fetch{request});
    CHECK(!receive.wait(patience()).error);
    CHECK(matches(std::span{payload}.subspan(64), seed_of({.index = request + 2})));
  }
  CHECK(trainer.is_dropped());
  await_stop(crew.worker);
}

TEST_CASE("a trainer that never fetches holds a drain up only until its limit") {
  Crew crew{on_tcp(), serving(10)};
  Actor trainer{on_tcp()};
  trainer.channel = trainer.node.connect(crew.address());
  trainer.send(wire::Ask{.request = 1});
  REQUIRE(trainer.receive<wire::Ready>());
  crew.worker.drain(50ms);
  crew.worker.drain(hr::forever);
  CHECK(trainer.is_dropped());
  await_stop(crew.worker);
}

TEST_CASE("a borrowed batch does not hold up a drain, and outlives it") {
  Crew crew{on_shm(), serving(1), one_epoch_of(numbered(lendable))};
  feed::AnyLoader loader = make_loader(on_shm(), {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  const feed::Batch batch = take(epoch);
  CHECK(batch.lent());
  crew.worker.drain(hr::forever);
  await_stop(crew.worker);
  CHECK(intact(batch));
}

}  // namespace
}  // namespace test
