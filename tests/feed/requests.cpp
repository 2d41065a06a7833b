// Open epochs, whose batches are those that the trainer requests.
#include <headrace/feed/worker/server.hpp>

#include "feed/actor.hpp"

namespace test {
namespace {

// The batch holds its arguments, or the last 64 bytes of long ones, and says who made it. An ordinary batch
// has no arguments.
Make echoing(std::uint8_t maker = 0) {
  return [maker](feed::BatchId, feed::BatchWriter& out) {
    const std::span<const std::byte> arguments = out.arguments();
    const auto echo = arguments.last(arguments.size() > mib ? 64 : arguments.size());
    std::ranges::copy(echo, out.add("echo", feed::DType::uint8, {echo.size()}).begin());
    out.add<std::uint8_t>("maker", {1})[0] = maker;
  };
}

Bytes echo_of(const feed::Batch& batch) { return contents(batch["echo"].slice()); }
int maker_of(const feed::Batch& batch) { return batch["maker"].as<std::uint8_t>()[0]; }

TEST_CASE("each request's batch is made from its arguments, whatever the ranks and the worker's batches") {
  FOR_EACH_SETTING;
  const Crew first{setting, taking_arguments(), echoing(), 2};
  const Crew second{setting, taking_arguments(), echoing()};
  feed::AnyLoader loader =
      make_loader(setting, {first.address(), second.address()}, {.seed = 5, .rank = 2, .world_size = 3});
  feed::Epoch epoch = loader.open_epoch(9);
  CHECK(!next_of(epoch));
  // The sizes run from nothing to messages that are announced, and that outgrow the worker's buffer.
  const auto arguments_of = [](std::uint64_t index) {
    return pattern(index % 4 == 3 ? index * 3000 : index, index);
  };
  std::uint64_t requested = 0;
  for (std::uint64_t index = 0; index < 100; ++index) {
    for (; requested < 100 && epoch.requests_wanted() != 0; ++requested)
      EXPECT(epoch.request(arguments_of(requested)) == requested);
    const feed::Batch batch = take(epoch);
    EXPECT((batch.id() == feed::BatchId{5, 9, index}));
    EXPECT(echo_of(batch) == arguments_of(index));
  }
  CHECK(!next_of(epoch));
  epoch.request(pattern(8, 1));
  CHECK(echo_of(take(epoch)) == pattern(8, 1));
}

TEST_CASE("open and ordinary epochs of one number follow each other, and each ends the handle before it") {
  FOR_EACH_SETTING;
  const Crew crew{setting, taking_arguments(serving(3)), echoing()};
  feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.prefetch = 3});
  feed::Epoch ordinary = loader.epoch(0);
  CHECK(error_of([&] { ordinary.request({}); }).code == hr::Errc::invalid_handle);
  CHECK(ordinary.requests_wanted() == 0);
  take(ordinary);
  const std::string state = loader.state();

  feed::Epoch first = loader.open_epoch(0);
  CHECK(next_error(ordinary).code == hr::Errc::invalid_handle);
  CHECK(error_of([&] { static_cast<void>(loader.state()); }).code == hr::Errc::bad_state);
  for (int count = 0; count < 5; ++count) first.request(pattern(8, 1));
  CHECK(echo_of(take(first)) == pattern(8, 1));
  sleep_until([&] { return loader.stats().queue_depth == 3; });

  feed::Epoch second = loader.open_epoch(0);
  CHECK(next_error(first).code == hr::Errc::invalid_handle);
  CHECK(error_of([&] { first.request({}); }).code == hr::Errc::invalid_handle);
  CHECK(second.request(pattern(8, 2)) == 0);
  CHECK(echo_of(take(second)) == pattern(8, 2));
  second.request(pattern(8, 3));

  const bool restores = GENERATE(false, true);
  if (restores) loader.restore(state);
  feed::Epoch again = loader.epoch(0);
  CHECK(next_error(second).code == hr::Errc::invalid_handle);
  const feed::Batch batch = take(again);
  CHECK(batch.id().index == (restores ? 1 : 0));
  CHECK(echo_of(batch).empty());
}

TEST_CASE("a request that fails is consumed, and those made before and after its error are kept") {
  FOR_EACH_SETTING;
  std::atomic<bool> mended{false};
  const Crew crew{setting, taking_arguments(), [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index == 1 && !mended) throw std::runtime_error{"no such file"};
                    echoing()(id, out);
                  }};
  feed::AnyLoader loader = make_loader(setting, {});
  loader.add_worker(crew.address(), 0);
  feed::Epoch epoch = loader.open_epoch(0);
  for (std::uint64_t index = 0; index < 3; ++index) epoch.request(pattern(8, index), 0);
  take(epoch);
  EXPECT(epoch.wait(patience()));
  epoch.request(pattern(8, 3), 0);
  CHECK(next_error(epoch).code == hr::Errc::batch_failed);
  mended = true;
  epoch.request(pattern(8, 4), 0);
  epoch.request(pattern(8, 1), 0);
  for (const std::uint64_t index : {2U, 3U, 4U, 1U}) CHECK(echo_of(take(epoch)) == pattern(8, index));
  CHECK(!next_of(epoch));
}

TEST_CASE("a killed worker's requests go to any other, but those of its place only to its successor") {
  FOR_EACH_SETTING;
  FarCrew doomed{setting, taking_arguments(), [](feed::BatchId, feed::BatchWriter&) {
                   for (;;) ::pause();
                 }};
  const Crew other{setting, taking_arguments(), echoing(1)};
  const Crew successor{setting, taking_arguments(), echoing(2)};
  feed::AnyLoader loader = make_loader(setting, {});
  loader.add_worker(doomed.address, 0);
  feed::Epoch epoch = loader.open_epoch(0);
  epoch.request(pattern(8, 0));
  for (std::uint64_t index = 1; index < 9; ++index)
    epoch.request(pattern(8, index), static_cast<std::uint32_t>(index % 2));
  sleep_until([&] { return stats_of(loader, doomed.address).busy_time != 0s; });
  doomed.process.kill();
  loader.add_worker(other.address(), 1);
  for (std::uint64_t index = 0; index < 9; ++index) {
    if (index == 2) {
      CHECK(!epoch.wait(50ms));
      loader.add_worker(successor.address(), 0);
    }
    const feed::Batch batch = take(epoch);
    CHECK(echo_of(batch) == pattern(8, index));
    CHECK(maker_of(batch) == (index != 0 && index % 2 == 0 ? 2 : 1));
  }
}

TEST_CASE("a place with no worker is an error that names it, and a worker that is ready can move there") {
  const Crew crew{on_tcp(), taking_arguments(), echoing()};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.no_worker_timeout = 100ms});
  await_threads(loader, 1);
  feed::Epoch epoch = loader.open_epoch(0);
  epoch.request(pattern(8, 1), 3);
  const Thrown error = next_error(epoch);
  CHECK(error.code == hr::Errc::no_worker);
  CHECK(contains(error.text, "place 3, which no ready worker holds"));
  loader.add_worker(crew.address(), 3);
  CHECK(echo_of(take(epoch)) == pattern(8, 1));
}

TEST_CASE(
    "a worker of the earlier release serves ordinary epochs, and is refused an open one by its version") {
  FOR_EACH_SETTING;
  Actor actor{setting};
  feed::AnyLoader loader = make_loader(setting, {actor.listener.address()}, {.prefetch = 1});
  static_cast<void>(loader.epoch(0));
  actor.await_request(10);
  feed::Epoch epoch = loader.open_epoch(0);
  epoch.request(pattern(8, 1));
  CHECK(!actor.receive<wire::Ask>());
  const Thrown error = next_error(epoch);
  CHECK(error.code == hr::Errc::dataset_mismatch);
  CHECK(contains(error.text, "speaks version 1.0 of the feed's protocol, and an open epoch needs 1.1"));
  CHECK(stats_of(loader, actor.listener.address()).state == feed::WorkerState::refused);
}

TEST_CASE("a worker that takes no arguments never gets an index past its batches") {
  std::atomic<int> made{0};
  const Crew crew{on_tcp(), serving(1), [&](feed::BatchId, feed::BatchWriter&) { ++made; }};
  feed::AnyLoader loader = make_loader(on_tcp(), {});
  feed::Epoch epoch = loader.open_epoch(0);
  loader.add_worker(crew.address());
  epoch.request(pattern(8, 1));
  CHECK(contains(next_error(epoch).text, "WorkerOptions::takes_arguments"));

  Actor actor{on_tcp()};
  actor.channel = actor.node.connect(crew.address());
  CHECK(!actor.receive<wire::Status>().value().takes_arguments);
  actor.send(wire::Ask{.request = 1, .batch = {0, 0, 1}, .arguments = wire::text_bytes("samples")});
  CHECK(actor.is_dropped());
  CHECK(made == 0);
}

TEST_CASE("arguments may take 64 MiB, and a deep prefetch of them costs no connection") {
  const Setting setting = on_tcp();
  // More threads than requests let the loader ask for all at once.
  const Crew crew{setting, taking_arguments(), echoing(), 8};
  feed::AnyLoader loader = make_loader(setting, {}, {.prefetch = 8});
  feed::Epoch epoch = loader.open_epoch(0);
  const Bytes too_many = pattern(64 * mib + 1, 1);
  CHECK(error_of([&] { epoch.request(too_many); }).code == hr::Errc::out_of_range);
  const auto most = std::span{too_many}.first(64 * mib);
  for (std::uint64_t index = 0; index < 6; ++index) CHECK(epoch.request(most) == index);
  loader.add_worker(crew.address());
  for (int count = 0; count < 6; ++count) CHECK(std::ranges::equal(echo_of(take(epoch)), most.last(64)));
  CHECK(stats_of(loader, crew.address()).losses == 0);
}

TEST_CASE("a worker's store of arguments is bounded, and a copy may outlive it") {
  std::optional<wire::ArgumentStore> store{std::in_place, std::size_t{100}};
  wire::ArgumentStore::Copy first = store->keep(pattern(60, 1));
  CHECK(!store->keep(pattern(41, 2)));
  first = nullptr;
  const wire::ArgumentStore::Copy second = store->keep(pattern(100, 3));
  store.reset();
  CHECK(*second == pattern(100, 3));
}

// Otherwise the batches that a trainer holds would fill that store.
TEST_CASE("a worker frees a request's arguments once its batch is offered") {
  hr::AnyNode node = on_tcp().node();
  hr::Listener listener = node.listen(on_tcp().backend.listen);
  Actor actor{on_tcp()};
  actor.channel = actor.node.connect(listener.address());
  wire::JobQueue jobs{node, mib, false};
  const std::atomic<hr::detail::Duration> drain_limit{wire::Server::no_drain};
  wire::Server server{node, std::move(listener), jobs, drain_limit, taking_arguments()};
  const std::jthread thread{[&](const std::stop_token& stop) {
    const std::stop_callback on_stop{stop, [&] { jobs.stop(); }};
    server.run();
  }};
  EXPECT(actor.receive<wire::Status>());
  actor.send(wire::Ask{.request = 1, .arguments = wire::text_bytes("samples")});
  std::unique_ptr<wire::PendingBatch> batch = jobs.next(std::chrono::steady_clock::now() + patience());
  EXPECT(batch && batch->job.arguments);
  const std::weak_ptr arguments = batch->job.arguments;
  jobs.finish(std::move(batch));
  EXPECT(actor.receive<wire::Ready>());
  CHECK(arguments.expired());
}

TEST_CASE("a worker drops a peer whose arguments are too long") {
  const Crew crew{on_tcp(), taking_arguments(), echoing()};
  Actor actor{on_tcp()};
  actor.channel = actor.node.connect(crew.address());
  CHECK(actor.receive<wire::Status>().value().takes_arguments);
  const Bytes arguments(64 * mib + 1);
  actor.send(wire::Ask{.request = 1, .arguments = arguments});
  CHECK(actor.is_dropped());
}

}  // namespace
}  // namespace test
