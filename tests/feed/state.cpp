// Saving a loader's position, and going on from it.
#include <headrace/feed/plan/saved_state.hpp>

#include "feed/fixture.hpp"

namespace test {
namespace {

std::string state_after(const Crew& crew, std::size_t steps, feed::LoaderOptions options = {}) {
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, std::move(options));
  EXPECT(drain(loader.epoch(1), steps).size() == steps);
  return loader.state();
}

Indices rest_from(const Crew& crew, const std::string& state, feed::LoaderOptions options = {}) {
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, std::move(options));
  loader.restore(state);
  return drain(loader.epoch(loader.current_epoch()));
}

Thrown restore_error(const std::string& state, feed::LoaderOptions options = {}) {
  return error_of([&] { make_loader(on_tcp(), {}, std::move(options)).restore(state); });
}

TEST_CASE("a run that is resumed twice, with batches prefetched, equals an unbroken one") {
  FOR_EACH_SETTING;
  const Crew crew{setting, serving(20), numbered(lendable)};
  std::vector<feed::BatchId> seen;
  std::string state;
  for (const std::size_t stop : {7U, 25U, 80U}) {
    feed::AnyLoader loader = make_loader(setting, {crew.address()}, {.seed = 7, .prefetch = 6});
    if (!state.empty()) {
      loader.restore(state);
      CHECK(loader.state() == state);
    }
    for (std::uint64_t number = loader.current_epoch(); seen.size() < stop; ++number) {
      feed::Epoch epoch = loader.epoch(number);
      for (std::optional<feed::Batch> batch; seen.size() < stop && (batch = next_of(epoch));) {
        EXPECT(intact(*batch));
        seen.push_back(batch->id());
      }
    }
    if (stop < 80) sleep_until([&] { return loader.stats().queue_depth == 6; });
    state = loader.state();
  }
  for (std::uint64_t step = 0; step < 80; ++step)
    EXPECT(seen[step] == feed::BatchId{7, step / 20, step % 20});
  CHECK(state.size() < 200);
}

TEST_CASE("a running loader goes back to a state") {
  const Crew crew{on_tcp(), serving(20)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  drain(epoch, 3);
  const std::string state = loader.state();
  drain(epoch, 5);
  sleep_until([&] { return loader.stats().queue_depth == 4; });
  loader.restore(state);
  CHECK(drain(epoch) == range(3, 20));
  drain(loader.epoch(1), 2);
  loader.restore(state);
  CHECK(drain(loader.epoch(loader.current_epoch())) == range(3, 20));
}

TEST_CASE("a state from the end of an epoch repeats none of it") {
  const Crew crew{on_tcp(), serving(5)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()});
  // With the last batch in hand, or after the loop.
  drain(loader.epoch(1), GENERATE(5U, 6U));
  feed::AnyLoader resumed = make_loader(on_tcp(), {crew.address()});
  resumed.restore(loader.state());
  CHECK(resumed.current_epoch() == 1);
  CHECK(drain(resumed.epoch(1)).empty());
  CHECK(drain(resumed.epoch(2)) == range(0, 5));
}

TEST_CASE("a state from before any worker has answered starts its epoch") {
  feed::AnyLoader lonely = make_loader(on_tcp(), {});
  static_cast<void>(lonely.epoch(3));
  const Crew crew{on_tcp(), serving(6)};
  CHECK(rest_from(crew, lonely.state()) == range(0, 6));
  CHECK(rest_from(crew, lonely.state(), {.rank = 1, .world_size = 2}) == range(1, 6, 2));
}

TEST_CASE("a first_ready state remembers the batches that came early") {
  Brake brake;
  const Crew crew{on_tcp(), serving(40),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index == 4) brake.hold();
                    write_numbered(id, out);
                  },
                  2};
  feed::AnyLoader loader =
      make_loader(on_tcp(), {crew.address()}, {.world_size = 2, .order = feed::Order::first_ready});
  const Indices before = drain(loader.epoch(0), 19);
  brake.release();
  const Indices after = rest_from(crew, loader.state(), {.world_size = 2});
  CHECK(contains(loader.state(), " next=2 own=1 ahead=3-19 "));
  CHECK(sorted(joined(before, after)) == range(0, 40, 2));
  CHECK(restore_error(loader.state(), {.rank = 1, .world_size = 2}).code == hr::Errc::bad_state);
  CHECK(restore_error(loader.state()).code == hr::Errc::bad_state);
}

TEST_CASE("one rank's state serves other ranks, and world sizes that divide what was consumed") {
  const Crew crew{on_tcp(), serving(24)};
  const std::string state = state_after(crew, 3, {.world_size = 2});
  CHECK(rest_from(crew, state, {.rank = 1, .world_size = 2}) == range(7, 24, 2));
  CHECK(rest_from(crew, state, {.rank = 2, .world_size = 3}) == range(8, 24, 3));
  CHECK(rest_from(crew, state) == range(6, 24));
  const Thrown error = restore_error(state, {.world_size = 4});
  CHECK(error.code == hr::Errc::bad_state);
  CHECK(contains(error.text, "world_size 2"));
  CHECK(rest_from(crew, state_after(crew, 12, {.world_size = 2}), {.world_size = 5}).empty());
}

TEST_CASE("a state of another seed, padding or dataset is refused") {
  const Crew crew{on_tcp(), serving(10)};
  const std::string state = state_after(crew, 3);
  CHECK(contains(restore_error(state, {.seed = 1}).text, "seed 0"));
  CHECK(restore_error(state, {.pad = true}).code == hr::Errc::bad_state);
  CHECK(restore_error(state, {.dataset = "letters"}).code == hr::Errc::dataset_mismatch);

  const Crew grown{on_tcp(), serving(11)};
  feed::AnyLoader settled = make_loader(on_tcp(), {grown.address()});
  CHECK(settled.steps() == 11);
  CHECK(error_of([&] { settled.restore(state); }).code == hr::Errc::dataset_mismatch);
  CHECK(drain(settled.epoch(settled.current_epoch())) == range(0, 11));

  feed::AnyLoader unsettled = make_loader(on_tcp(), {});
  unsettled.restore(state);
  unsettled.add_worker(grown.address());
  feed::Epoch epoch = unsettled.epoch(1);
  CHECK(next_error(epoch).code == hr::Errc::dataset_mismatch);
}

// Users have these in their checkpoints. Never edit it.
const std::string version_1 =
    "headrace-loader/1 dataset=14649120916916816585 batches=20 seed=7 rank=1 world_size=2 pad=0 epoch=3 "
    "next=3 own=1 ahead=4,6-7 check=3626773535727288524";

TEST_CASE("a state of version 1 is read, however a file wraps it") {
  const Crew crew{on_tcp(), serving(20)};
  for (const std::string& text : {version_1, version_1 + "\n", "\xEF\xBB\xBF " + version_1 + "\r\n"}) {
    feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.seed = 7, .rank = 1, .world_size = 2});
    loader.restore(text);
    CHECK(loader.current_epoch() == 3);
    CHECK(drain(loader.epoch(3)) == Indices{7, 11, 17, 19});
  }
}

TEST_CASE("a damaged state is refused, and changes nothing") {
  feed::AnyLoader loader = make_loader(on_tcp(), {}, {.seed = 7, .rank = 1, .world_size = 2});
  const std::string before = loader.state();
  const auto refused = [&](const std::string& text) {
    return error_of([&] { loader.restore(text); }).code == hr::Errc::bad_state;
  };
  for (std::size_t at = 0; at < version_1.size(); ++at) {
    EXPECT(refused(version_1.substr(0, at)));
    EXPECT(refused(std::string{version_1}.erase(at, 1)));
    for (const char letter : {'0', '9', ' ', ',', '-', '\0'})
      EXPECT(letter == version_1[at] || refused(std::string{version_1}.replace(at, 1, 1, letter)));
  }
  CHECK(refused(version_1 + " " + version_1));
  // Well formed, but of no position that there is.
  CHECK(refused(wire::SavedState{{1, 20}, {7, 0, 0, false}, {}}.encode()));
  CHECK(refused(wire::SavedState{{1, 20}, {7, 1, 2, false}, {0, 11, {}}}.encode()));
  CHECK(refused(wire::SavedState{{1, 20}, {7, 1, 2, false}, {0, 4, {10}, true}}.encode()));
  CHECK(refused(version_1.substr(0, version_1.find("6-7")) + "6-18446744073709551615"));
  CHECK(loader.state() == before);
  CHECK(contains(restore_error("headrace-loader/2 anything").text, "upgrade"));
}

TEST_CASE("ranks that may be out of step share a state only between epochs") {
  const Crew crew{on_tcp(), serving(8)};
  const bool skips = GENERATE(true, false);
  const auto state_at = [&](std::size_t steps) {
    return state_after(crew, steps,
                       {.world_size = 2,
                        .order = skips ? feed::Order::repeatable : feed::Order::first_ready,
                        .on_error = skips ? feed::OnError::skip : feed::OnError::raise});
  };
  const std::string within = state_at(2);
  CHECK(contains(restore_error(within, {.rank = 1, .world_size = 2}).text, "each rank needs its own"));
  CHECK(restore_error(within).code == hr::Errc::bad_state);
  CHECK(rest_from(crew, within, {.world_size = 2}).size() == 2);
  CHECK(rest_from(crew, state_at(0), {.rank = 1, .world_size = 2}) == range(1, 8, 2));
  CHECK(rest_from(crew, state_at(4), {.rank = 1, .world_size = 2}).empty());
}

TEST_CASE("a loop that stops early consumes only what it saw") {
  const Crew crew{on_tcp(), serving(10)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()});
  feed::Epoch epoch = loader.epoch(0);
  Indices seen;
  for (const feed::Batch& batch : epoch | std::views::take(3)) seen.push_back(batch.id().index);
  CHECK(rest_from(crew, loader.state()) == range(3, 10));
  for (auto at = epoch.begin(); at != epoch.end() && seen.size() < 5; ++at) seen.push_back((*at).id().index);
  for (const feed::Batch& batch : epoch) {
    seen.push_back(batch.id().index);
    if (seen.size() == 7) break;
  }
  for (const feed::Batch& batch : epoch) seen.push_back(batch.id().index);
  CHECK(seen == range(0, 10));
  CHECK(std::ranges::distance(loader.epoch(0)) == 10);
}

}  // namespace
}  // namespace test
