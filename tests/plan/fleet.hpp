// Workers and a trainer around a planner, in steps of a virtual millisecond. Workers take their requests in
// order, and every batch is lent.
#pragma once

#include <deque>
#include <functional>

#include "plan/driver.hpp"

namespace test::plan {

class Fleet {
 public:
  static constexpr Duration hangs = 1000h;

  // What becomes of one try at a batch.
  struct Outlook {
    Duration time{};
    bool crashes = false;
    // No other thread of the worker finishes anything meanwhile.
    bool locks = false;
  };

  struct Job {
    action::Ask ask;
    Duration ran{};
    Outlook outlook{};
    bool reported = false;
  };

  struct Worker {
    std::size_t threads = 1;
    bool frozen = false;
    std::deque<Job> queue{};
    std::vector<Job> running{};
    std::optional<WorkerPlace> place{};
  };

  // Unless they are `modern`, the workers are those of the first release.
  Fleet(const LoaderOptions& options, std::uint64_t batches, std::size_t count, std::size_t threads = 1,
        bool modern = true)
      : driver{options, batches, {}}, modern_{modern} {
    driver.capacity = SIZE_MAX / 2;
    while (workers.size() < count) add_worker(threads);
  }

  void add_worker(std::size_t threads = 1, std::optional<WorkerPlace> place = std::nullopt) {
    workers[++last_worker_] = {.threads = threads, .place = place};
    driver.planner.on_worker_ready(last_worker_, threads, modern_, 0, place);
  }

  void kill(WorkerId id) {
    workers.erase(id);
    driver.planner.on_worker_lost(id, Loss::death);
  }

  void run_for(Duration time) {
    for (const Instant end = driver.input.now + time; driver.input.now < end;) tick();
  }

  // Runs until the trainer has been through the epoch or has an error, and gives the time that took.
  Duration finish(Duration limit = 60s) {
    const Instant start = driver.input.now;
    while (cursor.next < driver.input.batches && error.empty()) {
      EXPECT(driver.input.now - start < limit);
      tick();
    }
    return driver.input.now - start;
  }

  // The trainer goes on after an error, or moves to another epoch.
  void plan(std::uint64_t epoch) {
    if (epoch != cursor.epoch) cursor = {epoch, 0, {}};
    error.clear();
    const std::uint64_t generation = driver.planner.window().generation() + 1;
    if (open_) {
      driver.planner.start_open_plan(generation, epoch, *open_);
    } else {
      driver.planner.start_plan(generation, cursor);
    }
    carry_out(driver.execute_all());
  }

  // Starts an open epoch with a request for each of these places. From then on `plan` goes on in that epoch.
  void open(std::uint64_t epoch, const std::vector<std::optional<WorkerPlace>>& places) {
    open_.emplace(open_ ? open_->opening() + 1 : 1);
    cursor = {epoch, 0, {}};
    driver.input.batches = 0;
    plan(epoch);
    for (const std::optional<WorkerPlace> place : places) request(place);
  }

  // `finish` waits for this batch too.
  void request(std::optional<WorkerPlace> place = std::nullopt) {
    const auto& [step, wanted] = open_.value().add({}, place);
    driver.planner.on_request(step, wanted);
    ++driver.input.batches;
  }

  [[nodiscard]] std::size_t tries(std::uint64_t index) const {
    return static_cast<std::size_t>(std::ranges::count(begun, index, &BatchId::index));
  }

  Driver driver;
  std::map<WorkerId, Worker> workers;
  std::function<Outlook(BatchId, WorkerId)> outlook = [](BatchId, WorkerId) { return Outlook{20ms}; };
  std::size_t batch_size = 100;
  Duration step_time{};
  Duration tick_time = 1ms;

  Cursor cursor;
  Numbers consumed;
  Numbers skipped;
  std::string error;
  // These record the tries that began, the time that they take in the trainer's epoch, and the trainer's
  // waiting.
  std::vector<BatchId> begun;
  Duration work{};
  Duration waited{};

 private:
  void tick() {
    driver.wait(tick_time);
    for (auto at = workers.begin(); at != workers.end();) {
      const WorkerId id = at->first;
      Worker& worker = at->second;
      ++at;
      if (!worker.frozen && !advance(id, worker)) kill(id);
    }
    train();
    carry_out(driver.round());
  }

  // Gives false if the worker crashes.
  bool advance(WorkerId id, Worker& worker) {
    const Instant now = driver.input.now;
    const bool probed = probed_.erase(id) != 0;
    if (probed) driver.planner.on_worker_ready(id, worker.threads, modern_, 0, worker.place);
    const bool locked = std::ranges::any_of(worker.running, [](const Job& job) { return job.outlook.locks; });
    for (auto job = worker.running.begin(); job != worker.running.end();) {
      const RequestId request = job->ask.request;
      const bool wanted = driver.planner.attempts().contains(request);
      job->ran += tick_time;
      if (job->ran >= job->outlook.time && !locked) {
        if (job->outlook.crashes) return false;
        if (wanted) driver.offer(request, batch_size, true, job->outlook.time);
        job = worker.running.erase(job);
        continue;
      }
      if (modern_ && wanted && job->ran >= 15ms && (!std::exchange(job->reported, true) || probed))
        driver.planner.on_started(request, job->ran, now);
      ++job;
    }
    while (!worker.queue.empty() && worker.running.size() < worker.threads) {
      Job job = worker.queue.front();
      const bool alone = modern_ && job.ask.alone;
      if (alone && !worker.running.empty()) break;
      if (alone) driver.planner.on_admitted(job.ask.request);
      job.outlook = outlook(job.ask.batch, id);
      begun.push_back(job.ask.batch);
      if (job.ask.batch.epoch == cursor.epoch) work += job.outlook.time;
      worker.running.push_back(job);
      worker.queue.pop_front();
    }
    return true;
  }

  void train() {
    driver.input.starving = false;
    while (driver.input.now >= busy_until_ && cursor.next < driver.input.batches && error.empty()) {
      driver.input.starving = queue_.empty();
      if (queue_.empty()) {
        waited += tick_time;
        return;
      }
      const action::Deliver step = queue_.front();
      queue_.pop_front();
      driver.take();
      EXPECT(step.batch.epoch == cursor.epoch && step.batch.index == step.step);
      if (step.error) {
        error = text_of(step.error);
        return;
      }
      EXPECT(step.step >= cursor.next && !cursor.ahead.contains(step.step));
      cursor.consume(step.step);
      if (open_) open_->consume(step.step);
      consumed.push_back(step.step);
      if (step.request == 0) skipped.push_back(step.step);
      if (step.request != 0) driver.free(step.request);
      busy_until_ = driver.input.now + step_time;
    }
  }

  void carry_out(const Outcome& outcome) {
    for (const action::Ask& ask : outcome.asks) workers.at(ask.worker).queue.push_back({ask});
    for (const RequestId request : outcome.drops) {
      for (auto& [id, worker] : workers)
        std::erase_if(worker.queue, [&](const Job& job) { return job.ask.request == request; });
    }
    probed_.insert(outcome.probes.begin(), outcome.probes.end());
    queue_.insert(queue_.end(), outcome.deliveries.begin(), outcome.deliveries.end());
  }

  const bool modern_;
  WorkerId last_worker_ = 0;
  std::optional<OpenEpoch> open_;
  std::set<WorkerId> probed_;
  std::deque<action::Deliver> queue_;
  Instant busy_until_;
};

}  // namespace test::plan
