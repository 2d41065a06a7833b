#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "headrace/core/random.hpp"
#include "headrace/feed/progress/running_clock.hpp"
#include "headrace/feed/protocol/connection.hpp"
#include "headrace/feed/protocol/siblings.hpp"
#include "headrace/feed/types/options.hpp"
#include "headrace/feed/worker/argument_store.hpp"
#include "headrace/feed/worker/drain.hpp"
#include "headrace/feed/worker/isolation.hpp"
#include "headrace/feed/worker/job_queue.hpp"
#include "headrace/feed/worker/work_order.hpp"

namespace headrace::detail::feed {

/// Runs on a worker's progress thread. It puts trainers' requests in the job queue, and sends or lends the
/// batches that are made.
class Server {
 public:
  static constexpr Duration no_drain = Duration::min();

  /// Another thread starts the drain by changing `drain_limit` from `no_drain`.
  Server(AnyNode& node, Listener listener, JobQueue& jobs, const std::atomic<Duration>& drain_limit,
         const headrace::feed::WorkerOptions& options)
      : node_{node},
        tracer_{tracer_of(node)},
        listener_{std::move(listener)},
        jobs_{jobs},
        drain_limit_{drain_limit},
        siblings_{sibling_offsets(listener_.address(), options.sibling_ports)},
        dataset_{options.dataset},
        batches_{options.batches},
        lend_writable_{options.lend_writable},
        takes_arguments_{options.takes_arguments} {}

  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { set_shortage(0); }

  /// Returns when the job queue is stopped.
  void run() {
    if (tracer_) tracer_->name_thread("worker progress " + listener_.address());
    for (Duration sleep{};; node_.poll(sleep)) {
      clock_.advance();
      if (!drain_ && drain_limit_.load() != no_drain) start_drain();
      if (!drain_) accept_trainers();
      for (auto& [number, trainer] : trainers_) progress(trainer);
      remove_trainers([](const Trainer& trainer) { return trainer.connection.failed(); });
      if (shortage_ != 0) reclaim_memory();
      JobQueue::Update update = jobs_.take_update();
      if (update.stopped) return;
      set_shortage(update.shortage);
      announce_threads(drain_ ? 0 : update.threads);
      for (std::unique_ptr<PendingBatch>& batch : update.made) offer(std::move(batch));
      for (const JobQueue::Running& running : update.started) report_start(running);
      isolate();
      if (drain_ && is_drained()) return jobs_.stop();
      const bool watching = update.more_to_report || !isolation_.empty();
      sleep = watching ? JobQueue::report_after : RunningClock::longest_sleep;
    }
  }

 private:
  using State = WorkOrder::State;

  /// A loader asks for no more than its prefetch, but may borrow many more.
  static constexpr std::size_t max_orders = 65536;
  /// A trainer may keep memory that others wait for this long.
  static constexpr Duration hold_limit = std::chrono::seconds{1};

  struct Trainer {
    Trainer(std::uint64_t given_number, Channel channel, std::size_t max_tail, Instant now)
        : number{given_number}, last_heard{now}, connection{std::move(channel), max_tail} {}

    /// Gives null if there is no such order.
    WorkOrder* find(std::uint64_t request) noexcept {
      const auto found = orders.find(request);
      return found != orders.end() ? &found->second : nullptr;
    }

    [[nodiscard]] bool is_owed_a_batch() const noexcept {
      return std::ranges::any_of(orders,
                                 [](const auto& entry) { return entry.second.state() != State::lent; });
    }

    void end(std::uint64_t request, std::string_view outcome) {
      orders.at(request).set_outcome(outcome);
      orders.erase(request);
    }

    const std::uint64_t number;
    ArgumentStore arguments;
    /// The key is the request.
    std::map<std::uint64_t, WorkOrder> orders;
    /// These orders are sending. They are few among many.
    std::vector<std::uint64_t> sending;
    Instant last_heard;
    /// The connection comes last, so that its channel ends the sends before their memory goes.
    FeedConnection connection;
  };

  void accept_trainers() {
    while (std::optional<Channel> channel = accept_pending(listener_)) {
      const std::uint64_t number = ++last_trainer_;
      const std::size_t max_tail = 1 + (takes_arguments_ ? max_arguments : 0);
      send_status(
          trainers_.try_emplace(number, number, std::move(*channel), max_tail, clock_.now()).first->second);
      if (tracer_) tracer_->instant("trainer joined", {{"trainer", number}});
    }
    const ListenerStats& stats = stats_of(listener_);
    if (callers_ == stats.accepted + stats.refused) return;
    callers_ = stats.accepted + stats.refused;
    jobs_.publish_listener_stats(stats);
  }

  template <class Predicate>
  void remove_trainers(Predicate must_go) {
    for (auto at = trainers_.begin(); at != trainers_.end();) {
      const Trainer& trainer = at->second;
      if (!must_go(trainer)) {
        ++at;
        continue;
      }
      if (tracer_) {
        const std::string_view reason = trainer.connection.failed()
                                            ? std::string_view{trainer.connection.fault()}
                                            : "it was silent, and others needed its memory";
        tracer_->instant("trainer gone", {{"trainer", trainer.number}, {"reason", reason}});
      }
      jobs_.remove_all(trainer.number);
      at = trainers_.erase(at);
    }
  }

  /// The port is given up at once, so that a successor can listen there.
  void start_drain() {
    drain_.emplace(clock_.now(), drain_limit_.load());
    listener_ = {};
    if (tracer_) tracer_->instant("draining", {{"trainers", trainers_.size()}});
  }

  bool is_drained() noexcept {
    for (const auto& [number, trainer] : trainers_)
      drain_->on_trainer(trainer.is_owed_a_batch(), trainer.last_heard, clock_.now());
    return drain_->is_over(!trainers_.empty(), clock_.now());
  }

  void announce_threads(std::size_t threads) {
    if (threads_ == threads) return;
    threads_ = threads;
    for (auto& [number, trainer] : trainers_) send_status(trainer);
  }

  void send_status(Trainer& trainer) {
    trainer.connection.send(Status{.identity = identity_,
                                   .batches = batches_,
                                   .threads = threads_,
                                   .dataset = dataset_,
                                   .reports = true,
                                   .takes_arguments = takes_arguments_,
                                   .has_siblings = !siblings_.offsets.empty()});
  }

  void progress(Trainer& trainer) {
    trainer.connection.receive_all([&](const Message& message) {
      trainer.last_heard = clock_.now();
      return std::visit([&](const auto& typed) { return this->handle(trainer, typed); }, message);
    });
    std::erase_if(trainer.sending, [&](std::uint64_t request) {
      WorkOrder& order = trainer.orders.at(request);
      if (!order.send_done()) return false;
      const std::error_code error = order.take_send_error();
      if (error) trainer.connection.fail(error);
      trainer.end(request, error ? "send failed" : "sent");
      return true;
    });
  }

  // Each `handle` gives false for a message that is invalid.

  /// The other messages are those that only a worker sends.
  template <class Other>
  static bool handle(Trainer& /*trainer*/, const Other& /*message*/) noexcept {
    return false;
  }

  bool handle(Trainer& trainer, const Ping& /*ping*/) {
    if (trainer.connection.congested()) return true;
    send_status(trainer);
    jobs_.report_again(trainer.number);
    return true;
  }

  bool handle(Trainer& trainer, const ListSiblings& /*list*/) {
    trainer.connection.send(siblings_);
    return true;
  }

  bool handle(Trainer& trainer, const Ask& ask) {
    // A callback that does not expect arguments relies on the index being in range.
    const bool can_make = ask.arguments ? takes_arguments_ : ask.batch.index < batches_;
    if (!can_make || trainer.orders.contains(ask.request) || ask.request == control_tag.value ||
        trainer.orders.size() >= max_orders)
      return false;
    ArgumentStore::Copy arguments = ask.arguments ? trainer.arguments.keep(*ask.arguments) : nullptr;
    if (ask.arguments && !arguments) return false;
    const bool borrows =
        ask.borrows && (lend_writable_ || !ask.writes) && shares_memory(trainer.connection.channel());
    const Job job{.trainer = trainer.number,
                  .request = ask.request,
                  .id = ask.batch,
                  .step = ask.step,
                  .borrows = borrows,
                  .writes = borrows && ask.writes,
                  .report = ask.report,
                  .arguments = std::move(arguments)};
    trainer.orders.try_emplace(ask.request, job, tracer_.get());
    if (ask.alone) {
      isolation_.add(job);
    } else {
      jobs_.add(job);
    }
    return true;
  }

  static bool handle(Trainer& trainer, const Fetch& fetch) {
    WorkOrder* const order = trainer.find(fetch.request);
    if (order == nullptr) {
      trainer.connection.send(Evicted{fetch.request});
      return true;
    }
    if (order->state() == State::making || order->state() == State::sending) return false;
    order->send(trainer.connection.channel());
    trainer.sending.push_back(fetch.request);
    return true;
  }

  bool handle(Trainer& trainer, const Drop& drop) {
    WorkOrder* const order = trainer.find(drop.request);
    if (order == nullptr) return true;
    if (order->state() == State::sending) return false;
    if (order->state() == State::making) jobs_.remove(trainer.number, drop.request);
    isolation_.remove(trainer.number, drop.request);
    const bool lent = order->state() == State::lent;
    if (lent && !drop.keep) order->on_returned();
    trainer.end(drop.request, lent ? "returned" : "dropped");
    return true;
  }

  bool handle(Trainer& trainer, const Defer& defer) {
    WorkOrder* const order = trainer.find(defer.request);
    if (order == nullptr || order->state() == State::making) return true;
    if (order->state() == State::sending) return false;
    // Ranks move in step, so its trainer may be waiting for one that needs this memory. A batch that is cheap
    // to make again is soon given up.
    order->expire_by(clock_.now() + 4 * order->batch().make_time);
    return true;
  }

  /// Gives null once the order has ended.
  WorkOrder* find_order(const Job& job) noexcept {
    const auto found = trainers_.find(job.trainer);
    return found != trainers_.end() ? found->second.find(job.request) : nullptr;
  }

  void report_start(const JobQueue::Running& running) {
    const WorkOrder* const order = find_order(running.job);
    if (order == nullptr || order->state() != State::making) return;
    trainers_.at(running.job.trainer).connection.send(Started{running.job.request, running.ran});
  }

  void isolate() {
    using Action = Isolation::Action;
    while (!isolation_.empty()) {
      const Job job = isolation_.present();
      const WorkOrder* const order = find_order(job);
      // The turn covers the send, but not a long wait for room at the trainer.
      const bool finished = order == nullptr || order->state() == State::lent ||
                            (order->state() == State::offered && clock_.now() > order->expiry());
      switch (isolation_.advance(std::chrono::steady_clock::now(), finished, jobs_.latest_start())) {
        case Action::none: return;
        case Action::pause: jobs_.reserve(job); break;
        case Action::admit: trainers_.at(job.trainer).connection.send(Admitted{job.request}); break;
        case Action::start: jobs_.add(job); break;
        case Action::resume: jobs_.reserve(std::nullopt); break;
      }
    }
  }

  void offer(std::unique_ptr<PendingBatch> batch) {
    // The trainer may keep a lent batch for long, and its arguments would count against the store meanwhile.
    batch->job.arguments = nullptr;
    const std::uint64_t request = batch->job.request;
    const auto found = trainers_.find(batch->job.trainer);
    if (found == trainers_.end()) return;
    Trainer& trainer = found->second;
    WorkOrder* const order = trainer.find(request);
    if (order == nullptr || order->state() != State::making) return;
    if (batch->error) {
      trainer.end(request, "failed");
      return trainer.connection.send(Failed{.request = request, .text = *batch->error});
    }
    // A batch stays lent as long as the trainer likes, so half of the memory is kept for batches that are
    // sent.
    Block* const slot = batch->lendable_slot();
    const bool lent = slot != nullptr && lent_bytes() + slot->bytes.size() <= jobs_.pool_bytes() / 2 &&
                      export_region(trainer.connection.channel(), *slot->region);
    order->offer(std::move(batch), lent);
    order->expire_by(clock_.now() + hold_limit);
    trainer.connection.send(Ready{.request = request,
                                  .size = order->batch().size(),
                                  .make_time = order->batch().make_time,
                                  .region = lent ? slot->region->id() : 0,
                                  .header = order->batch().header(),
                                  .keepable = lent});
  }

  [[nodiscard]] std::size_t lent_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const auto& [number, trainer] : trainers_) {
      for (const auto& [request, order] : trainer.orders) {
        if (order.state() == State::lent) bytes += order.batch().lendable_slot()->bytes.size();
      }
    }
    return bytes;
  }

  void set_shortage(std::size_t bytes) noexcept {
    if (tracer_ && shortage_ == 0 && bytes != 0)
      tracer_->begin("out of memory", {{"bytes", bytes}, {"pool_bytes", jobs_.pool_bytes()}});
    if (tracer_ && shortage_ != 0 && bytes == 0) tracer_->end("out of memory");
    shortage_ = bytes;
  }

  /// A job waits for memory, and no trainer that has stopped may hold it up. A batch can always be made
  /// again, and a lent batch that is given up stays valid for its borrower.
  void reclaim_memory() {
    const Instant now = clock_.now();
    if (now < next_reclaim_) return;
    next_reclaim_ = now + RunningClock::longest_sleep;
    remove_trainers([&](const Trainer& trainer) {
      return now - trainer.last_heard > 3 * hold_limit && !trainer.sending.empty();
    });
    const bool evict_lent = lent_bytes() + shortage_ > jobs_.pool_bytes();
    for (auto& [number, trainer] : trainers_) {
      // A trainer that is silent does not get the whole limit again for each batch of its queue.
      const Instant latest = trainer.last_heard + hold_limit;
      for (auto at = trainer.orders.begin(); at != trainer.orders.end();) {
        const auto& [request, order] = *at;
        ++at;
        const bool expired = order.state() == State::offered && now > std::min(order.expiry(), latest);
        if (expired ? jobs_.has_competitor(order.batch().job) : evict_lent && order.state() == State::lent)
          trainer.end(request, "evicted");
      }
    }
  }

  AnyNode& node_;
  /// The tracer comes before the trainers, whose orders use it as they end.
  const std::shared_ptr<Tracer> tracer_;
  Listener listener_;
  /// This many callers had been accepted or refused when the listener's stats were last published.
  std::uint64_t callers_ = 0;
  JobQueue& jobs_;
  const std::atomic<Duration>& drain_limit_;
  /// There is none until the worker drains. From then on `listener_` is empty.
  std::optional<Drain> drain_;
  const Siblings siblings_;
  Isolation isolation_;
  const std::string dataset_;
  const std::uint64_t batches_;
  const bool lend_writable_;
  const bool takes_arguments_;
  const std::uint64_t identity_ = make_secret()[0];
  std::size_t threads_ = 0;
  /// The next job is waiting for this much memory, unless it is 0.
  std::size_t shortage_ = 0;
  RunningClock clock_;
  Instant next_reclaim_;
  std::uint64_t last_trainer_ = 0;
  std::map<std::uint64_t, Trainer> trainers_;
};

}  // namespace headrace::detail::feed
