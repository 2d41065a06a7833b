#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/progress/any_driver.hpp"
#include "headrace/channel/progress/cancel_grace.hpp"
#include "headrace/channel/progress/draining_rails.hpp"
#include "headrace/channel/progress/flow_balancer.hpp"
#include "headrace/channel/progress/node_ops.hpp"
#include "headrace/channel/progress/unexpected.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/core/cpu.hpp"
#include "headrace/core/id_map.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/schedule/adaptive_spin.hpp"
#include "headrace/topology/nic_table.hpp"
#include "headrace/trace/tracer.hpp"

namespace headrace::detail {

class ControlPlane;
class DirectGrants;

/// Holds work that the node runs later, outside any transport's callback.
struct Task : Hook<> {
  explicit Task(Callback<> callback) noexcept : run{callback} {}
  Callback<> run;
};

/// Implements a node: it owns the transports, and runs the progress loop. After the node is
/// destroyed it lives on, shut down, for as long as any handle refers to it.
class NodeImpl : public NodeOps {
 public:
  using Opener = TransportSlot (*)(DriverContext);
  enum class Outcome : std::uint8_t { done, timed_out, interrupted };

  NodeImpl(Options chosen, std::initializer_list<Opener> openers) : options{std::move(chosen)} {
    check_options(options);
    tracer_ = Tracer::open(options.trace_file);
    poller_.emplace();
    flows_.emplace(timers());
    std::string reasons;
    for (const Opener open : openers) {
      const TransportSlot& slot = transports_.emplace_back(open({options, *poller_}));
      if (slot.driver) drivers_.push_back({slot.driver.get(), false});
      if (slot.driver) nics.add(slot.capabilities.name, slot.driver->nics());
      append_item(reasons, std::string{slot.capabilities.name} + ": " + slot.why_not.reason, "; ");
    }
    if (drivers_.empty()) throw Error{Errc::no_transport, "no transport is usable: " + reasons};
  }

  const Options options;
  /// Peers know the node by this.
  const Secret identity = make_secret();
  /// No peer learns this. It seeds the checksums of ranges.
  const Secret seed = make_secret();
  UnexpectedPool unexpected_pool;
  NicTable nics{options};
  /// Further sockets find an accepted channel here, by the first word of its secret.
  IdMap<ControlPlane> control_planes;
  /// An engine adds these to the text of every channel's `terms`.
  std::string features;
  /// No channel tries more connections before this time.
  Instant next_connection_trial;
  /// These are open to the peers of all the node's channels.
  IdMap<WindowImpl> windows;
  /// The direct ones among those are here too. Each running channel gives its peer the keys to them.
  List<WindowImpl> direct_windows;
  List<DirectGrants> direct_grants;

  [[nodiscard]] Poller& poller() noexcept { return *poller_; }
  [[nodiscard]] Timers& timers() noexcept { return poller_->timers(); }
  [[nodiscard]] const std::vector<TransportSlot>& transports() const noexcept { return transports_; }
  [[nodiscard]] FlowBalancer& flows() noexcept { return *flows_; }

  [[nodiscard]] std::uint64_t round_number() const noexcept { return rounds_; }

  /// Tells whether some transport wants buffers that other processes can map.
  [[nodiscard]] bool maps_buffers() const noexcept {
    return std::any_of(transports_.begin(), transports_.end(), [](const TransportSlot& slot) {
      return slot.driver && slot.capabilities.maps_buffers;
    });
  }

  [[nodiscard]] TransportSlot* find_transport(std::string_view name) noexcept {
    const auto named = [&](const TransportSlot& slot) {
      return slot.driver && slot.capabilities.name == name;
    };
    const auto found = std::find_if(transports_.begin(), transports_.end(), named);
    return found != transports_.end() ? &*found : nullptr;
  }

  /// Starts to count the time that the transports which copy take from this thread. Spinning does not count.
  void time_cpu_rails() noexcept {
    for (ActiveDriver& active : drivers_) {
      active.timed = std::any_of(transports_.begin(), transports_.end(), [&](const TransportSlot& slot) {
        return slot.driver.get() == active.driver && !slot.capabilities.offload;
      });
    }
  }

  [[nodiscard]] Duration cpu_rail_time() const noexcept { return cpu_rail_time_; }

  /// Counts a rail until its `retire`.
  void on_rail_created() noexcept { ++rail_count_; }

  /// Tells whether every rail with input has been read since that round. A round gives at least one rail of
  /// each driver a turn, and a chunk may take a few turns to arrive.
  [[nodiscard]] bool has_read_all_since(std::uint64_t round) const noexcept {
    return !behind() || rounds_ - round > 8 * rail_count_;
  }

  /// Closes a rail. The ops of its `posted` chunks do not end while the kernel may still read them.
  void retire(std::unique_ptr<AnyRail> rail, Fifo<Chunk>& posted) noexcept {
    --rail_count_;
    rail->close(Callback<>::to<&NodeImpl::on_rail_drained>(this));
    if (rail->holds_sources() && !posted.empty()) draining_.add(std::move(rail), posted);
  }

  [[nodiscard]] const DrainingRails& draining() const noexcept { return draining_; }

  /// Runs the node until `done`, which must wait only for rails to drain. That takes as long as a device
  /// takes to send or drop the packets that it has, and cannot be hurried.
  template <class Done>
  void await_drain(Done done) {
    if (!done()) wait([&](bool) { return done(); }, forever, false);
  }

  /// Runs the node until `done`, for no longer than what is left of the op's grace.
  template <class Done>
  void wait_out_grace(const Op& op, Done done) {
    const Duration left = grace_.begin(timers().now(), op.sequence, ops_posted());
    wait([&](bool) { return done(); }, left, false);
    grace_.end(timers().now());
  }

  /// Runs the task in the next round, once.
  void schedule(Task& task) noexcept {
    if (!task.linked()) tasks_.push_back(task);
    unflushed_ = true;
  }

  /// Runs the task when the node is destroyed.
  void at_shutdown(Task& task) noexcept { shutdown_tasks_.push_back(task); }

  /// Records that a rail has work for the next doorbell.
  void on_posted() noexcept { unflushed_ = true; }

  /// Has a wait sleep at once when it next runs out of work. The call holds for one sleep.
  void skip_next_spin() noexcept { skips_spin_ = true; }

  /// Puts posted work on its way, for a wait that has nothing to wait for.
  void flush_posted() {
    if (!unflushed_) return;
    flush();
    if (unflushed_ || check_coarse_clock()) run_round();
  }

  /// Runs a round. A caller may poll seldom, so more follow for a short while if that one left work undone.
  [[gnu::noinline]] bool poll() {
    check_coarse_clock();
    const bool worked = round();
    if (worked && behind()) [[unlikely]] {
      catch_up();
    }
    return worked;
  }

  /// Runs rounds until `done`, which is told whether the last round did work. It spins first, and then
  /// sleeps.
  template <class Done>
  Outcome wait(Done done, Timeout timeout, bool wakeable = true) {
    check_coarse_clock();
    Instant deadline = timeout.duration() == forever.duration() ? never : Instant{};
    Instant idle_since{};
    bool slept = false;
    for (std::uint64_t seen_ticks = ticks_;;) {
      const bool worked = round();
      if (worked && idle_since != Instant{}) {
        if (!slept) spin_.on_hit(now_ - idle_since);
        slept = false;
        idle_since = {};
      }
      if (done(worked)) return Outcome::done;
      if (wakeable && poller_->take_wake()) return Outcome::interrupted;
      if (timeout.duration() == Duration::zero()) return Outcome::timed_out;
      if (idle_since != Instant{}) relax();
      const bool bulk = !worked && poller_->awaits_bulk();
      // A wait that one round ends reads no clock. A round is short, so the timeout may as well start after
      // it.
      if (deadline == Instant{}) deadline = after(timers().now(), timeout.duration());
      if (worked || bulk || skips_spin_) tick();
      if (seen_ticks == ticks_) continue;
      seen_ticks = ticks_;
      if (now_ >= deadline) return Outcome::timed_out;
      if (worked) continue;
      if (idle_since == Instant{}) idle_since = now_;
      const Duration spin = bulk ? std::min(bulk_spin, spin_.time()) : spin_.time();
      if ((now_ - idle_since < spin && !skips_spin_) || !arm_drivers()) continue;
      if (!slept && !bulk && !skips_spin_) spin_.on_miss();
      slept = true;
      sleep_until(deadline);
    }
  }

  /// Records that the caller is about to look at all that has happened so far.
  void clear_news() noexcept {
    news_ = false;
    completions_seen_ = completions();
  }

  /// Records that the caller has taken one thing where more may wait.
  void on_news() noexcept { news_ = true; }

  /// Prepares for the caller's own sleep on the poller's descriptor. It gives false if there is work first,
  /// or news: any call may end a request that the caller has looked at already.
  bool arm() {
    if (unflushed_) flush();
    const bool news = news_ || completions_seen_ != completions();
    clear_news();
    poller_->request_dispatch();
    if (poller_->take_wake() || news || !arm_drivers()) return false;
    if (tracer_) flush_trace();
    poller_->set_alarm();
    return true;
  }

  void shut_down() noexcept {
    while (Task* const task = shutdown_tasks_.pop_front()) task->run();
    await_drain([&] { return draining_.empty(); });
    drivers_.clear();
    transports_.clear();
    flows_.reset();
    poller_.reset();
    if (tracer_) tracer_->finish();
    tracer_.reset();
    open_ = false;
    unflushed_ = false;
  }

 private:
  struct ActiveDriver {
    AnyDriver* driver;
    /// Its calls count towards `cpu_rail_time`.
    bool timed;
  };

  /// A tick comes when rounds have added up to this much effort. An idle round adds less than a busy one.
  static constexpr unsigned effort_per_tick = 128;
  static constexpr unsigned busy_effort = 8;
  static constexpr Duration dispatch_interval = std::chrono::microseconds{100};
  /// The tasks of one flush may take this long, and the extra rounds of one poll this long.
  static constexpr Duration task_time = std::chrono::microseconds{100};
  static constexpr Duration catch_up_time = std::chrono::milliseconds{1};
  static constexpr Duration trace_flush_interval = std::chrono::milliseconds{100};
  /// This covers the next step of a stream of 20 Gbit/s, whose sender would be slowed by having to wake this
  /// end.
  static constexpr Duration bulk_spin = std::chrono::microseconds{200};

  void on_rail_drained() noexcept { schedule(collect_drained_); }

  void collect_drained() {
    draining_.collect([&](Op& op) {
      if (op.state == Op::State::draining) end(op, op.error.code());
    });
  }

  [[nodiscard]] bool behind() const noexcept {
    bool any = false;
    for (const ActiveDriver& active : drivers_) any |= active.driver->behind();
    return any;
  }

  [[gnu::noinline]] void catch_up() {
    tick();
    const Instant end = now_ + catch_up_time;
    while (run_round() && behind() && now_ < end) tick();
  }

  [[gnu::noinline]] bool run_round() { return round(); }

  [[gnu::always_inline]] bool round() {
    ++rounds_;
    bool worked = std::exchange(woke_to_work_, false);
    if (unflushed_) worked |= flush();
    if (poller_->check_wanted()) worked |= poller_->dispatch();
    for (const ActiveDriver& active : drivers_)
      worked |= active.timed ? timed([&] { return active.driver->poll(); }) : active.driver->poll();
    if (unflushed_) worked |= flush();
    news_ |= worked;
    effort_ += worked ? busy_effort : idle_effort_;
    // A busy round needs twice the effort, so that the tick tends to fall in a round that keeps nobody
    // waiting.
    if (effort_ >= (worked ? 2 : 1) * effort_per_tick) [[unlikely]] {
      tick();
    }
    return worked;
  }

  /// Runs the scheduled tasks, and rings every doorbell. It tells whether any task ran.
  bool flush() {
    const bool any = !tasks_.empty();
    if (any) run_tasks();
    unflushed_ = false;
    // A send may have ended as it was posted.
    news_ = true;
    for (const ActiveDriver& active : drivers_) {
      const auto ring = [&] {
        active.driver->flush();
        return true;
      };
      if (active.timed) {
        timed(ring);
      } else {
        ring();
      }
    }
    unflushed_ |= !tasks_.empty();
    return any;
  }

  template <class Work>
  [[gnu::noinline]] bool timed(Work work) {
    const Instant start = timers().now();
    const bool worked = work();
    if (worked) cpu_rail_time_ += timers().now() - start;
    return worked;
  }

  [[gnu::noinline]] void run_tasks() {
    // A task that schedules itself again waits for the next flush.
    List<Task> due;
    while (Task* const task = tasks_.pop_front()) due.push_back(*task);
    if (due.front() == due.back()) return due.pop_front()->run();
    const Instant end = timers().now() + task_time;
    while (Task* const task = due.pop_front()) {
      task->run();
      if (!due.empty() && timers().now() >= end) break;
    }
    // Those that time did not allow for go first in the next flush.
    while (Task* const task = due.back()) {
      task->unlink();
      tasks_.push_front(*task);
    }
  }

  void sleep_until(Instant deadline) {
    poller_->await_bulk(false);
    skips_spin_ = false;
    if (tracer_) flush_trace();
    woke_to_work_ = poller_->dispatch(deadline);
    // The next round must read the clock.
    effort_ = 2 * effort_per_tick;
  }

  /// The sleep that follows may never end, and the trace must then show why. So a busy file is tried again.
  [[gnu::noinline]] void flush_trace() noexcept {
    const bool flushed = tracer_->flush();
    if (!flushed) poller_->limit_sleep(timers().now() + trace_flush_interval);
  }

  /// Reads the clock. It has the set-up sockets and timers looked at, seldom enough to cost nothing.
  void tick() noexcept {
    effort_ = 0;
    ++ticks_;
    now_ = timers().now();
    if (now_ - last_dispatch_ < dispatch_interval && now_ < timers().earliest()) return;
    last_dispatch_ = now_;
    on_time_passed();
  }

  /// Notices a caller who has been away, and who may poll too seldom ever to reach a tick.
  bool check_coarse_clock() noexcept {
    const std::int64_t tick = coarse_tick();
    if (coarse_tick_ == tick) return false;
    coarse_tick_ = tick;
    on_time_passed();
    return true;
  }

  [[gnu::noinline]] void on_time_passed() noexcept {
    poller_->request_dispatch();
    if (!tracer_ || timers().now() - last_trace_flush_ < trace_flush_interval) return;
    last_trace_flush_ = timers().now();
    tracer_->flush();
  }

  bool arm_drivers() {
    bool idle = true;
    for (const ActiveDriver& active : drivers_) idle &= active.driver->arm();
    return idle && !unflushed_;
  }

  std::optional<Poller> poller_;
  std::vector<TransportSlot> transports_;
  std::vector<ActiveDriver> drivers_;
  std::optional<FlowBalancer> flows_;
  Duration cpu_rail_time_{};

  List<Task> tasks_;
  List<Task> shutdown_tasks_;
  DrainingRails draining_;
  Task collect_drained_{Callback<>::to<&NodeImpl::collect_drained>(this)};
  CancelGrace grace_{options.cancel_grace};
  bool woke_to_work_ = false;
  bool skips_spin_ = false;
  /// Something has happened since `clear_news`, and this many requests had ended by then.
  bool news_ = false;
  std::uint64_t completions_seen_ = 0;
  unsigned effort_ = 0;
  /// An idle round may hold a system call, so a short spin ends on time only if the clock is read often.
  const unsigned idle_effort_ = options.max_spin < dispatch_interval ? effort_per_tick / 4 : 1;
  AdaptiveSpin spin_{options.max_spin};
  std::uint64_t rounds_ = 0;
  std::uint64_t rail_count_ = 0;
  std::uint64_t ticks_ = 0;
  std::int64_t coarse_tick_ = 0;
  /// This is the time of the last tick.
  Instant now_;
  Instant last_dispatch_;
  Instant last_trace_flush_;
};

}  // namespace headrace::detail
