// Stands in for the planner's owner, in virtual time. It has a pool, and records the other actions.
#pragma once

#include <headrace/feed/plan/planner.hpp>
#include <map>
#include <set>
#include <vector>

#include "support/catch.hpp"
#include "support/expect.hpp"
#include "support/time.hpp"

namespace test::plan {

using namespace headrace::detail::feed;
using headrace::detail::Duration;
using headrace::detail::Instant;
using headrace::feed::BatchId;
using headrace::feed::Bottleneck;
using headrace::feed::LoaderOptions;
using headrace::feed::OnError;
using headrace::feed::Order;

using Numbers = std::vector<std::uint64_t>;

inline std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return thrown.what();
  }
}

// The actions of one round.
struct Outcome {
  [[nodiscard]] Numbers asked_steps() const { return column(asks, &action::Ask::step); }
  [[nodiscard]] Numbers asked_workers() const { return column(asks, &action::Ask::worker); }
  [[nodiscard]] Numbers delivered_steps() const { return column(deliveries, &action::Deliver::step); }

  template <class Row>
  static Numbers column(const std::vector<Row>& rows, std::uint64_t Row::* field) {
    Numbers values;
    values.reserve(rows.size());
    for (const Row& row : rows) values.push_back(row.*field);
    return values;
  }

  std::vector<action::Ask> asks;
  std::vector<action::Deliver> deliveries;
  Numbers probes;
  Numbers fetches;
  Numbers defers;
  Numbers drops;
  Numbers releases;
};

class Driver {
 public:
  // Starts epoch 0 with workers 1, 2 and so on, which have these threads.
  Driver(const LoaderOptions& options, std::uint64_t batches, const Numbers& threads) : planner{options} {
    input.now = Instant{1h};
    input.batches = batches;
    for (std::size_t at = 0; at < threads.size(); ++at) planner.on_worker_ready(at + 1, threads[at]);
    planner.start_plan(1, {});
  }

  void wait(Duration time) { input.now += time; }

  void offer(RequestId request, std::size_t size = 100, bool lent = false,
             Duration make_time = Duration::max()) {
    EXPECT(held.emplace(request, Held{.lent = lent}).second);
    planner.on_offered(request, size, make_time, input.now);
  }

  void fail(RequestId request) { planner.on_make_failed(request, "on purpose", input.now); }
  void arrive(RequestId request) { planner.on_fetched(request, input.now); }

  // The batch is lent, so it lands within the next round.
  void lend(RequestId request, std::size_t size = 100) { offer(request, size, true); }

  // The trainer takes a step from its queue.
  void take() {
    EXPECT(input.queued != 0);
    --input.queued;
  }

  // The batch's memory is free again.
  void free(RequestId request) {
    used -= held.at(request).size;
    held.erase(request);
  }

  Outcome round() {
    planner.start_round(input);
    return execute_all();
  }

  Outcome execute_all() {
    outcome_ = {};
    while (const std::optional<Action> next = planner.next_action())
      std::visit([this](const auto& typed) { this->execute(typed); }, *next);
    return outcome_;
  }

  struct Held {
    bool lent = false;
    bool placed = false;
    bool kept = false;
    std::size_t size = 0;
  };

  Planner planner;
  RoundInput input;
  std::size_t capacity = 1'000'000;
  std::size_t used = 0;
  // These have been offered, and are neither released nor freed.
  std::map<RequestId, Held> held;

 private:
  void execute(const action::Ask& ask) {
    EXPECT(ask.request == ++last_request_ && planner.workers().at(ask.worker).threads != 0);
    outcome_.asks.push_back(ask);
  }

  void execute(const action::PlaceBatch& place) {
    Held& batch = held.at(place.request);
    EXPECT(!batch.placed);
    if (place.size > capacity)
      return planner.on_place_failed(std::make_exception_ptr(std::length_error{"too large"}));
    largest_ = std::max(largest_, place.size);
    if (used + place.size + place.reserved * largest_ > capacity) return planner.on_no_room();
    batch.placed = true;
    batch.size = place.size;
    used += place.size;
    if (batch.lent) return planner.on_borrowed();
    planner.on_placed();
  }

  void execute(const action::Probe& probe) { outcome_.probes.push_back(probe.worker); }
  void execute(const action::Defer& defer) { outcome_.defers.push_back(defer.request); }
  void execute(const action::Drop& drop) { outcome_.drops.push_back(drop.request); }

  void execute(const action::Fetch& fetch) {
    EXPECT(held.at(fetch.request).placed);
    outcome_.fetches.push_back(fetch.request);
  }

  void execute(const action::Keep& keep) {
    Held& batch = held.at(keep.request);
    EXPECT(batch.placed && !batch.kept);
    batch.kept = true;
  }

  void execute(const action::Release& release) {
    free(release.request);
    outcome_.releases.push_back(release.request);
  }

  void execute(const action::Deliver& deliver) {
    EXPECT(deliver.request == 0 || (held.at(deliver.request).kept && !deliver.error));
    ++input.queued;
    input.starving = false;
    outcome_.deliveries.push_back(deliver);
  }

  Outcome outcome_;
  RequestId last_request_ = 0;
  std::size_t largest_ = 0;
};

}  // namespace test::plan
