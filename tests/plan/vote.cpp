// How a loader chooses its dataset.
#include <headrace/feed/plan/dataset_vote.hpp>

#include "plan/driver.hpp"

namespace test::plan {
namespace {

ServedDataset served(const std::string& name, std::uint64_t batches) {
  return {name, {fingerprint(name), batches}};
}

const ServedDataset cats = served("cats", 10);
const ServedDataset dogs = served("dogs", 10);
const ServedDataset more_cats = served("cats", 11);
constexpr Instant vote_start{1h};

using Votes = std::vector<const ServedDataset*>;

TEST_CASE("most of the workers choose the dataset, and the choice is final") {
  DatasetVote vote{""};
  CHECK(vote.objection(dogs).empty());
  vote.count(Votes{&dogs, &cats, &more_cats, &cats}, true, vote_start);
  vote.count(Votes{&dogs, &dogs, &dogs}, true, vote_start);
  CHECK(vote.chosen() == cats.id);
  vote.on_admitted(cats);
  CHECK(vote.objection(cats).empty());
  CHECK(vote.objection(dogs) == R"(it serves the dataset "dogs" of 10 batches, not "cats" of 10)");
  CHECK(vote.objection(more_cats) == R"(it serves the dataset "cats" of 11 batches, not "cats" of 10)");
}

TEST_CASE("the vote waits half a second for other workers, counted from a vote that still stands") {
  DatasetVote vote{""};
  vote.count(Votes{&dogs}, false, vote_start);
  vote.count(Votes{}, true, vote_start + 1s);
  vote.count(Votes{&cats}, false, vote_start + 2s);
  vote.count(Votes{&cats}, false, vote_start + 2500ms);
  CHECK(!vote.chosen().known());
  vote.count(Votes{&cats}, false, vote_start + 2501ms);
  CHECK(vote.chosen() == cats.id);
}

TEST_CASE("only workers of a required name have a vote") {
  DatasetVote vote{"cats"};
  vote.count(Votes{&dogs, &dogs}, true, vote_start);
  CHECK(!vote.chosen().known());
  CHECK(vote.objection(dogs) == R"(it serves the dataset "dogs" of 10 batches, not "cats")");
  vote.count(Votes{&dogs, &dogs, &more_cats}, true, vote_start);
  CHECK(vote.chosen() == more_cats.id);
}

TEST_CASE("a saved state chooses the dataset, unless another is chosen or required") {
  DatasetVote vote{""};
  vote.require(cats.id);
  vote.require(cats.id);
  CHECK(vote.objection(dogs) == R"(it serves the dataset "dogs" of 10 batches, not this run's of 10)");
  CHECK_THROWS_AS(vote.require(more_cats.id), headrace::Error);
  CHECK(vote.chosen() == cats.id);

  DatasetVote named{"cats"};
  CHECK_THROWS_AS(named.require(dogs.id), headrace::Error);
  CHECK(!named.chosen().known());
}

}  // namespace
}  // namespace test::plan
