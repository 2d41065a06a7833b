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

TEST_CASE("one rank's state serves other ranks, and other world sizes") {
  const Crew crew{on_tcp(), serving(24)};
  const std::string state = state_after(crew, 3, {.world_size = 2});
  CHECK(rest_from(crew, state, {.rank = 1, .world_size = 2}) == range(7, 24, 2));
  CHECK(rest_from(crew, state, {.rank = 2, .world_size = 3}) == range(8, 24, 3));
  CHECK(rest_from(crew, state) == range(6, 24));
  CHECK(rest_from(crew, state, {.rank = 3, .world_size = 4}) == range(9, 22, 4));
  CHECK(rest_from(crew, state, {.world_size = 20}).empty());
  CHECK(rest_from(crew, state_after(crew, 12, {.world_size = 2}), {.world_size = 5}).empty());
}

TEST_CASE("a run that loses a rank twice gives the rest once, and then a whole epoch") {
  const Crew crew{on_tcp(), serving(31)};
  std::string state = state_after(crew, 2, {.world_size = 4});
  Indices seen = range(0, 8);
  for (const auto& [ranks, steps] : {std::pair{3U, 3U}, std::pair{2U, 99U}}) {
    const std::string before = state;
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.rank = rank, .world_size = ranks});
      loader.restore(before);
      seen = joined(seen, drain(loader.epoch(1), steps));
      state = loader.state();
      CHECK(state.starts_with(ranks == 3 ? "headrace-loader/2 " : "headrace-loader/1 "));
      CHECK(drain(loader.epoch(2)) == range(rank, 30, ranks));
    }
  }
  CHECK(sorted(seen) == range(0, 31));
}

TEST_CASE("the states of all ranks serve another world size, though a batch was skipped or came late") {
  Brake brake;
  const Crew crew{on_tcp(), serving(20),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.epoch == 1 && id.index == 0) brake.hold();
                    if (id.index == 1) throw std::runtime_error{"bad"};
                    write_numbered(id, out);
                  },
                  3};
  const auto state_of_rank = [&](std::uint32_t rank, std::size_t steps, feed::Order order) {
    return state_after(crew, steps,
                       {.rank = rank, .world_size = 2, .order = order, .on_error = feed::OnError::skip});
  };
  const std::string second = state_of_rank(1, 2, feed::Order::repeatable);
  const std::string first = state_of_rank(0, 9, feed::Order::first_ready);
  brake.release();
  for (std::uint32_t rank = 0; rank < 4; ++rank) {
    feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.rank = rank, .world_size = 4});
    loader.restore_all({second, first});
    CHECK(drain(loader.epoch(1)) == Indices{rank == 0 ? 0 : 5 + 2 * rank, 13 + 2 * rank});
  }

  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.rank = 1, .world_size = 2});
  const auto refusal = [&](const std::vector<std::string>& states) {
    return error_of([&] { loader.restore_all(states); }).text;
  };
  CHECK(contains(refusal({}), "has none"));
  CHECK(contains(refusal({first}), "has 1 for world_size 2"));
  CHECK(contains(refusal({first, first}), "two of rank 0"));
  CHECK(contains(refusal({second, second}), "none of rank 0"));
  CHECK(contains(refusal({first, loader.state()}), "epochs 1 and 0"));
  loader.restore_all({first, second});
  CHECK(drain(loader.epoch(1)) == range(7, 20, 2));
}

TEST_CASE("uneven ranks resume with no batch left out") {
  const Crew crew{on_tcp(), serving(11)};
  const std::string state = state_after(crew, 2, {.rank = 2, .world_size = 3, .uneven = true});
  CHECK(rest_from(crew, state, {.world_size = 4, .uneven = true}) == Indices{6, 10});
  CHECK(rest_from(crew, state, {.rank = 3, .world_size = 4, .uneven = true}) == Indices{9});
  CHECK(contains(restore_error(state).text, "uneven 1"));
  // Its state cannot tell whether the others took their last step.
  const std::string ended = state_after(crew, 3, {.rank = 2, .world_size = 3, .uneven = true});
  CHECK(contains(restore_error(ended, {.uneven = true}).text, "rank 0's"));
}

TEST_CASE("an epoch is started afresh after a break or a restore") {
  const Crew crew{on_tcp(), serving(10)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.world_size = 2});
  CHECK(drain(loader.restart_epoch(1), 2) == Indices{0, 2});
  CHECK(drain(loader.restart_epoch(1)) == range(0, 10, 2));
  loader.restore(state_after(crew, 3));
  CHECK(drain(loader.epoch(1), 1) == Indices{3});
  CHECK(drain(loader.restart_epoch(1)) == range(0, 10, 2));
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

// Release bfcd8a4 saved these states, and gave these batches from them. Never edit them.
TEST_CASE("a state of the first release resumes to the batches that it gave") {
  const Crew crew{on_tcp(), serving(22)};
  const auto gives = [&](const std::string& fields, std::uint32_t rank, std::uint32_t world_size) {
    const std::string state = "headrace-loader/1 dataset=14649120916916816585 batches=22 seed=7 " + fields;
    feed::AnyLoader loader =
        make_loader(on_tcp(), {crew.address()},
                    {.seed = 7, .rank = rank, .world_size = world_size, .pad = contains(fields, "pad=1")});
    loader.restore(state);
    const bool own =
        contains(fields, "rank=" + std::to_string(rank) + " world_size=" + std::to_string(world_size));
    EXPECT(own ? loader.state() == state : loader.state().starts_with("headrace-loader/1 "));
    return drain(loader.epoch(2));
  };
  const std::string within =
      "rank=1 world_size=4 pad=0 epoch=2 next=3 own=0 ahead= check=8693561651650262244";
  CHECK(gives(within, 1, 4) == Indices{13, 17});
  CHECK(gives(within, 3, 4) == Indices{15, 19});
  CHECK(gives(within, 2, 3) == Indices{14, 17, 20});
  CHECK(gives(within, 5, 6) == Indices{17});
  const std::string padded =
      "rank=3 world_size=4 pad=1 epoch=2 next=3 own=0 ahead= check=14354214126464704689";
  CHECK(gives(padded, 3, 4) == Indices{15, 19, 1});
  CHECK(gives(padded, 2, 3) == Indices{14, 17, 20, 1});
  const std::string ended = "rank=0 world_size=4 pad=0 epoch=2 next=5 own=0 ahead= check=163254246207635439";
  CHECK(gives(ended, 0, 4).empty());
  CHECK(gives(ended, 0, 1).empty());
  const std::string begun =
      "rank=2 world_size=5 pad=0 epoch=2 next=0 own=0 ahead= check=15738427053473076271";
  CHECK(gives(begun, 2, 5) == Indices{2, 7, 12, 17});
  CHECK(gives(begun, 6, 7) == Indices{6, 13, 20});
  const std::string early =
      "rank=1 world_size=2 pad=0 epoch=2 next=1 own=1 ahead=2-6 check=10343270430868419854";
  CHECK(gives(early, 1, 2) == Indices{3, 15, 17, 19, 21});
}

// Users have these too. Never edit it.
const std::string version_2 =
    "headrace-loader/2 dataset=14649120916916816585 batches=20 seed=7 rank=1 world_size=2 pad=0 epoch=3 "
    "next=1 own=1 uneven=1 from=14 behind=0-2,9 ahead=2 check=15220597708672431347";

TEST_CASE("a state of version 2 is read") {
  const Crew crew{on_tcp(), serving(20)};
  CHECK(rest_from(crew, version_2, {.seed = 7, .rank = 1, .world_size = 2, .uneven = true}) ==
        Indices{9, 17, 19});
}

TEST_CASE("a damaged state is refused, and changes nothing") {
  feed::AnyLoader loader = make_loader(on_tcp(), {}, {.seed = 7, .rank = 1, .world_size = 2});
  const std::string before = loader.state();
  const auto refused = [&](const std::string& text) {
    return error_of([&] { loader.restore(text); }).code == hr::Errc::bad_state;
  };
  const auto damaged = [](const std::string& text) {
    return error_of([&] { wire::SavedState::decode(text); }).code == hr::Errc::bad_state;
  };
  for (const std::string& text : {version_1, version_2}) {
    for (std::size_t at = 0; at < text.size(); ++at) {
      EXPECT(damaged(text.substr(0, at)));
      EXPECT(damaged(std::string{text}.erase(at, 1)));
      for (const char letter : {'0', '9', ' ', ',', '-', '\0'})
        EXPECT(letter == text[at] || damaged(std::string{text}.replace(at, 1, 1, letter)));
    }
  }
  CHECK(refused(version_1 + " " + version_1));
  // Well formed, but of no position that there is.
  CHECK(refused(wire::SavedState{{1, 20}, {7, 0, 0, false}, {}}.encode()));
  CHECK(refused(wire::SavedState{{1, 20}, {7, 1, 2, false}, {0, 11, {}}}.encode()));
  CHECK(refused(wire::SavedState{{1, 20}, {7, 1, 2, false}, {0, 4, {10}, true}}.encode()));
  CHECK(refused(wire::SavedState{{1, 20}, {7, 1, 2, false}, {0, 0, {}, false, {21, {}}}}.encode()));
  CHECK(refused(wire::SavedState{{1, 20}, {7, 1, 2, false}, {0, 0, {}, false, {5, {5}}}}.encode()));
  CHECK(refused(wire::SavedState{{1, 20}, {7, 1, 2, false}, {0, 0, {}, false, {5, {3, 3}}}}.encode()));
  CHECK(refused(version_1.substr(0, version_1.find("6-7")) + "6-18446744073709551615"));
  CHECK(loader.state() == before);
  CHECK(contains(restore_error("headrace-loader/3 anything").text, "upgrade"));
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
