// Batches that crash or hang their workers, or never arrive.
#include <csignal>
#include <deque>
#include <headrace/feed/worker/isolation.hpp>
#include <headrace/feed/worker/job_queue.hpp>

#include "feed/actor.hpp"

namespace test {
namespace {

TEST_CASE("a batch that crashes its workers costs three, and no other rank's batch") {
  FOR_EACH_SETTING;
  const Make make = [](feed::BatchId id, feed::BatchWriter& out) {
    if (id.index == 20) static_cast<void>(std::raise(SIGKILL));
    std::this_thread::sleep_for(2ms);
    write_numbered(id, out);
  };
  std::deque<FarCrew> crews;
  std::vector<std::string> addresses;
  while (crews.size() < 5) addresses.push_back(crews.emplace_back(setting, serving(60), make).address);
  // A busy machine makes batches late, and one that is moved just as it starts can cost a fourth worker.
  const auto rank_of = [&](std::uint32_t rank) {
    return make_loader(
        setting, addresses,
        {.rank = rank, .world_size = 2, .on_error = feed::OnError::skip, .second_tries = false});
  };
  feed::AnyLoader even = rank_of(0);
  feed::AnyLoader odd = rank_of(1);
  await_threads(even, 5);
  await_threads(odd, 5);
  feed::Epoch epoch = even.epoch(0);
  CHECK(drain(even.epoch(0), 8) == range(0, 16, 2));
  CHECK(drain(odd.epoch(0)) == range(1, 60, 2));
  CHECK(drain(epoch) == joined(range(16, 20, 2), range(22, 60, 2)));
  CHECK(contains(even.stats().last_failure, "batch 20 of epoch 0 failed because 3 workers were lost"));
  CHECK(odd.stats().failures == 0);
  await_threads(even, 2);
}

TEST_CASE("a loader that has lost its last worker names the batch that they had") {
  const Make make = [](feed::BatchId, feed::BatchWriter&) { static_cast<void>(std::raise(SIGKILL)); };
  const FarCrew one{on_tcp(), serving(1), make};
  const FarCrew other{on_tcp(), serving(1), make};
  feed::AnyLoader loader = make_loader(on_tcp(), {one.address, other.address}, {.no_worker_timeout = 100ms});
  await_threads(loader, 2);
  feed::Epoch epoch = loader.epoch(0);
  const Thrown error = next_error(epoch);
  CHECK(error.code == hr::Errc::no_worker);
  CHECK(contains(error.text, "batch 0 of epoch 0"));
}

TEST_CASE("a batch that is stuck is named by the stats, and made on an idle thread of its worker") {
  Brake brake;
  std::atomic<bool> first{true};
  const Crew crew{on_tcp(), serving(10),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index == 3 && first.exchange(false)) brake.hold();
                    write_numbered(id, out);
                  },
                  4};
  const bool second_tries = GENERATE(true, false);
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.second_tries = second_tries});
  await_threads(loader, 4);
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 3) == range(0, 3));
  if (!second_tries) {
    CHECK(!epoch.wait(200ms));
    const feed::AwaitedBatch awaited = loader.stats().awaited.value();
    CHECK(awaited.id == feed::BatchId{0, 0, 3});
    CHECK(awaited.worker == crew.address());
    CHECK(awaited.age > 0ms);
    CHECK(loader.stats().asked_again == 0);
    brake.release();
  }
  CHECK(drain(epoch) == range(3, 10));
  const feed::LoaderStats stats = loader.stats();
  CHECK(!stats.awaited);
  // A second try may land before the trainer has come to wait.
  CHECK((second_tries || stats.wait_time.p99 >= 10ms));
  CHECK(stats.make_time.p50 > 0ms);
  brake.release();
}

TEST_CASE("a batch that outlasts batch_timeout is skipped, and a worker with no thread left is an error") {
  Brake brake;
  const Crew crew{on_tcp(), serving(10),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index == 3 || id.index == 7) brake.hold();
                    write_numbered(id, out);
                  },
                  2};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()},
                                       {.on_error = feed::OnError::skip,
                                        .no_worker_timeout = 200ms,
                                        .batch_timeout = 1s,
                                        .second_tries = false});
  await_threads(loader, 2);
  feed::Epoch epoch = loader.epoch(0);
  CHECK(drain(epoch, 6) == Indices{0, 1, 2, 4, 5, 6});
  const Thrown error = next_error(epoch);
  CHECK(error.code == hr::Errc::no_worker);
  CHECK(contains(error.text, "batch_timeout"));
  CHECK(contains(loader.stats().last_failure, "batch 7 of epoch 0"));
  brake.release();
  sleep_until([&] { return loader.stats().late_copies == 2; });
  CHECK(drain(epoch) == range(8, 10));
}

TEST_CASE("a worker that is stopped for longer than batch_timeout fails no batch") {
  // It goes on after the thaw for long enough to be asked how long it has run.
  const FarCrew crew{on_tcp(), serving(1), one_epoch_of([](feed::BatchId id, feed::BatchWriter& out) {
                       std::this_thread::sleep_for(100ms);
                       static_cast<void>(std::raise(SIGSTOP));
                       std::this_thread::sleep_for(200ms);
                       write_numbered(id, out);
                     })};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address}, {.batch_timeout = 1s});
  await_threads(loader, 1);
  feed::Epoch epoch = loader.epoch(0);
  CHECK(!epoch.wait(1500ms));
  sleep_until([&] {
    crew.process.thaw();
    return epoch.wait(1ms);
  });
  CHECK(drain(epoch) == Indices{0});
}

TEST_CASE("connections that all fail end in an error that gives the reason, and blames no batch") {
  Child worker{[](const Line& parent) {
    Actor actor{on_tcp()};
    parent.say(actor.listener.address());
    for (;;) {
      actor.await_request(1);
      // Only a loader may send this.
      actor.send(wire::Ping{});
      EXPECT(actor.is_dropped());
    }
  }};
  feed::AnyLoader loader = make_loader(on_tcp(), {worker.line().hear()},
                                       {.on_error = feed::OnError::skip, .no_worker_timeout = 1500ms});
  feed::Epoch epoch = loader.epoch(0);
  const Thrown error = next_error(epoch);
  CHECK(error.code == hr::Errc::no_worker);
  CHECK(contains(error.text, "does not speak"));
  CHECK(!contains(error.text, "batch 0"));
  CHECK(loader.stats().failures == 0);
}

TEST_CASE("a worker makes a batch alone only when its other work is done, and says so first") {
  Brake brake;
  std::atomic<int> made{0};
  const Crew crew{on_tcp(), serving(10),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index == 0) brake.hold();
                    ++made;
                    write_numbered(id, out);
                  },
                  3};
  Actor trainer{on_tcp()};
  trainer.channel = trainer.node.connect(crew.address());
  CHECK(trainer.receive<wire::Status>().value().reports);
  trainer.send(wire::Ask{.request = 1, .report = true});
  CHECK(trainer.receive<wire::Started>().value().request == 1);
  trainer.send(wire::Ask{.request = 2, .batch = {.index = 1}, .alone = true});
  std::this_thread::sleep_for(a_moment());
  CHECK(made == 0);
  brake.release();
  CHECK(trainer.receive<wire::Admitted>().value().request == 2);
  trainer.send(wire::Ask{.request = 3, .batch = {.index = 2}});
  CHECK(trainer.receive<wire::Ready>().value().request == 2);
  CHECK(made == 2);
  trainer.send(wire::Drop{2});
  CHECK(trainer.receive<wire::Ready>().value().request == 3);
}

TEST_CASE("a batch that is made but not yet offered holds up one that must be made alone") {
  using Action = wire::Isolation::Action;
  hr::AnyNode node = on_tcp().node();
  wire::JobQueue jobs{node, mib, false};
  wire::Isolation isolation;
  const auto advance = [&] {
    return isolation.advance(std::chrono::steady_clock::now(), false, jobs.latest_start());
  };
  jobs.add({.request = 1, .id = {}});
  auto batch = jobs.next({});
  isolation.add({.request = 2, .id = {}});
  CHECK(advance() == Action::pause);
  CHECK(advance() == Action::none);
  jobs.finish(std::move(batch));
  CHECK(advance() == Action::none);
  CHECK(jobs.take_update().made.size() == 1);
  CHECK(advance() == Action::admit);
}

TEST_CASE("a job that comes back from an earlier turn does not start in another's") {
  hr::AnyNode node = on_tcp().node();
  wire::JobQueue jobs{node, mib, false};
  const wire::Job earlier{.request = 1, .id = {}};
  const wire::Job present{.request = 2, .id = {}};
  jobs.reserve(earlier);
  jobs.add(earlier);
  auto batch = jobs.next({});
  jobs.reserve(present);
  jobs.requeue(std::move(batch));
  CHECK(!jobs.next({}));
  jobs.add(present);
  batch = jobs.next({});
  CHECK((batch && batch->job.request == 2));
  jobs.reserve(std::nullopt);
  batch = jobs.next({});
  CHECK((batch && batch->job.request == 1));
}

TEST_CASE("a worker that answers but sends nothing of a batch is given up") {
  Actor actor{on_tcp()};
  feed::AnyLoader loader = make_loader(on_tcp(), {actor.listener.address()}, {.worker_timeout = 1500ms});
  const feed::Epoch epoch = loader.epoch(0);
  actor.offer(actor.await_request(1), 64);
  repeat_until([&] {
    actor.send(wire::Status{.identity = 1, .batches = 1, .threads = 1, .dataset = "numbers"});
    return !actor.receive<wire::Ping>();
  });
  CHECK(contains(loader.stats().workers.at(0).reason, "moved nothing"));
}

TEST_CASE("a worker's other messages do not pass for the payload of a batch that has stalled") {
  Actor actor{on_tcp()};
  feed::AnyLoader loader = make_loader(on_tcp(), {actor.listener.address()}, {.worker_timeout = 1500ms});
  const feed::Epoch epoch = loader.epoch(0);
  actor.offer(actor.await_request(1), 64);
  std::size_t sent = 0;
  sleep_until([&] {
    // The loader ignores an answer to a request that it does not have.
    actor.send(wire::Failed{.request = 1000, .text = std::string(++sent % 500, 'x')});
    return actor.channel.stats().state != hr::ChannelState::open;
  });
  CHECK(contains(loader.stats().workers.at(0).reason, "moved nothing"));
}

}  // namespace
}  // namespace test
