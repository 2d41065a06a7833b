// Workers and trainers that die, freeze or straggle.
#include <csignal>

#include "feed/fixture.hpp"

namespace test {
namespace {

TEST_CASE("10,000 batches come once each, with one worker killed and one frozen") {
  FOR_EACH_SETTING;
  const Make mixed = [](feed::BatchId id, feed::BatchWriter& out) {
    write_numbered(id, out, id.index % 50 == 0 ? lendable : 256);
  };
  const FarCrew sound{setting, serving(10'000), mixed};
  FarCrew killed{setting, serving(10'000), mixed};
  const FarCrew frozen{setting, serving(10'000), mixed};
  feed::AnyLoader loader = make_loader(setting, {sound.address, killed.address, frozen.address},
                                       {.prefetch = 32, .worker_timeout = 500ms});
  await_threads(loader, 3);
  feed::Epoch epoch = loader.epoch(0);
  Indices seen = drain(epoch, 2000);
  // Slowly enough that the epoch outlasts the wait.
  const auto train_until = [&](const std::function<bool(const feed::WorkerStats&)>& done) {
    sleep_until([&] {
      seen.push_back(drain(epoch, 1).at(0));
      std::this_thread::sleep_for(3ms);
      return done(stats_of(loader, frozen.address));
    });
  };

  killed.process.kill();
  seen = joined(seen, drain(epoch, 2000));
  frozen.process.freeze();
  train_until([](const feed::WorkerStats& worker) { return contains(worker.reason, "silent"); });
  const std::uint64_t before = stats_of(loader, frozen.address).batches;
  frozen.process.thaw();
  train_until([&](const feed::WorkerStats& worker) { return worker.batches > before; });

  CHECK((joined(seen, drain(epoch)) == range(0, 10'000)));
  CHECK(loader.stats().asked_again > 0);
  // It is refused if another test's worker has got its port.
  CHECK(stats_of(loader, killed.address).state != feed::WorkerState::ready);
  CHECK(stats_of(loader, killed.address).losses > 0);
  CHECK(stats_of(loader, frozen.address).losses > 0);
}

TEST_CASE("a killed worker's batches are asked of another", "[transport]") {
  FOR_EACH_SETTING;
  FarCrew doomed{setting, serving(30), [](feed::BatchId id, feed::BatchWriter& out) {
                   if (id.index == 10) static_cast<void>(std::raise(SIGKILL));
                   write_numbered(id, out, large);
                 }};
  const Crew heir{setting, serving(30), numbered(large)};
  feed::AnyLoader loader = make_loader(setting, {doomed.address}, {.prefetch = 4});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 7) == range(0, 7));
  sleep_until([&] { return stats_of(loader, doomed.address).losses == 1; });
  loader.add_worker(heir.address());
  CHECK(drain(epoch) == range(7, 30));
  CHECK(loader.stats().asked_again > 0);
}

TEST_CASE("a worker that thaws in time has its late copies dropped", "[transport]") {
  FOR_EACH_SETTING;
  const FarCrew frozen{setting, serving(30), one_epoch_of(numbered(lendable))};
  const Crew sound{setting, serving(30), one_epoch_of(numbered(lendable))};
  feed::AnyLoader loader = make_loader(setting, {frozen.address, sound.address()});
  await_threads(loader, 2);
  frozen.process.freeze();
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 15) == range(0, 15));
  frozen.process.thaw();
  sleep_until([&] { return loader.stats().late_copies > 0; });
  CHECK(drain(epoch) == range(15, 30));
  CHECK(stats_of(loader, frozen.address).losses == 0);
  sleep_until([&] { return loader.stats().memory_used == 0; });
}

TEST_CASE("a callback that does not return holds nothing up") {
  Brake brake;
  // From the start, or once the worker has shown itself to be quick.
  const int good = GENERATE(0, 1);
  std::atomic<int> made{0};
  const Crew stuck{on_tcp(), serving(100), [&](feed::BatchId id, feed::BatchWriter& out) {
                     if (made++ == good) brake.hold();
                     write_numbered(id, out);
                   }};
  const Crew sound{on_tcp(), serving(100)};
  feed::AnyLoader loader = make_loader(on_tcp(), {stuck.address()});
  feed::Epoch epoch = loader.epoch(0);
  sleep_until([&] { return brake.held() == 1; });
  loader.add_worker(sound.address());
  CHECK(drain(epoch) == range(0, 100));
  CHECK(drain(loader.epoch(1)) == range(0, 100));
  CHECK(stats_of(loader, stuck.address()).losses == 0);
  CHECK(loader.stats().failures == 0);
  brake.release();
}

TEST_CASE("one straggling batch is made again elsewhere") {
  Brake brake;
  std::atomic<bool> first{true};
  const Make make = [&](feed::BatchId id, feed::BatchWriter& out) {
    if (id.index == 20 && first.exchange(false)) brake.hold();
    write_numbered(id, out);
  };
  const Crew one{on_tcp(), serving(60), make, 2};
  const Crew other{on_tcp(), serving(60), make, 2};
  feed::AnyLoader loader = make_loader(on_tcp(), {one.address(), other.address()});
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 40) == range(0, 40));
  CHECK(loader.stats().asked_again > 0);
  brake.release();
  sleep_until([&] { return loader.stats().late_copies > 0; });
  CHECK(drain(epoch) == range(40, 60));
}

TEST_CASE("a batch that takes longer than every timeout is not a death") {
  std::atomic<int> made{0};
  const Crew crew{on_tcp(), serving(1), one_epoch_of([&](feed::BatchId id, feed::BatchWriter& out) {
                    ++made;
                    std::this_thread::sleep_for(1200ms);
                    write_numbered(id, out);
                  })};
  feed::AnyLoader loader = make_loader(
      on_tcp(), {crew.address()}, {.no_worker_timeout = 0s, .worker_timeout = 800ms, .hold_timeout = 0s});
  await_threads(loader, 1);
  CHECK(drain(loader.epoch(0)) == Indices{0});
  CHECK(made == 1);
  CHECK(stats_of(loader, crew.address()).losses == 0);
}

// A trainer in a process of its own. It says when it has asked for batches, and then checks that each comes.
Child start_trainer(const Setting& setting, const std::function<void(const feed::AnyLoader&)>& at_end) {
  return Child{[&](const Line& parent) {
    feed::AnyLoader loader =
        make_loader(setting, {parent.hear()}, {.seed = 1, .prefetch = 16, .worker_timeout = 800ms});
    feed::Epoch epoch = loader.epoch(0);
    EXPECT(drain(epoch, 1) == Indices{0});
    parent.say();
    EXPECT(drain(epoch) == range(1, 30));
    at_end(loader);
  }};
}

// Holds the second batch of that trainer.
Make braking(Brake& brake) {
  return [&](feed::BatchId id, feed::BatchWriter& out) {
    if (id.seed == 1 && id.index == 1) brake.hold();
    write_numbered(id, out, lendable);
  };
}

TEST_CASE("a trainer that was stopped does not blame its worker") {
  Child trainer = start_trainer(
      on_tcp(), [](const feed::AnyLoader& loader) { EXPECT(loader.stats().workers.at(0).losses == 0); });
  Brake brake;
  const Crew crew{on_tcp(), serving(30), braking(brake)};
  trainer.line().say(crew.address());
  trainer.line().hear();
  trainer.freeze();
  std::this_thread::sleep_for(1s);
  trainer.thaw();
  brake.release();
  CHECK_NOTHROW(trainer.join());
}

TEST_CASE("a stopped trainer does not starve another of the worker's memory") {
  FOR_EACH_SETTING;
  Child trainer = start_trainer(setting, [](const feed::AnyLoader&) {});
  Brake brake;
  const Crew crew{setting, serving(30, 4 * lendable), braking(brake)};
  trainer.line().say(crew.address());
  trainer.line().hear();
  // Its requests are on their way, and more than the worker has room for.
  std::this_thread::sleep_for(a_moment());
  trainer.freeze();
  brake.release();
  std::this_thread::sleep_for(a_moment());
  feed::AnyLoader loader = make_loader(setting, {crew.address()});
  CHECK(drain(loader.epoch(0)) == range(0, 30));
  trainer.thaw();
  CHECK_NOTHROW(trainer.join());
}

TEST_CASE("a killed trainer leaves its worker whole") {
  FOR_EACH_SETTING;
  Child trainer = start_trainer(setting, [](const feed::AnyLoader&) {});
  Brake brake;
  const Crew crew{setting, serving(30, 2 * lendable), braking(brake)};
  trainer.line().say(crew.address());
  trainer.line().hear();
  trainer.kill();
  brake.release();
  feed::AnyLoader loader = make_loader(setting, {crew.address()});
  CHECK(drain(loader.epoch(0)) == range(0, 30));
}

}  // namespace
}  // namespace test
