// A batch's header and jagged tensors, and the feed's messages into a loader and into a worker.
#include <headrace/feed.hpp>
#include <headrace/feed/loader/puller.hpp>
#include <headrace/feed/worker/server.hpp>

#include "fuzz/stage.hpp"

namespace fuzz {
namespace {

namespace feed = in::feed;

struct Described {
  Block header;
  std::uint64_t payload = 0;
};

// The names that `jagged` looks for come cheaply, and the payload's size is right.
Described describe_batch(Input& input) {
  constexpr std::array<std::string_view, 3> names{"x.values", "x.offsets", "x.inverse"};
  Described batch;
  for (std::size_t count = input.byte() % 8U; count != 0; --count) {
    const std::size_t name = input.byte();
    const auto type = static_cast<feed::DType>(input.byte() % feed::dtypes.size());
    std::vector<std::int64_t> shape(input.byte() % (feed::max_rank + 1));
    for (std::int64_t& extent : shape) extent = static_cast<std::int64_t>(input.number());
    feed::append_entry(batch.header, name < names.size() ? names[name] : text_of(input.bytes(name)), type,
                       shape);
    batch.payload += in::round_up(in::checked_size(shape, size_of(type)).value_or(0), feed::tensor_alignment);
  }
  return batch;
}

void read_batch(const hr::feed::Batch& batch) {
  for (const hr::feed::Tensor& tensor : batch.tensors()) touch(tensor.slice().bytes());
  try {
    const hr::feed::Jagged jagged = batch.jagged("x");
    const auto whole = jagged.expand<std::uint8_t>();
    require(whole.offsets.size() == jagged.rows() + 1, "every row is expanded");
  } catch (const hr::Error& error) {
    require(error.code() == hr::Errc::bad_tensor, "wrong indices give bad_tensor");
    require_plain(error.what());
  }
}

void read_header(const Described& given, Input& input) {
  std::optional<feed::Header> header = feed::Header::parse(given.header, given.payload);
  if (!header) return;
  Block again;
  std::uint64_t end = 0;
  for (const feed::TensorEntry& entry : header->entries()) {
    require(entry.offset >= end && entry.offset % feed::tensor_alignment == 0,
            "tensors are aligned and apart");
    require(entry.offset <= given.payload && entry.size <= given.payload - entry.offset,
            "a tensor is in the payload");
    require(header->find(entry.name) == &entry, "a name finds its tensor");
    end = entry.offset + entry.size;
    feed::append_entry(again, entry.name, entry.type, entry.shape());
  }
  require(again == given.header, "a header reads back");
  if (given.payload > 4096) return;

  Block payload(given.payload);
  for (const feed::TensorEntry& entry : header->entries())
    std::ranges::copy(input.bytes(entry.size), payload.begin() + static_cast<long>(entry.offset));
  feed::StepResult result;
  result.header = std::move(*header);
  result.bytes = payload;
  result.dispose = [](in::Block& /*block*/) noexcept {};
  read_batch(in::Internals::make<hr::feed::Batch>(in::BlockRef{&result}));
}

enum class Cue : std::uint8_t { message, ready, bytes, grant, release, fill_up, turn };

// One move of the other end of the feed.
void play_feed(Input& input) {
  const Cue cue = input.choice(Cue::turn);
  if (PuppetRail::all.empty()) return;
  PuppetRail& rail = *PuppetRail::all.front();
  const auto deliver = [&](const feed::MessageHeader& message, in::ConstBytes tail) {
    const std::string body = wire_text(message).append(text_of(tail));
    rail.deliver(in::frame_header(in::FrameType::message, feed::control_tag.value), feed::text_bytes(body));
  };
  const std::uint64_t number = input.number();
  if (cue == Cue::message) {
    const auto kind = static_cast<feed::MessageKind>(input.byte());
    const feed::MessageHeader message{
        kind,           kind == feed::MessageKind::status ? number + feed::protocol_id : number,
        input.number(), input.number(),
        input.number(), input.number()};
    deliver(message, input.bytes(input.byte()));
  } else if (cue == Cue::ready) {
    const Described batch = describe_batch(input);
    deliver({feed::MessageKind::ready, number, batch.payload, input.number(), input.number()}, batch.header);
  } else if (cue == Cue::bytes) {
    Block body(input.number() % 4096);
    std::ranges::copy(input.bytes(std::min<std::size_t>(input.byte(), body.size())), body.begin());
    rail.deliver(in::frame_header(in::FrameType::message, number), body);
  } else if (cue == Cue::grant) {
    rail.deliver(in::frame_header(in::FrameType::grant, number), {});
  } else if (cue != Cue::turn) {
    cue == Cue::release ? rail.release() : rail.set_full(number % 2 != 0);
  }
}

// A loader's progress thread, turned by hand.
void fuzz_loader(Input& input, bool open) {
  Understudy peer{false};
  Understudy::PuppetStage stage;
  hr::feed::LoaderOptions options{
      .prefetch = 3, .pool_bytes = 4096, .on_error = input.choice(hr::feed::OnError::skip)};
  options.order = input.choice(hr::feed::Order::first_ready);
  feed::Puller puller{stage.node, options};
  feed::ResultQueue& results = puller.results();

  const auto turn = [&] {
    stage.wait(20);
    puller.progress(stage.now, std::chrono::milliseconds{20});
    // This leaves the trainer starving, so that a batch with no room evicts others.
    while (const feed::StepResult* const result = results.await({}, [] {})) {
      const bool whole = !result->error && !result->skipped;
      const auto batch = in::Internals::make<hr::feed::Batch>(results.pop());
      if (whole) read_batch(batch);
    }
    const hr::feed::LoaderStats stats = puller.stats();
    require(stats.memory_used <= stats.memory_cap, "batches stay within the pool");
    require(in::printable_lines(stats.last_failure) == stats.last_failure, "a worker's error stays text");
  };
  puller.add_worker(peer.address(), 0);
  if (open) {
    feed::OpenEpoch epoch{1};
    for (std::size_t step = 0; step < 10; ++step)
      epoch.add(Block(step), step % 2 == 0 ? std::optional<feed::WorkerPlace>{0} : std::nullopt);
    puller.start_open_plan(1, 0, epoch);
  } else {
    puller.start_plan(1, {});
  }
  turn();
  feed::RemoteWorker& worker = puller.table().workers().begin()->second;
  peer.answer(stage, *in::Internals::of(worker.connection().channel()).get());
  for (int count = 0; count < 64 && !input.empty() && worker.connected(); ++count) {
    play_feed(input);
    turn();
  }
  require(worker.connected() || !worker.stats().reason.empty(), "a worker is dropped with a reason");
  require_plain(puller.table().reasons());
}

void fuzz_worker(Input& input) {
  Understudy peer{false};
  Understudy::PuppetStage stage;
  hr::Listener listener = stage.node.listen("127.0.0.1:0");
  peer.dial(stage, listener);
  feed::JobQueue jobs{stage.node, 16 * in::kib, false};
  const std::atomic<in::Duration> drain_limit{feed::Server::no_drain};
  feed::Server server{stage.node, std::move(listener), jobs, drain_limit, {.dataset = "set", .batches = 200}};
  int count = 0;
  PuppetDriver::on_poll = [&] {
    if (input.empty() || ++count > 128) return jobs.stop();
    if (count % 2 != 0) return play_feed(input);
    std::unique_ptr<feed::PendingBatch> batch = jobs.next({});
    if (!batch) return;
    const auto& arguments = batch->job.arguments;
    require(arguments || batch->job.id.index < 200, "only a batch of the dataset is made without arguments");
    if (arguments) touch(*arguments);
    const auto index = static_cast<std::int64_t>(batch->job.id.index % 200);
    if (index == 7) batch->error = "it is unlucky";
    batch->add("x", feed::DType::int64, std::array{index});
    jobs.finish(std::move(batch));
  };
  server.run();
  PuppetDriver::on_poll = nullptr;
}

enum class FeedPart : std::uint8_t { raw_header, described_header, loader, worker, open_loader };

void fuzz_header(Input input) {
  switch (input.choice(FeedPart::open_loader)) {
    case FeedPart::raw_header: {
      const std::uint64_t payload = input.number();
      return read_header({block_of(input.rest()), payload}, input);
    }
    case FeedPart::described_header: return read_header(describe_batch(input), input);
    case FeedPart::loader: return fuzz_loader(input, false);
    case FeedPart::worker: return fuzz_worker(input);
    case FeedPart::open_loader: return fuzz_loader(input, true);
  }
}

std::vector<std::string> header_seeds() {
  using enum feed::DType;
  using enum feed::MessageKind;
  const std::string jagged = script(3, 0, uint8, 1, 4, 1, int32, 1, 3, 2, int16, 1, 3);
  const std::string rows = script(9, 9, 9, 9, 0, 0, 0, 0, 1, 0, 0, 0, 4, 0, 0, 0, 1, 0, 0, 0, 1, 0);
  const std::string greeted =
      script(FeedPart::loader, 1, 0, Cue::message, 0, status, 1, 10, 2, 0, 3, 's', 'e', 't');
  const std::string offered = greeted + script(Cue::ready, 1) + jagged + script(5, 0);
  const std::string asked = script(FeedPart::worker, Cue::message, 1, ask, 0, 0, 100, 0, 0, Cue::turn, 0);
  return {script(FeedPart::raw_header, 64, uint8, 1, 1, 0) + wire_text(std::int64_t{64}) + "x",
          script(FeedPart::described_header) + jagged + rows,
          offered + script(Cue::bytes, 1, 192, 0, Cue::turn, 0),
          script(FeedPart::open_loader, 1, 1, Cue::message, 0, status, 1, 10, 2, 3, 3, 's', 'e', 't',
                 Cue::ready, 1) +
              jagged + script(5, 0, Cue::bytes, 1, 192, 0, Cue::turn, 0),
          script(FeedPart::worker, Cue::message, 1, ask, 0, 0, 201, 0, 3, 5, 'a', 'b', Cue::turn, 0),
          offered + script(Cue::message, 1, evicted, 0, 0, 0, 0, 0),
          greeted + script(Cue::message, 1, failed, 0, 0, 0, 0, 3, 27, '[', 'J'),
          asked + script(Cue::message, 1, fetch, 0, 0, 0, 0, 0, Cue::turn, 0, Cue::grant, 2, Cue::release, 0,
                         Cue::turn, 0),
          asked + script(Cue::message, 1, defer, 0, 0, 0, 0, 0, Cue::message, 1, drop, 0, 0, 0, 0, 0,
                         Cue::turn, 0)};
}

const bool has_header = enrol("header", {fuzz_header, header_seeds});

}  // namespace
}  // namespace fuzz
