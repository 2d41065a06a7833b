#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "headrace/feed/loader/batch_pool.hpp"
#include "headrace/feed/loader/batch_trace.hpp"
#include "headrace/feed/loader/reclaimer.hpp"
#include "headrace/feed/loader/result_queue.hpp"
#include "headrace/feed/loader/wait_errors.hpp"
#include "headrace/feed/loader/wait_trace.hpp"
#include "headrace/feed/loader/worker_table.hpp"
#include "headrace/feed/plan/planner.hpp"
#include "headrace/feed/plan/stall_meter.hpp"
#include "headrace/feed/progress/running_clock.hpp"

namespace headrace::detail::feed {

/// Does a loader's I/O. It tells the planner what the workers and the trainer have done, and carries out the
/// planner's actions. It owns the receives, and each batch's memory until the trainer has it. It is for one
/// thread at a time, and only the constructor, `progress` and the destructor use the node.
class Puller final : private WorkerEvents {
 public:
  /// Takes `options.pool`, and throws as `BatchPool` does.
  Puller(AnyNode& node, headrace::feed::LoaderOptions& options)
      : tracer_{tracer_of(node)},
        results_{std::make_shared<ResultQueue>(node)},
        pool_{node, options},
        planner_{options},
        table_{node, options, *this, tracer_.get()},
        wait_errors_{options, planner_, table_, pool_},
        reclaimer_{options, *results_, pool_, table_} {
    if (!tracer_) return;
    batch_trace_.emplace(*tracer_, planner_, table_);
    wait_trace_.emplace(*tracer_);
  }

  Puller(const Puller&) = delete;
  Puller& operator=(const Puller&) = delete;

  ~Puller() {
    // The connections close first, so that no receive has to be cancelled.
    table_.workers().clear();
    results_->close([&](const StepResult& result) {
      if (tracer_) BatchTrace::finish(*tracer_, result, "abandoned");
    });
  }

  [[nodiscard]] WorkerTable& table() noexcept { return table_; }
  [[nodiscard]] const WaitErrors& wait_errors() const noexcept { return wait_errors_; }

  // Any thread may call these three. The pointers are null unless the node is traced.
  [[nodiscard]] ResultQueue& results() const noexcept { return *results_; }
  [[nodiscard]] Tracer* tracer() const noexcept { return tracer_.get(); }
  [[nodiscard]] WaitTrace* wait_trace() noexcept { return wait_trace_ ? &*wait_trace_ : nullptr; }

  /// Batches that were guessed are in the queue when this returns. The next `progress` carries out all else
  /// that follows, since that needs the node.
  void start_plan(std::uint64_t generation, Cursor from) {
    table_.require_arguments(false);
    if (planner_.start_plan(generation, std::move(from))) return execute_actions();
    trace_new_plan();
  }

  void start_open_plan(std::uint64_t generation, std::uint64_t epoch, const OpenEpoch& open) {
    table_.require_arguments(true);
    planner_.start_open_plan(generation, epoch, open);
    trace_new_plan();
  }

  void add_request(std::uint64_t step, SharedRequest request) {
    planner_.on_request(step, std::move(request));
  }

  [[nodiscard]] std::size_t prefetch() const noexcept { return planner_.prefetch(); }

  /// A worker that is ready already under that name moves to the place.
  void add_worker(const std::string& name, std::optional<WorkerPlace> place) {
    table_.add(name, place);
    for (const auto& [address, worker] : table_.workers()) {
      if (worker.ready()) planner_.on_place_changed(worker.id(), table_.place_of(worker));
    }
  }

  /// Gives false if no worker was added by that name. The worker goes in the next round, but a plan may start
  /// before that.
  bool remove_worker(const std::string& name) {
    const bool known = table_.remove(name);
    if (known) planner_.invalidate_guesses();
    return known;
  }

  /// Gives the trainer an error that is no step's.
  void deliver_error(const std::exception_ptr& error,
                     std::unique_ptr<StepResult> result = std::make_unique<StepResult>()) noexcept {
    result->generation = planner_.window().generation();
    result->error = error;
    results_->push(std::move(result));
  }

  /// Runs one round, and says how long the thread may sleep before the next.
  Duration progress(Instant now, Duration elapsed) {
    measure(elapsed);
    execute_actions();
    // These are read first, so that whatever the trainer dropped before it began to wait is reclaimed below.
    const bool starving = results_->starving();
    const bool has_waited = results_->trainer_has_waited();
    reclaimer_.reclaim();
    pool_.advance(elapsed);
    complete_receives(now);
    execute_actions();
    table_.progress(now);
    planner_.start_round({.now = now,
                          .batches = table_.vote().chosen().batches,
                          .queued = results_->depth(),
                          .starving = starving,
                          .pool_batches = pool_.capacity_in_batches(),
                          .memory_returning = reclaimer_.awaits_fences(),
                          .unsent_bytes = most_unsent_bytes()});
    execute_actions();
    // An error that was queued while the trainer did other work could be untrue by the time it came back.
    if (has_waited) check_timeouts(now);
    now_ = now;
    if (tracer_) trace_round();
    if (reclaimer_.awaits_fences()) return std::chrono::milliseconds{1};
    if (planner_.attempts().empty() && planner_.window().head() == nullptr)
      return RunningClock::longest_sleep;
    // Only lateness needs a timer, and a batch is late only after several times the usual.
    return std::clamp<Duration>(planner_.make_times().usual() / 2, std::chrono::milliseconds{10},
                                std::chrono::milliseconds{50});
  }

  /// The counts of what was consumed are left for the trainer's side to fill in.
  [[nodiscard]] headrace::feed::LoaderStats stats() {
    headrace::feed::LoaderStats stats;
    const PlannerCounts counts = planner_.counts();
    stats.asked_again = counts.asked_again;
    stats.late_copies = counts.late_copies;
    stats.failures = counts.failures;
    stats.last_failure = counts.last_failure;
    meter_.add_to(stats);
    stats.stall_time = results_->total_stall(std::chrono::steady_clock::now());
    stats.awaited = find_awaited();
    stats.wait_time = results_->wait_times();
    stats.make_time = planner_.make_times().histogram().percentiles();
    stats.queue_depth = results_->depth();
    stats.prefetch = planner_.prefetch();
    stats.memory_used = pool_.used();
    stats.memory_cap = pool_.capacity();
    for (const auto& [name, resolution] : table_.resolver().names()) {
      if (!resolution.addresses.empty()) continue;
      stats.workers.emplace_back().address = name;
      stats.workers.back().reason = resolution.why_none;
    }
    for (const auto& [address, worker] : table_.workers()) {
      headrace::feed::WorkerStats& entry = stats.workers.emplace_back(worker.stats());
      entry.batches_per_second = meter_.rate(worker.recent_batches());
      if (!worker.ready()) continue;
      const Pace& pace = planner_.workers().at(worker.id()).pace;
      entry.make_time = pace.make_time();
      entry.transfer_time = pace.transfer_time();
      const Occupation occupation = planner_.occupation(worker.id());
      entry.busy_time = occupation.busy_time;
      entry.hung = occupation.hung;
    }
    return stats;
  }

 private:
  /// Holds a batch from when a worker offers it until the planner delivers or releases it.
  struct Inbound {
    /// The result has memory once it is placed.
    std::unique_ptr<StepResult> result;
    /// This maps the worker's memory, if the batch may be borrowed.
    BlockRef view;
    /// There is a receive while the batch is fetched. It comes last, so that it ends before its memory goes.
    Request receive;
  };

  void measure(Duration elapsed) {
    meter_.advance(elapsed, results_->total_stall(std::chrono::steady_clock::now()),
                   planner_.stall().bottleneck);
    const double factor = StallMeter::decay(elapsed);
    for (auto& [address, worker] : table_.workers()) worker.decay_recent_batches(factor);
  }

  /// A worker with no requests is never given up for its silence, so it must not hold the others up.
  std::size_t most_unsent_bytes() {
    std::size_t most = 0;
    for (auto& [address, worker] : table_.workers()) {
      if (has_requests(worker.id())) most = std::max(most, worker.connection().unsent_bytes());
    }
    return most;
  }

  std::optional<headrace::feed::AwaitedBatch> find_awaited() {
    const auto* const head = planner_.window().head();
    if (head == nullptr || !results_->starving()) return std::nullopt;
    const WorkerId id = progress_of(planner_.window(), planner_.attempts()).at(head->first).worker;
    return headrace::feed::AwaitedBatch{.id = head->second.batch,
                                        .worker = id != 0 ? connected_worker(id).address() : std::string{},
                                        .age = now_ - head->second.wanted_since};
  }

  RemoteWorker& connected_worker(WorkerId id) noexcept {
    RemoteWorker* const worker = table_.find(id);
    HEADRACE_ASSERT(worker != nullptr, "an attempt ends when its worker is lost");
    return *worker;
  }

  void complete_receives(Instant now) {
    for (auto& [request, inbound] : inbound_) {
      if (!inbound.receive || !inbound.receive.done()) continue;
      const Result received = take_result(inbound.receive);
      inbound.receive = {};
      if (!received.error && received.size == inbound.result->bytes.size()) {
        planner_.on_fetched(request, now);
        continue;
      }
      FeedConnection& connection = connected_worker(inbound.result->worker).connection();
      connection.fail(received.error ? received.error : make_error_code(Errc::protocol_violation));
      const bool local = received.error == Errc::gpu_failure;
      planner_.on_fetch_failed(
          request, local ? std::make_exception_ptr(Error{received.error, connection.fault()}) : nullptr);
    }
  }

  // The worker table reports through these.

  void on_worker_ready(const RemoteWorker& worker) override {
    planner_.on_worker_ready(worker.id(), worker.stats().threads, worker.reports(), worker.identity(),
                             table_.place_of(worker));
  }

  void on_worker_lost(WorkerId worker, Loss loss) override { planner_.on_worker_lost(worker, loss); }

  [[nodiscard]] bool has_requests(WorkerId worker) const override {
    const auto found = planner_.workers().find(worker);
    return found != planner_.workers().end() &&
           (found->second.load.requests != 0 || found->second.owes_status);
  }

  [[nodiscard]] Instant oldest_fetch(WorkerId worker) const override {
    return planner_.workers().at(worker).load.oldest_fetch;
  }

  bool on_message(RemoteWorker& worker, const Message& message, Instant now) override {
    const auto dispatch = [&](const auto& answer, Attempt::State expected) {
      const auto found = planner_.attempts().find(answer.request);
      // An answer about a request that has ended has crossed its `Drop`.
      if (found == planner_.attempts().end()) return true;
      const Attempt& attempt = found->second;
      return attempt.worker == worker.id() && attempt.state() == expected &&
             this->handle(worker, attempt, answer, now);
    };
    if (const auto* const ready = std::get_if<Ready>(&message))
      return dispatch(*ready, Attempt::State::asked);
    if (const auto* const failed = std::get_if<Failed>(&message))
      return dispatch(*failed, Attempt::State::asked);
    if (const auto* const started = std::get_if<Started>(&message))
      return dispatch(*started, Attempt::State::asked);
    if (const auto* const admitted = std::get_if<Admitted>(&message))
      return dispatch(*admitted, Attempt::State::asked);
    const auto* const evicted = std::get_if<Evicted>(&message);
    return evicted != nullptr && dispatch(*evicted, Attempt::State::fetching);
  }

  bool handle(RemoteWorker& worker, const Attempt& attempt, const Ready& ready, Instant now) {
    std::optional<Header> header = Header::parse(ready.header, ready.size);
    if (!header) return false;
    Inbound& inbound = inbound_[ready.request];
    inbound.result = std::make_unique<StepResult>();
    inbound.result->step = attempt.step;
    inbound.result->id = attempt.batch;
    inbound.result->worker = attempt.worker;
    inbound.result->header = std::move(*header);
    inbound.result->keepable = ready.keepable;
    planner_.on_offered(ready.request, ready.size, ready.make_time, now);
    // Without the view, the batch is fetched like any other.
    if (ready.region != 0 && pool_.borrows())
      inbound.view = import_region(worker.connection().channel(), ready.region);
    return !inbound.view || ready.size <= inbound.view.get()->bytes.size();
  }

  bool handle(RemoteWorker& worker, const Attempt& attempt, const Failed& failed, Instant now) {
    if (tracer_) batch_trace_->on_make_failed(attempt, failed.text);
    planner_.on_make_failed(failed.request, "on " + worker.address() + ": " + printable_lines(failed.text),
                            now);
    return true;
  }

  bool handle(RemoteWorker& /*worker*/, const Attempt& /*attempt*/, const Evicted& evicted, Instant /*now*/) {
    planner_.on_evicted(evicted.request);
    return true;
  }

  bool handle(RemoteWorker& /*worker*/, const Attempt& /*attempt*/, const Started& started, Instant now) {
    planner_.on_started(started.request, started.ran, now);
    return true;
  }

  bool handle(RemoteWorker& /*worker*/, const Attempt& /*attempt*/, const Admitted& admitted,
              Instant /*now*/) {
    planner_.on_admitted(admitted.request);
    return true;
  }

  // These carry out the planner's actions.

  void execute_actions() {
    while (const std::optional<Action> next = planner_.next_action())
      std::visit([this](const auto& typed) { this->execute(typed); }, *next);
  }

  void execute(const action::Ask& ask) {
    if (tracer_) batch_trace_->on_ask(ask);
    const bool reports = connected_worker(ask.worker).reports();
    table_.send(ask.worker, Ask{.request = ask.request,
                                .batch = ask.batch,
                                .step = ask.step,
                                .borrows = pool_.borrows() && (reports || !reclaimer_.keeps()),
                                .writes = pool_.borrows() && reports && reclaimer_.keeps(),
                                .report = reports,
                                .alone = reports && ask.alone,
                                .arguments = ask.wanted ? std::optional{ConstBytes{ask.wanted->arguments}}
                                                        : std::nullopt});
  }

  void execute(const action::Probe& probe) { table_.send(probe.worker, Ping{}); }

  void execute(const action::PlaceBatch& place) {
    Inbound& inbound = inbound_.at(place.request);
    if (inbound.view && !reclaimer_.prepare_loan(*inbound.view.get()->region, place.size)) inbound.view = {};
    const bool borrowed = static_cast<bool>(inbound.view);
    bool placed = false;
    try {
      pool_.prepare(place.size, planner_.prefetch());
      placed = pool_.place(*inbound.result, place.size, place.reserved, inbound.view);
    } catch (const Error&) {
      return planner_.on_place_failed(std::current_exception());
    }
    if (!placed) return planner_.on_no_room();
    if (!borrowed) return planner_.on_placed();
    inbound.result->lent_request = place.request;
    planner_.on_borrowed();
  }

  void execute(const action::Defer& defer) { table_.send(defer.worker, Defer{defer.request}); }
  void execute(const action::Drop& drop) { table_.send(drop.worker, Drop{drop.request}); }

  void execute(const action::Fetch& fetch) {
    if (tracer_) batch_trace_->on_fetch(planner_.attempts().at(fetch.request));
    Inbound& inbound = inbound_.at(fetch.request);
    const Piece lease{inbound.result->bytes.data(), inbound.result->bytes.size(),
                      inbound.result->memory.get()};
    FeedConnection& connection = connected_worker(fetch.worker).connection();
    inbound.receive = connection.channel().recv(Tag{fetch.request}, Internals::make<Slice>(lease));
    connection.send(Fetch{fetch.request});
  }

  void execute(const action::Keep& keep) {
    const Inbound& inbound = inbound_.at(keep.request);
    connected_worker(keep.worker)
        .count_batch(inbound.result->bytes.size(), inbound.result->lent_request != 0);
    if (tracer_) batch_trace_->on_landed(*inbound.result);
  }

  void execute(const action::Release& released) { reclaimer_.release(take_inbound(released.request)); }

  void execute(const action::Deliver& deliver) {
    std::unique_ptr<StepResult> result =
        deliver.request != 0 ? take_inbound(deliver.request) : std::make_unique<StepResult>();
    result->generation = planner_.window().generation();
    result->step = deliver.step;
    result->error = deliver.error;
    result->skipped = deliver.request == 0 && !deliver.error;
    reclaimer_.on_delivered(*result);
    if (tracer_) {
      result->track = batch_trace_->on_delivered(deliver);
      // The trainer may wait for its next step before this round has published that step's cause.
      wait_trace_->publish({});
    }
    results_->push(std::move(result));
  }

  std::unique_ptr<StepResult> take_inbound(RequestId request) {
    std::unique_ptr<StepResult> result = std::move(inbound_.at(request).result);
    inbound_.erase(request);
    return result;
  }

  /// Ends a wait that nothing else would end.
  void check_timeouts(Instant now) {
    const std::exception_ptr error = wait_errors_.for_batch(now);
    if (!error) return;
    planner_.stop_plan();
    execute_actions();
    deliver_error(error);
  }

  void trace_new_plan() {
    if (!tracer_) return;
    batch_trace_->abandon_all();
    wait_trace_->publish({});
  }

  void trace_round() {
    const WindowProgress window = progress_of(planner_.window(), planner_.attempts());
    batch_trace_->update(window);
    const bool changed = wait_trace_->publish(find_wait_cause(window));
    if (changed) results_->wake_trainer();
  }

  /// The earliest step in the window is the one that the trainer would wait for.
  WaitCause find_wait_cause(const WindowProgress& window) {
    using Phase = StepProgress::Phase;
    const auto* const head = planner_.window().head();
    const StepProgress awaited = head != nullptr ? window.at(head->first) : StepProgress{Phase::finished};
    if (awaited.phase == Phase::waiting_for_room) return {"pool full", pool_.describe_use()};
    if (awaited.phase == Phase::transferring)
      return {"transfer from " + connected_worker(awaited.worker).address(), "the batch is on its way"};
    if (planner_.stall().vacant_place) return {"no worker", wait_errors_.describe_place()};
    if (!table_.any_usable()) return {"no worker", table_.reasons()};
    if (awaited.phase == Phase::making)
      return {"make on " + connected_worker(awaited.worker).address(),
              "the worker has yet to offer the batch"};
    if (awaited.phase == Phase::unassigned)
      return {"no free worker", "no worker may be asked for the batch yet"};
    return {};
  }

  const std::shared_ptr<Tracer> tracer_;
  const std::shared_ptr<ResultQueue> results_;
  BatchPool pool_;
  Planner planner_;
  WorkerTable table_;
  const WaitErrors wait_errors_;
  std::map<RequestId, Inbound> inbound_;
  Reclaimer reclaimer_;
  StallMeter meter_;
  /// This is the time of the latest round.
  Instant now_;
  /// Both exist exactly when `tracer_` does.
  std::optional<BatchTrace> batch_trace_;
  std::optional<WaitTrace> wait_trace_;
};

}  // namespace headrace::detail::feed
