// Random epochs in virtual time, with workers that are slow, hang, throw, evict and die, batches that
// crash or hang any worker, and a trainer that holds batches, restarts and runs on into the next epoch.
// Some epochs may be open, with requests that are bound to places. HEADRACE_SEED=n replays one.
#include <cstdlib>
#include <deque>
#include <random>

#include "plan/driver.hpp"

namespace test::plan {
namespace {

enum class Epochs : std::uint8_t { ordinary, mostly_open };

class RandomEpoch {
 public:
  RandomEpoch(std::uint64_t seed, Epochs epochs)
      : epochs_{epochs}, random_{seed}, options_{draw_options()}, driver_{options_, 20 + below(60), {}} {
    driver_.capacity = max_size * (1 + below(8));
    if (chance(200)) crashing_ = below(20);
    if (options_.batch_timeout != 0s && chance(500)) hanging_ = below(20);
    for (std::uint64_t count = 1 + below(5); count != 0; --count) add_worker();
    if (epochs_ == Epochs::ordinary) return;
    places_ = static_cast<WorkerPlace>(below(4));
    start_epoch(0);
  }

  // Throws if an invariant is broken, or the epoch does not end.
  void run() {
    for (bool goes_on = true; goes_on;) {
      while (cursor_.next < steps()) tick();
      EXPECT(cursor_.ahead.empty() && std::exchange(outcomes_, 0) == steps());
      goes_on = chance(200);
      if (!goes_on) break;
      const bool same_number = epochs_ == Epochs::mostly_open && chance(500);
      start_epoch(same_number ? cursor_.epoch : cursor_.epoch + 1 + below(4) / 3);
    }

    // Nothing may be left behind, here or at a worker.
    driver_.planner.stop_plan();
    for (auto& [request, job] : orders_) job.due = std::min(job.due, driver_.input.now + 1s);
    do {
      tick();
    } while (!driver_.planner.attempts().empty() || !in_use_.empty());
    tick();
    EXPECT(queue_.empty() && driver_.held.empty() && driver_.used == 0 && orders_.empty());
  }

  [[nodiscard]] PlannerCounts counts() const { return driver_.planner.counts(); }

 private:
  static constexpr std::size_t max_size = 100;

  struct Worker {
    std::uint64_t threads = 0;
    Duration make_time{};
    // These are chances in a thousand, for each batch.
    std::uint64_t throws = 0;
    std::uint64_t hangs = 0;
    bool lends = false;
    bool reports = false;
    std::optional<WorkerPlace> place;
  };

  // What a worker holds for one request.
  struct Job {
    enum class State : std::uint8_t { queued, making, offered, sending };

    action::Ask ask;
    State state = State::queued;
    Instant started{};
    Instant due{};
  };

  struct Queued {
    std::uint64_t generation = 0;
    action::Deliver step;
  };

  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  bool chance(std::uint64_t in_a_thousand) { return below(1000) < in_a_thousand; }
  Instant in_up_to(Duration most) {
    return driver_.input.now + most * static_cast<Duration::rep>(1 + below(100)) / 100;
  }

  [[nodiscard]] std::uint64_t steps() const { return driver_.planner.shard().steps(driver_.input.batches); }

  void start_epoch(std::uint64_t epoch) {
    cursor_ = {epoch, 0, {}};
    outcomes_ = 0;
    requests_.clear();
    open_.reset();
    if (epochs_ == Epochs::mostly_open && chance(800)) open_.emplace(++last_opening_);
    restart();
  }

  // The trainer may fall behind with its requests, so that the epoch is at its end for a while.
  void add_requests() {
    for (std::uint64_t count = chance(200) ? below(8) : 0; count != 0 && requests_.size() < steps();
         --count) {
      const bool bound = places_ != 0 && chance(800);
      const auto& [step, request] = open_.value().add(
          {}, bound ? std::optional{static_cast<WorkerPlace>(below(places_))} : std::nullopt);
      requests_.push_back(request);
      driver_.planner.on_request(step, request);
    }
  }

  // A place stays vacant for a while after its worker has gone.
  void fill_places() {
    for (WorkerPlace place = 0; place < places_; ++place) {
      const bool held =
          std::ranges::any_of(workers_, [&](const auto& entry) { return entry.second.place == place; });
      if (!held && chance(100)) add_worker(place);
    }
  }

  LoaderOptions draw_options() {
    LoaderOptions options;
    options.seed = below(100);
    options.world_size = static_cast<std::uint32_t>(1 + below(3));
    options.rank = static_cast<std::uint32_t>(below(options.world_size));
    options.prefetch = chance(500) ? 0 : 1 + below(12);
    options.order = chance(500) ? Order::repeatable : Order::first_ready;
    options.pad = chance(500);
    options.on_error = static_cast<OnError>(below(3));
    options.retries = static_cast<std::uint32_t>(below(3));
    options.batch_timeout = chance(500) ? 0ms : 600ms;
    options.second_tries = options.batch_timeout == 0s || chance(700);
    return options;
  }

  // There is always a worker that hangs or dies only of a bad batch, so the epoch can always end.
  void add_worker(std::optional<WorkerPlace> place = std::nullopt) {
    Worker& worker = workers_[++last_worker_];
    worker.threads = 1 + below(3);
    worker.make_time = chance(200) ? 400ms : 30ms;
    worker.throws = chance(300) ? 300 : 10;
    if (!workers_.contains(sound_)) sound_ = last_worker_;
    worker.reports = chance(700);
    worker.hangs = last_worker_ != sound_ && chance(300) ? 100 : 0;
    worker.lends = chance(300);
    worker.place = place;
    driver_.planner.on_worker_ready(last_worker_, worker.threads, worker.reports, 0, place);
  }

  void lose_worker(WorkerId id, bool died) {
    if (workers_.erase(id) == 0) return;
    std::erase_if(orders_, [&](const auto& entry) { return entry.second.ask.worker == id; });
    driver_.planner.on_worker_lost(id, died ? Loss::death : Loss::dismissed);
    if (id == sound_) add_worker();
  }

  void tick() {
    EXPECT(++ticks_ < 100'000);
    driver_.wait(5ms);
    if (const WorkerId id = 1 + below(last_worker_); id != sound_ && chance(20)) {
      const bool died = chance(800);
      // Nothing can tell this from a crash.
      for (const auto& [request, job] : orders_) {
        if (died && job.ask.worker == id && job.ask.alone) may_fail_.insert(job.ask.batch);
      }
      lose_worker(id, died);
    }
    if (workers_.size() < 5 && chance(10)) add_worker();
    fill_places();
    run_workers();
    run_trainer();
    carry_out(driver_.round());
    const std::size_t open = driver_.planner.window().steps().size();
    EXPECT(options_.prefetch == 0 || open == 0 || open + queue_.size() <= options_.prefetch);
  }

  void carry_out(const Outcome& outcome) {
    for (const WorkerId id : outcome.probes) {
      if (workers_.contains(id)) answer_probe(id);
    }
    for (const action::Ask& ask : outcome.asks) on_ask(ask);
    for (const RequestId request : outcome.drops) {
      EXPECT(!orders_.contains(request) || orders_.at(request).state != Job::State::sending);
      orders_.erase(request);
    }
    for (const RequestId request : outcome.fetches) {
      Job& job = orders_.at(request);
      EXPECT(job.state == Job::State::offered);
      job.state = Job::State::sending;
      job.due = in_up_to(chance(50) ? 500ms : 20ms);
    }
    for (const RequestId request : outcome.releases) return_if_lent(request);
    for (const action::Deliver& step : outcome.deliveries) queue_.push_back({generation_, step});
  }

  void answer_probe(WorkerId id) {
    const Worker& worker = workers_.at(id);
    driver_.planner.on_worker_ready(id, worker.threads, worker.reports, 0, worker.place);
    for (const auto& [request, job] : orders_) {
      if (worker.reports && job.ask.worker == id && job.state == Job::State::making &&
          driver_.planner.attempts().contains(request))
        driver_.planner.on_started(request, driver_.input.now - job.started, driver_.input.now);
    }
  }

  void on_ask(const action::Ask& ask) {
    EXPECT(workers_.contains(ask.worker) && ask.batch.epoch - cursor_.epoch <= 1);
    orders_[ask.request].ask = ask;
    batch_of_[ask.request] = ask.batch;
    wanted_of_[ask.request] = ask.wanted;
    EXPECT(ask.wanted == (open_ ? requests_.at(ask.batch.index) : nullptr));
    if (ask.wanted && ask.wanted->place) check_order_of_place(ask);
  }

  // Each earlier step of the place has its outcome, or was asked for first.
  void check_order_of_place(const action::Ask& ask) const {
    EXPECT(workers_.at(ask.worker).place == ask.wanted->place);
    for (const auto& [position, step] : driver_.planner.window().steps()) {
      if (position >= ask.step || !step.pending() || step.place() != ask.wanted->place) continue;
      EXPECT(std::ranges::any_of(driver_.planner.attempts(), [&, wanted = step.wanted](const auto& entry) {
        return entry.first < ask.request && entry.second.wanted == wanted;
      }));
    }
  }

  void return_if_lent(RequestId request) {
    if (lent_.erase(request) != 0) orders_.erase(request);
  }

  void run_workers() {
    std::map<WorkerId, std::uint64_t> busy;
    std::set<WorkerId> crashed;
    // A worker that reports starts nothing else while it has a batch to make alone.
    std::map<WorkerId, RequestId> reserved;
    for (const auto& [request, job] : orders_) {
      const bool hung = job.state == Job::State::making && job.due - driver_.input.now > 1s;
      if (job.ask.alone && !hung && workers_.at(job.ask.worker).reports && job.state != Job::State::offered)
        reserved.emplace(job.ask.worker, request);
    }
    for (const auto& [request, job] : orders_)
      busy[job.ask.worker] += job.state == Job::State::making ? 1U : 0U;
    for (auto at = orders_.begin(); at != orders_.end();) {
      Job& job = at->second;
      const Worker& worker = workers_.at(job.ask.worker);
      const bool may_start = !reserved.contains(job.ask.worker) || reserved[job.ask.worker] == at->first;
      if (job.state == Job::State::queued && may_start && busy[job.ask.worker] < worker.threads) {
        ++busy[job.ask.worker];
        job.state = Job::State::making;
        start(job, worker);
        if (job.ask.batch.index == crashing_) crashed.insert(job.ask.worker);
      }
      const bool ended = answer_if_due(job, worker);
      at = ended ? orders_.erase(at) : std::next(at);
    }
    for (const WorkerId id : crashed) lose_worker(id, true);
  }

  // A hang ends at last, or the bad batch would leave no thread to make the others.
  void start(Job& job, const Worker& worker) {
    const bool hangs = chance(worker.hangs) || job.ask.batch.index == hanging_;
    job.started = driver_.input.now;
    job.due = hangs ? driver_.input.now + 5s : in_up_to(worker.make_time);
    if (job.ask.batch.index == crashing_ || (hangs && options_.batch_timeout != 0s))
      may_fail_.insert(job.ask.batch);
    if (!worker.reports || !driver_.planner.attempts().contains(job.ask.request)) return;
    if (job.ask.alone) driver_.planner.on_admitted(job.ask.request);
    driver_.planner.on_started(job.ask.request, {}, driver_.input.now);
  }

  // Gives true if the worker is done with the request.
  bool answer_if_due(Job& job, const Worker& worker) {
    const RequestId request = job.ask.request;
    // An answer may cross a `Drop`, and the planner's owner then ignores it.
    if (job.due > driver_.input.now || !driver_.planner.attempts().contains(request)) return false;
    if (job.state == Job::State::sending) {
      if (chance(50)) {
        driver_.planner.on_evicted(request);
      } else {
        driver_.arrive(request);
      }
      return true;
    }
    if (job.state != Job::State::making) return false;
    if (chance(worker.throws)) {
      may_fail_.insert(job.ask.batch);
      driver_.fail(request);
      return true;
    }
    job.state = Job::State::offered;
    if (worker.lends) lent_.insert(request);
    driver_.offer(request, job.ask.batch.index * 37 % (max_size + 1), worker.lends);
    return false;
  }

  void run_trainer() {
    std::erase_if(in_use_, [&](const auto& entry) {
      if (entry.second > driver_.input.now) return false;
      free(entry.first);
      return true;
    });
    if (driver_.planner.window().active() && chance(3)) restart();
    if (open_ && driver_.planner.window().active() && cursor_.next < 10 && chance(2))
      start_epoch(cursor_.epoch);
    if (open_) add_requests();
    if (driver_.input.now < busy_until_) return;
    driver_.input.starving = queue_.empty();
    if (queue_.empty()) return;
    const auto [generation, step] = queue_.front();
    queue_.pop_front();
    driver_.take();
    if (generation != generation_) return free(step.request);
    const std::uint64_t index =
        open_ ? step.step : (step.step * options_.world_size + options_.rank) % driver_.input.batches;
    EXPECT((step.batch == BatchId{options_.seed, cursor_.epoch, index}));
    if (step.request == 0)
      EXPECT(may_fail_.contains(step.batch) && !step.error == (options_.on_error == OnError::skip));
    // The trainer passes over a batch that will never come.
    if (step.error && (index == crashing_ || index == hanging_)) consume(step);
    if (step.error) return restart();
    consume(step);
  }

  void consume(const action::Deliver& step) {
    EXPECT(options_.order == Order::first_ready ? step.step >= cursor_.next : step.step == cursor_.next);
    EXPECT(!cursor_.ahead.contains(step.step));
    cursor_.consume(step.step);
    ++outcomes_;
    if (open_) consume_request(step.step);
    if (step.request == 0) return;
    EXPECT(wanted_of_.at(step.request) == (open_ ? requests_.at(step.step) : nullptr));
    EXPECT(batch_of_.at(step.request) == step.batch);
    in_use_[step.request] = in_up_to(chance(100) ? 300ms : 10ms);
    busy_until_ = in_up_to(chance(100) ? 100ms : 5ms);
  }

  void consume_request(std::uint64_t step) {
    const std::optional<WorkerPlace> place = requests_.at(step)->place;
    for (const auto& [earlier, request] : open_.value().unconsumed())
      EXPECT(!place || earlier >= step || request->place != place);
    open_.value().consume(step);
  }

  void free(RequestId request) {
    if (request == 0) return;
    driver_.free(request);
    return_if_lent(request);
  }

  void restart() {
    ++generation_;
    if (open_) {
      driver_.planner.start_open_plan(generation_, cursor_.epoch, *open_);
    } else {
      driver_.planner.start_plan(generation_, cursor_);
    }
    carry_out(driver_.execute_all());
  }

  Epochs epochs_;
  std::mt19937_64 random_;
  LoaderOptions options_;
  Driver driver_;
  std::uint64_t ticks_ = 0;

  std::map<WorkerId, Worker> workers_;
  WorkerId last_worker_ = 0;
  std::map<RequestId, Job> orders_;
  std::set<RequestId> lent_;
  std::map<RequestId, BatchId> batch_of_;
  std::map<RequestId, SharedRequest> wanted_of_;
  std::set<BatchId> may_fail_;
  WorkerId sound_ = 0;
  WorkerPlace places_ = 0;
  // These are the indices of the bad batches, if there are any.
  std::optional<std::uint64_t> crashing_;
  std::optional<std::uint64_t> hanging_;

  std::uint64_t generation_ = 1;
  std::deque<Queued> queue_;
  Cursor cursor_;
  std::optional<OpenEpoch> open_;
  Opening last_opening_ = 0;
  // These are all of the open epoch's, by step.
  std::vector<SharedRequest> requests_;
  std::uint64_t outcomes_ = 0;
  std::map<RequestId, Instant> in_use_;
  Instant busy_until_;
};

void run_schedules(Epochs epochs, std::uint64_t default_count) {
  const char* const only = std::getenv("HEADRACE_SEED");
  const std::uint64_t first = only != nullptr ? std::stoull(only) : 0;
  const char* const wanted = std::getenv("HEADRACE_SCHEDULES");
  const std::uint64_t count = wanted != nullptr ? std::stoull(wanted) : default_count;
  PlannerCounts total;
  for (std::uint64_t seed = first; seed < first + (only != nullptr ? 1 : count); ++seed) {
    RandomEpoch epoch{seed, epochs};
    try {
      epoch.run();
    } catch (const std::exception& error) {
      FAIL("replay with HEADRACE_SEED=" << seed << ": " << error.what());
    }
    total.asked_again += epoch.counts().asked_again;
    total.late_copies += epoch.counts().late_copies;
    total.failures += epoch.counts().failures;
  }
  // The schedules must reach the paths that they are for.
  if (only == nullptr) CHECK(std::min({total.asked_again, total.late_copies, total.failures}) > count / 2);
}

TEST_CASE("each step has exactly one outcome, and nothing leaks, whatever the workers and the trainer do") {
  run_schedules(Epochs::ordinary, 2000);
}

TEST_CASE(
    "each request gets its own batch once, from its place and in that place's order, whatever happens") {
  run_schedules(Epochs::mostly_open, 500);
}

}  // namespace
}  // namespace test::plan
