// What a loader tells its user, and an autoscaler.
#include <set>
#include <sstream>

#include "feed/actor.hpp"

namespace test {
namespace {

TEST_CASE("stats count what was consumed, what is queued, and each worker's part") {
  const Crew crew{on_tcp(), serving(20), [](feed::BatchId id, feed::BatchWriter& out) {
                    std::this_thread::sleep_for(2ms);
                    write_numbered(id, out);
                  }};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.prefetch = 5, .pool_bytes = mib});
  feed::Epoch epoch = loader.epoch(0);
  drain(epoch, 9);
  const feed::Batch held = take(epoch);
  sleep_until([&] { return loader.stats().queue_depth == 5 && loader.stats().memory_used == 6 * small; });
  const feed::LoaderStats stats = loader.stats();
  CHECK(stats.batches == 10);
  CHECK(stats.bytes == 10 * small);
  CHECK(stats.prefetch == 5);
  CHECK(stats.memory_cap == mib);
  CHECK(stats.skipped + stats.failures + stats.asked_again + stats.late_copies == 0);
  const feed::WorkerStats& worker = stats.workers.at(0);
  CHECK(worker.state == feed::WorkerState::ready);
  CHECK(worker.threads == 1);
  CHECK(worker.batches == 15);
  CHECK(worker.batches_per_second > 0);
  CHECK(worker.make_time >= 1ms);
  CHECK(worker.transfer_time > 0ms);
}

TEST_CASE("the trainer is the bottleneck when it never waits") {
  const Crew crew{on_tcp(), serving(10)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  for (int step = 0; step < 10; ++step) {
    sleep_until([&] { return loader.stats().queue_depth > 0; });
    take(epoch);
  }
  const feed::LoaderStats stats = loader.stats();
  CHECK(stats.bottleneck == feed::Bottleneck::trainer);
  CHECK(stats.stall_time == 0ms);
  CHECK(stats.stall_fraction == 0);
}

TEST_CASE("the workers are the bottleneck while a batch is made, and the network while it moves") {
  Actor actor{on_tcp()};
  feed::AnyLoader loader = make_loader(on_tcp(), {actor.listener.address()});
  feed::Epoch epoch = loader.epoch(0);
  const auto wait_for_verdict = [&](feed::Bottleneck verdict) {
    repeat_until([&] { return !epoch.wait(a_moment()) && loader.stats().bottleneck == verdict; });
  };
  const std::uint64_t request = actor.await_request(1);
  wait_for_verdict(feed::Bottleneck::workers);
  actor.offer(request, 64);
  wait_for_verdict(feed::Bottleneck::network);
  // On a busy machine, part of a wait's time can pass before the trainer has begun to stall.
  for (int waits = 0; waits < 10 && loader.stats().stall_time < 2 * a_moment(); ++waits)
    CHECK(!epoch.wait(a_moment()));
  REQUIRE(actor.receive<wire::Fetch>());
  actor.send_bytes(pattern(64, 1), hr::Tag{request});
  CHECK(contents(take(epoch)["data"].slice()) == pattern(64, 1));

  const feed::LoaderStats stats = loader.stats();
  CHECK(stats.stall_time >= 2 * a_moment());
  CHECK((stats.stall_fraction > 0 && stats.stall_fraction <= 1));
  std::this_thread::sleep_for(2ms);
  CHECK(loader.stats().stall_time == stats.stall_time);
}

TEST_CASE("the Prometheus text declares each metric once, and escapes its labels") {
  feed::LoaderStats stats;
  stats.batches = UINT64_MAX;
  stats.stall_time = 1500ms;
  stats.bottleneck = feed::Bottleneck::network;
  stats.workers.resize(3);
  stats.workers[0].address = "[::1]:7000";
  stats.workers[0].state = feed::WorkerState::ready;
  stats.workers[0].make_time = 250ms;
  stats.workers[1].address = "a\"b\\c\n";
  stats.workers[2].address = stats.workers[0].address;
  const std::string text = feed::to_prometheus(stats);
  for (const char* line :
       {"# TYPE headrace_feed_batches_total counter", "# TYPE headrace_feed_queue_depth gauge",
        "headrace_feed_batches_total 18446744073709551615", "headrace_feed_stall_seconds_total 1.5",
        R"(headrace_feed_bottleneck{cause="workers"} 0)", R"(headrace_feed_bottleneck{cause="network"} 1)",
        R"(headrace_feed_worker_make_seconds{worker="[::1]:7000"} 0.25)",
        R"(headrace_feed_worker_up{worker="[::1]:7000"} 1)",
        R"(headrace_feed_worker_up{worker="[::1]:7000#2"} 0)",
        R"(headrace_feed_worker_up{worker="a\"b\\c?"} 0)"})
    CHECK(contains(text, std::string{"\n"} + line + "\n"));

  std::set<std::string> seen;
  std::string declared;
  std::istringstream lines{text};
  for (std::string line; std::getline(lines, line);) {
    EXPECT(seen.insert(line.substr(0, line.rfind(' '))).second);
    if (line.starts_with("# TYPE ")) declared = line.substr(7, line.rfind(' ') - 7);
    EXPECT(line.starts_with("# ") || line.substr(0, line.find_first_of("{ ")) == declared);
  }
}

TEST_CASE("more workers are not called for while the prefetch leaves some idle") {
  Brake brake;
  const Crew crew{on_tcp(), serving(10), [&](feed::BatchId, feed::BatchWriter&) { brake.hold(); }, 3};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.prefetch = 2});
  await_threads(loader, 3);
  feed::Epoch epoch = loader.epoch(0);
  repeat_until(
      [&] { return !epoch.wait(a_moment()) && loader.stats().bottleneck != feed::Bottleneck::trainer; });
  CHECK(loader.stats().bottleneck == feed::Bottleneck::prefetch);
  brake.release();
}

TEST_CASE("other work after a wait that timed out is no stall, and earns no error") {
  const Crew crew{on_tcp(), serving(5)};
  feed::AnyLoader loader =
      make_loader(on_tcp(), {crew.address()}, {.pool_bytes = small, .hold_timeout = 150ms});
  feed::Epoch epoch = loader.epoch(0);
  feed::Batch held = take(epoch);
  CHECK(!epoch.wait(0s));
  const auto stalled = loader.stats().stall_time;
  std::this_thread::sleep_for(250ms);
  CHECK(loader.stats().stall_time == stalled);
  held = {};
  held = take(epoch);
  CHECK(held.id().index == 1);

  // A trainer that only ever polls still gets its error.
  sleep_until([&] { return epoch.wait(0s); });
  CHECK(next_error(epoch).code == hr::Errc::pool_exhausted);
}

}  // namespace
}  // namespace test
