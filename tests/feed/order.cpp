// Which batches a rank gets and in what order, and the permutation of samples.
#include <cstdlib>
#include <set>

#include "feed/fixture.hpp"

namespace test {
namespace {

TEST_CASE("the order is the same for one worker and for three", "[transport]") {
  FOR_EACH_SETTING;
  const Make uneven = [](feed::BatchId id, feed::BatchWriter& out) {
    if (id.index % 5 == 0) std::this_thread::sleep_for(2ms);
    write_numbered(id, out);
  };
  const Crew first{setting, serving(60), uneven};
  const Crew second{setting, serving(60), uneven, 2};
  const Crew third{setting, serving(60), uneven};
  feed::AnyLoader one = make_loader(setting, {first.address()}, {.seed = 7});
  feed::AnyLoader three = make_loader(setting, {first.address(), second.address(), third.address()},
                                      {.seed = 7, .second_tries = false});
  await_threads(three, 4);
  CHECK(drain(one.epoch(2)) == range(0, 60));
  CHECK(drain(three.epoch(2)) == range(0, 60));
  for (const feed::WorkerStats& worker : three.stats().workers) CHECK(worker.batches > 0);
}

TEST_CASE("a batch's id has the seed and the epoch, and an epoch can be left or repeated") {
  const Crew crew{on_tcp(), serving(10)};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.seed = UINT64_MAX});
  feed::Epoch left = loader.epoch(4);
  CHECK(take(left).id() == feed::BatchId{UINT64_MAX, 4, 0});
  CHECK(drain(loader.epoch(4), 2) == Indices{1, 2});
  sleep_until([&] { return loader.stats().queue_depth == 4; });

  feed::Epoch next = loader.epoch(5);
  sleep_until([&] { return stats_of(loader, crew.address()).batches == 11; });
  CHECK(next_error(left).code == hr::Errc::invalid_handle);
  CHECK(take(next).id() == feed::BatchId{UINT64_MAX, 5, 0});
  CHECK(drain(next) == range(1, 10));
  CHECK(!next.next());
  CHECK(drain(loader.epoch(5)) == range(0, 10));
  CHECK(loader.current_epoch() == 5);
}

TEST_CASE("first_ready goes past a batch that is slow, and the default waits for it") {
  const feed::Order order = GENERATE(feed::Order::repeatable, feed::Order::first_ready);
  Brake brake;
  const Crew crew{on_tcp(), serving(30),
                  [&](feed::BatchId id, feed::BatchWriter& out) {
                    if (id.index == 0) brake.hold();
                    write_numbered(id, out);
                  },
                  2};
  feed::AnyLoader loader = make_loader(on_tcp(), {crew.address()}, {.prefetch = 4, .order = order});
  feed::Epoch epoch = loader.epoch(0);
  if (order == feed::Order::first_ready) {
    CHECK(drain(epoch, 29) == range(1, 30));
  } else {
    sleep_until([&] { return stats_of(loader, crew.address()).batches == 3; });
  }
  CHECK(!epoch.wait(a_moment()));
  brake.release();
  CHECK(drain(epoch) == range(0, order == feed::Order::first_ready ? 1 : 30));
}

TEST_CASE("ranks take equal steps, and share out the batches") {
  const auto [batches, pad, steps] =
      GENERATE(std::tuple{9U, false, 3U}, std::tuple{9U, true, 3U}, std::tuple{11U, false, 3U},
               std::tuple{10U, true, 4U}, std::tuple{1U, true, 1U});
  const Crew crew{on_tcp(), serving(batches)};
  for (std::uint32_t rank = 0; rank < 3; ++rank) {
    feed::AnyLoader loader =
        make_loader(on_tcp(), {crew.address()}, {.rank = rank, .world_size = 3, .pad = pad});
    Indices wanted = range(rank, 3 * steps, 3);
    for (std::uint64_t& index : wanted) index %= batches;
    CHECK(loader.steps() == steps);
    CHECK(drain(loader.epoch(0)) == wanted);
  }
}

TEST_CASE("uneven ranks give each batch once, though some have none") {
  const std::uint64_t batches = GENERATE(1U, 9U, 11U);
  const Crew crew{on_tcp(), serving(batches)};
  for (std::uint32_t rank = 0; rank < 3; ++rank) {
    feed::AnyLoader loader =
        make_loader(on_tcp(), {crew.address()}, {.rank = rank, .world_size = 3, .uneven = true});
    for (const std::uint64_t epoch : {0U, 1U, 1U})
      CHECK(drain(loader.epoch(epoch)) == range(rank, batches, 3));
    CHECK(loader.steps() == range(rank, batches, 3).size());
  }
  CHECK(contains(error_of([] { make_loader(on_tcp(), {}, {.pad = true, .uneven = true}); }).text,
                 "pad and uneven"));
}

TEST_CASE("fewer batches than ranks is an error on every rank") {
  const Crew crew{on_tcp(), serving(2)};
  feed::AnyLoader loader =
      make_loader(on_tcp(), {crew.address()}, {.rank = GENERATE(0U, 2U), .world_size = 3});
  feed::Epoch epoch = loader.epoch(0);
  const Thrown error = next_error(epoch);
  CHECK(error.code == hr::Errc::bad_option);
  CHECK(contains(error.text, "2 batches for 3 ranks"));
  CHECK(error_of([&] { static_cast<void>(loader.steps()); }).code == hr::Errc::bad_option);
}

Indices head_of(const feed::Permutation& permutation, std::uint64_t count) {
  Indices samples = range(0, count);
  for (std::uint64_t& position : samples) position = permutation[position];
  return samples;
}

TEST_CASE("a permutation has each sample once") {
  for (const std::uint64_t size : joined(range(0, 300), {1023, 1024, 1025, 4097, 65'536, 100'003})) {
    const feed::Permutation permutation{size, size % 7, size % 3};
    EXPECT(sorted(head_of(permutation, size)) == range(0, size));
    CHECK(error_of([&] { static_cast<void>(permutation[size]); }).code == hr::Errc::out_of_range);
  }
}

TEST_CASE("a permutation of any size spreads its samples evenly") {
  const std::uint64_t size = GENERATE(as<std::uint64_t>{}, 1'000'000'000, (1ULL << 62) + 1, UINT64_MAX);
  const feed::Permutation permutation{size, 1};
  const Indices samples = sorted(head_of(permutation, 10'000));
  CHECK(std::ranges::adjacent_find(samples) == samples.end());
  CHECK(samples.back() < size);
  CHECK(permutation[size - 1] < size);
  for (std::uint64_t tenth = 1; tenth < 10; ++tenth) {
    EXPECT(samples[tenth * 1000 - 200] < size / 10 * tenth);
    EXPECT(samples[tenth * 1000 + 200] > size / 10 * tenth);
  }
}

TEST_CASE("a permutation is the same in every release") {
  CHECK(head_of({10, 0}, 10) == Indices{8, 1, 4, 9, 2, 3, 0, 6, 7, 5});
  CHECK(head_of({1'000'000'000, 7, 3}, 3) == Indices{107548866, 288237207, 309737870});
  CHECK(head_of({UINT64_MAX, UINT64_MAX, 1}, 2) == Indices{6145122988943393963, 6686505953855603770});
  CHECK(head_of({1000, feed::BatchId{7, 3, 99}}, 20) == head_of({1000, 7, 3}, 20));
}

TEST_CASE("each seed and epoch has an order of its own, and a small set takes every order") {
  std::set<Indices> of_many;
  std::set<Indices> of_four;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    for (std::uint64_t epoch = 0; epoch < 20; ++epoch) {
      of_many.insert(head_of({1000, seed, epoch}, 8));
      of_four.insert(head_of({4, seed, epoch}, 4));
    }
  }
  CHECK(of_many.size() == 400);
  CHECK(of_four.size() == 24);
}

// "rank/world_size", or the error, in a process with only these variables.
std::string rank_with(const std::vector<std::string>& variables) {
  const Child child{[&](const Line& parent) {
    ::clearenv();
    for (const std::string& variable : variables) ::putenv(const_cast<char*>(variable.c_str()));
    feed::Rank found;
    const Thrown error = error_of([&] { found = feed::rank_from_environment(); });
    EXPECT(!error.code || error.code == hr::Errc::bad_option);
    parent.say(error.code ? error.text : std::to_string(found.rank) + "/" + std::to_string(found.world_size));
  }};
  return child.line().hear();
}

TEST_CASE("the rank comes from the innermost launcher") {
  CHECK(rank_with({}) == "0/1");
  CHECK(rank_with({"RANK=3", "WORLD_SIZE=8", "LOCAL_RANK=1"}) == "3/8");
  CHECK(rank_with({"OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE=2"}) == "1/2");
  CHECK(rank_with({"MV2_COMM_WORLD_RANK=2", "MV2_COMM_WORLD_SIZE=3"}) == "2/3");
  CHECK(rank_with({"PMI_RANK=4", "PMI_SIZE=5"}) == "4/5");
  CHECK(rank_with({"SLURM_PROCID=5", "SLURM_NTASKS=6"}) == "5/6");
  CHECK(rank_with({"SLURM_PROCID=1", "SLURM_NTASKS=6", "SLURM_STEP_NUM_TASKS=2"}) == "1/2");
  CHECK(rank_with({"SLURM_PROCID=0"}) == "0/1");
  CHECK(rank_with({"SLURM_PROCID=0", "SLURM_NTASKS=8", "SLURM_JOB_ID=7"}) == "0/1");
  CHECK(rank_with({"SLURM_PROCID=0", "SLURM_NTASKS=8", "SLURM_JOB_ID=7", "SLURM_STEP_ID=0"}) == "0/8");
  CHECK(rank_with({"SLURM_PROCID=1", "SLURM_NTASKS=2", "RANK=9", "WORLD_SIZE=16"}) == "9/16");
  CHECK(rank_with({"SLURM_PROCID=0", "SLURM_NTASKS=2", "PMI_RANK=3", "PMI_SIZE=4"}) == "3/4");
}

TEST_CASE("trainers that a launcher without RANK has started do not all take one rank") {
  // Lightning's launcher, in a step of one task and then of one for each host.
  CHECK(contains(rank_with({"WORLD_SIZE=8", "LOCAL_RANK=5", "SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=1",
                            "SLURM_JOB_ID=7", "SLURM_STEP_ID=0"}),
                 R"(WORLD_SIZE is "8", but RANK is not set and SLURM_STEP_NUM_TASKS is "1")"));
  CHECK(contains(rank_with({"WORLD_SIZE=8", "SLURM_PROCID=1", "SLURM_NTASKS=2"}), "SLURM_NTASKS"));
  CHECK(
      contains(rank_with({"WORLD_SIZE=8", "OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=1"}), "OMPI_COMM"));
  CHECK(contains(rank_with({"WORLD_SIZE=many", "PMI_RANK=0", "PMI_SIZE=1"}), "PMI_SIZE"));
  CHECK(contains(rank_with({"SLURM_PROCID=3"}), "SLURM_PROCID"));
  CHECK(contains(rank_with({"PMIX_RANK=3"}), "PMIX_RANK"));
  CHECK(rank_with({"WORLD_SIZE=02", "PMI_RANK=1", "PMI_SIZE=2"}) == "1/2");
}

TEST_CASE("a rank that is set by hand may be untidy, but not senseless") {
  CHECK(rank_with({"RANK= 03 ", "WORLD_SIZE=8\r\n"}) == "3/8");
  CHECK(rank_with({"RANK=", "WORLD_SIZE="}) == "0/1");
  CHECK(rank_with({"WORLD_SIZE=1"}) == "0/1");
  CHECK(rank_with({"WORLD_SIZE=4", "SLURM_PROCID=2", "SLURM_NTASKS=4"}) == "2/4");
  for (const char* rank : {"RANK=4", "RANK=-1", "RANK=one", "RANK=1.0", "RANK=4294967296", "RANK="})
    CHECK(contains(rank_with({rank, "WORLD_SIZE=4"}), R"(WORLD_SIZE is "4")"));
  CHECK(contains(rank_with({"RANK=1"}), "WORLD_SIZE"));
  CHECK(contains(rank_with({"RANK=0", "WORLD_SIZE=0"}), "WORLD_SIZE"));
}

}  // namespace
}  // namespace test
