// What the feed writes in a trace, and above all, why a trainer is stalled.
#include "support/trace.hpp"

#include <future>
#include <set>

#include "feed/actor.hpp"

namespace test {
namespace {

Setting traced(Setting setting, const ScratchFile& file) {
  setting.backend.options.trace_file = file.path();
  return setting;
}

// A read may meet an append half-way, and then gives an empty trace.
TraceSpan read_live_trace(const ScratchFile& file) {
  try {
    return read_trace(file.path());
  } catch (const std::runtime_error&) {
    return {};
  }
}

// Waits until the file shows a wait that has not ended, with this cause, and gives the wait.
TraceSpan await_stall(const ScratchFile& file, const std::string& cause, const std::string& reason = "") {
  TraceSpan stall;
  sleep_until([&] {
    for (const TraceSpan& wait : read_live_trace(file).find("wait")) {
      if (wait.has_ended || wait.inside.empty()) continue;
      const TraceSpan& last = wait.inside.back();
      if (last.name == cause && !last.has_ended && contains(last.arg("reason"), reason)) stall = wait;
    }
    return !stall.name.empty();
  });
  return stall;
}

TraceSpan span_of(const TraceSpan& trace, std::string_view name, std::uint64_t index) {
  for (const TraceSpan& span : trace.find(name)) {
    if (span.arg("index") == std::to_string(index)) return span;
  }
  throw std::runtime_error{"the trace has no " + std::string{name} + " of batch " + std::to_string(index)};
}

std::future<feed::Batch> take_in_thread(feed::Epoch& epoch) {
  return std::async(std::launch::async, [&epoch] { return take(epoch); });
}

TEST_CASE("a wait for a place that has no worker names the place, though another worker is ready") {
  const ScratchFile file;
  const Crew crew{on_tcp(), taking_arguments()};
  feed::AnyLoader loader = make_loader(traced(on_tcp(), file), {crew.address()});
  await_threads(loader, 1);
  feed::Epoch epoch = loader.open_epoch(2);
  epoch.request({}, 7);
  std::future<feed::Batch> batch = take_in_thread(epoch);
  CHECK(await_stall(file, "no worker", "place 7").arg("epoch") == "2");
  loader.add_worker(crew.address(), 7);
  CHECK(intact(batch.get()));
}

TEST_CASE("each batch has its phases at the loader and at the worker, and every span ends") {
  FOR_EACH_SETTING;
  const ScratchFile file;
  std::string address;
  {
    const Crew crew{traced(setting, file), serving(9), numbered(lendable)};
    address = crew.address();
    feed::AnyLoader loader = make_loader(traced(setting, file), {address}, {.prefetch = 2});
    CHECK(drain(loader.epoch(3), 4) == range(0, 4));
    sleep_until([&] { return loader.stats().queue_depth == 2; });
  }
  const TraceSpan trace = read_trace(file.path());
  REQUIRE(trace.find("batch").size() == 6);
  for (const std::uint64_t index : range(0, 6)) {
    const TraceSpan batch = span_of(trace, "batch", index);
    CHECK(batch.phases() == "ask, make, transfer, ready");
    CHECK(batch.arg("epoch") == "3");
    CHECK(batch.arg("outcome") == (index < 4 ? "consumed" : "abandoned"));
    CHECK(batch.find("make").at(0).arg("worker") == address);
    CHECK(batch.find("transfer").at(0).arg("bytes") == std::to_string(lendable));
    CHECK(batch.find("transfer").at(0).arg("lent") == (setting.lends() ? "1" : "0"));
    CHECK(span_of(trace, "order", index).phases() ==
          (setting.lends() ? "making, lent" : "making, offered, sending"));
    CHECK(span_of(trace, "make", index).arg("bytes") == std::to_string(lendable));
  }
  CHECK(span_of(trace, "order", 0).arg("outcome") == (setting.lends() ? "returned" : "sent"));
  CHECK(trace.find("worker joined").at(0).arg("transport") == setting.transport);
  for (const TraceSpan& span : trace.inside) CHECK((span.is_instant || span.has_ended));
  std::set<std::string> threads;
  for (const TraceSpan& label : trace.find("thread_name")) threads.insert(label.arg("name"));
  for (const std::string& name : {"worker progress " + address, "worker make " + address})
    CHECK(threads.contains(name));
  CHECK(threads.contains("loader progress"));
}

TEST_CASE("a trainer that is killed while a batch is being made has shown which, and where") {
  const ScratchFile file;
  const FarCrew crew{traced(on_tcp(), file), serving(9), [](feed::BatchId id, feed::BatchWriter& out) {
                       while (id.index == 2) ::pause();
                       write_numbered(id, out);
                     }};
  Child trainer{[&](const Line&) {
    feed::AnyLoader loader = make_loader(traced(on_tcp(), file), {crew.address}, {.prefetch = 1});
    drain(loader.epoch(0));
  }};
  const int trainer_process = trainer.pid();
  const std::string cause = "make on " + crew.address;
  sleep_until([&] { return await_stall(file, cause).arg("index") == "2"; });
  trainer.kill();

  const TraceSpan wait = await_stall(file, cause);
  CHECK(wait.process == trainer_process);
  TraceSpan trace;
  sleep_until([&] {
    trace = read_live_trace(file);
    return !trace.find("trainer gone").empty();
  });
  CHECK(span_of(trace, "batch", 2).phases() == "ask, make");
  const TraceSpan make = span_of(trace, "make", 2);
  CHECK((make.process == crew.process.pid() && !make.has_ended));
  CHECK(std::ranges::any_of(trace.find("thread_name"), [&](const TraceSpan& label) {
    return label.process == trainer_process && label.arg("name") == "trainer";
  }));
}

TEST_CASE("a trainer whose own batches fill the pool is shown to wait for that") {
  const ScratchFile file;
  {
    const Crew crew{on_tcp(), serving(2)};
    feed::AnyLoader loader =
        make_loader(traced(on_tcp(), file), {crew.address()}, {.pool_bytes = small, .hold_timeout = 1h});
    feed::Epoch epoch = loader.epoch(0);
    feed::Batch held = take(epoch);
    std::future<feed::Batch> next = take_in_thread(epoch);
    CHECK(await_stall(file, "pool full", "are still held, in a pool of").arg("index") == "1");
    held = {};
    CHECK(intact(next.get()));
  }
  const TraceSpan trace = read_trace(file.path());
  CHECK(span_of(trace, "batch", 1).phases() == "ask, make, wait for room, transfer, ready");
  CHECK(trace.find("pool full").back().has_ended);
}

TEST_CASE("one wait shows each cause in turn, as a worker is lost in a transfer and another joins") {
  const ScratchFile file;
  std::optional<Actor> actor{on_tcp()};
  const std::string lost = actor->listener.address();
  const Crew crew{on_tcp(), serving(1)};
  {
    feed::AnyLoader loader = make_loader(traced(on_tcp(), file), {lost});
    feed::Epoch epoch = loader.epoch(0);
    std::future<feed::Batch> next = take_in_thread(epoch);
    await_stall(file, "no worker", lost + ": it has yet to answer");
    const std::uint64_t request = actor->await_request(1);
    await_stall(file, "make on " + lost);
    actor->offer(request, 64);
    await_stall(file, "transfer from " + lost);
    actor.reset();
    await_stall(file, "no worker", lost);
    loader.add_worker(crew.address());
    CHECK(intact(next.get()));
  }
  const TraceSpan trace = read_trace(file.path());
  REQUIRE(trace.find("wait").size() == 1);
  CHECK(contains(trace.find("wait")[0].phases(),
                 "no worker, make on " + lost + ", transfer from " + lost + ", no worker"));
  const TraceSpan loss = trace.find("worker lost").at(0);
  CHECK(loss.arg("worker") == lost);
  CHECK(!loss.arg("reason").empty());
  const TraceSpan batch = span_of(trace, "batch", 0);
  CHECK(batch.phases() == "ask, make, transfer, ask, make, transfer, ready");
  CHECK(batch.find("second try").at(0).arg("worker") == crew.address());
}

TEST_CASE("a batch that fails shows each failure, its second try and its error") {
  const ScratchFile file;
  {
    const Crew crew{traced(on_tcp(), file), serving(1),
                    [](feed::BatchId, feed::BatchWriter&) { throw std::runtime_error{"no \"file\""}; }};
    feed::AnyLoader loader = make_loader(traced(on_tcp(), file), {crew.address()},
                                         {.on_error = feed::OnError::retry, .retries = 1});
    feed::Epoch epoch = loader.epoch(0);
    CHECK(next_error(epoch).code == hr::Errc::batch_failed);
  }
  const TraceSpan trace = read_trace(file.path());
  const TraceSpan batch = span_of(trace, "batch", 0);
  CHECK(batch.arg("outcome") == "failed");
  REQUIRE(batch.find("failure").size() == 2);
  CHECK(batch.find("failure")[0].arg("reason") == "no \"file\"");
  CHECK(batch.find("second try").at(0).arg("reason") == "its worker's code threw");
  CHECK(contains(batch.find("error").at(0).arg("reason"), "batch 0 of epoch 0 failed"));
  CHECK(span_of(trace, "make", 0).arg("error") == "no \"file\"");
  CHECK(span_of(trace, "order", 0).arg("outcome") == "failed");
}

TEST_CASE("a wait for the number of steps shows why each worker is of no use") {
  const ScratchFile file;
  const Crew stranger{on_tcp(), {.dataset = "letters", .batches = 5}};
  const Crew crew{on_tcp(), serving(7)};
  // This one never answers, so the loader keeps waiting.
  const Actor mute{on_tcp()};
  {
    feed::AnyLoader loader = make_loader(
        traced(on_tcp(), file), {stranger.address(), mute.listener.address()}, {.dataset = "numbers"});
    std::future<std::uint64_t> steps =
        std::async(std::launch::async, [&] { return loader.try_steps(patience()).value(); });
    CHECK(await_stall(file, "no worker", "it serves the dataset \"letters\"").arg("index").empty());
    loader.add_worker(crew.address());
    CHECK(steps.get() == 7);
  }
  const std::vector<TraceSpan> refusals = read_trace(file.path()).find("worker refused");
  REQUIRE(refusals.size() == 1);
  CHECK(refusals[0].arg("worker") == stranger.address());
  CHECK(contains(refusals[0].arg("reason"), "letters"));
}

TEST_CASE("a worker shows that it is out of memory, and which batch it gives up") {
  const ScratchFile file;
  {
    const Crew crew{traced(on_tcp(), file), serving(9, lendable), numbered(lendable)};
    Actor trainer{on_tcp()};
    trainer.channel = trainer.node.connect(crew.address());
    trainer.send(wire::Ask{.request = 1, .batch = {.index = 1}, .step = 1});
    REQUIRE(trainer.receive<wire::Ready>());
    trainer.send(wire::Ask{.request = 2});
    REQUIRE(trainer.receive<wire::Ready>());
  }
  const TraceSpan trace = read_trace(file.path());
  CHECK(trace.find("out of memory").at(0).arg("pool_bytes") == std::to_string(lendable));
  CHECK(span_of(trace, "order", 1).arg("outcome") == "evicted");
}

}  // namespace
}  // namespace test
