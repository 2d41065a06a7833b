#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/engine/any_driver.hpp"
#include "headrace/channel/engine/engine_base.hpp"
#include "headrace/channel/engine/flow_board.hpp"
#include "headrace/channel/engine/op.hpp"
#include "headrace/channel/engine/spin.hpp"
#include "headrace/channel/engine/unexpected.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/core/cpu.hpp"
#include "headrace/core/id_map.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/memory/block_ref_cache.hpp"
#include "headrace/trace/tracer.hpp"

namespace headrace::detail {

class Session;

/// Work to do later, outside any transport's callback.
struct Task : Hook<> {
  explicit Task(Callback<> callback) noexcept : run{callback} {}
  Callback<> run;
};

/// What a node is: its transports, and the loop that drives them. It lives on, shut down, for as long as
/// any handle refers to it.
class Engine : public EngineBase {
 public:
  using Opener = TransportSlot (*)(DriverContext);
  enum class Outcome : std::uint8_t { done, timed_out, interrupted };

  Engine(Options chosen, std::initializer_list<Opener> openers) : options{std::move(chosen)} {
    check_options(options);
    tracer_ = Tracer::open(options.trace_file);
    poller_.emplace();
    flows_.emplace(timers());
    std::string reasons;
    for (const Opener open : openers) {
      const TransportSlot& slot = transports_.emplace_back(open({options, *poller_}));
      if (slot.driver) drivers_.push_back({slot.driver.get(), false});
      append_item(reasons, std::string{slot.capabilities.name} + ": " + slot.why_not.reason, "; ");
    }
    if (drivers_.empty()) throw Error{Errc::no_transport, "no transport is usable: " + reasons};
  }

  const Options options;
  const Secret identity = make_secret();
  /// Unlike the identity, no peer learns it.
  const Secret seed = make_secret();
  UnexpectedPool arrivals;
  /// Accepted sessions, by the first word of their secret, for further paths and rails to find.
  IdMap<Session> sessions;

  [[nodiscard]] Poller& poller() noexcept { return *poller_; }
  [[nodiscard]] Timers& timers() noexcept { return poller_->timers(); }
  [[nodiscard]] const std::vector<TransportSlot>& transports() const noexcept { return transports_; }
  [[nodiscard]] const std::shared_ptr<Tracer>& shared_tracer() const noexcept { return tracer_; }
  [[nodiscard]] FlowBoard& flows() noexcept { return *flows_; }

  [[nodiscard]] std::uint64_t round_number() const noexcept { return rounds_; }
  /// Goes up whenever a request ends.
  [[nodiscard]] std::uint64_t endings() const noexcept { return endings_; }

  /// Whether some transport wants buffers that other processes can map.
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
    for (Active& active : drivers_) {
      active.timed = std::any_of(transports_.begin(), transports_.end(), [&](const TransportSlot& slot) {
        return slot.driver.get() == active.driver && !slot.capabilities.offload;
      });
    }
  }

  [[nodiscard]] Duration cpu_rail_time() const noexcept { return cpu_rail_time_; }

  Op& new_op(Op::Kind kind, ChannelImpl* link) {
    Op& op = ops_.take();
    op.kind = kind;
    op.stage = Op::Stage::waiting;
    op.link = link;
    op.tag = op.size = 0;
    if (op.light) return op;
    op.awaits_done = op.needs_flush = false;
    op.priority = Priority::bulk;
    op.ipc = Op::Ipc::none;
    op.id = op.started = op.finished = 0;
    return op;
  }

  /// Gives a new receive its one piece of memory.
  void set_destination(Op& op, const Piece& piece) noexcept {
    op.tenant = true;
    op.memory.borrow(piece);
    block_refs_.join(piece.block);
  }

  /// Every op ends here or in `end_received`. No rail refers to it by now.
  void end(Op& op, std::error_code error) noexcept {
    op.Hook<Queued>::unlink();
    op.Hook<Tracked>::unlink();
    op.light = false;
    release_memory(op);
    op.pool = {};
    if (error) op.lease = {};
    op.error = ShortCode{error};
    op.stage = Op::Stage::ended;
    op.serves() ? recycle(op) : static_cast<void>(++endings_);
  }

  /// The same in less time, for a receive that is in no list and has one piece of memory, now filled.
  void end_received(Op& op) noexcept {
    op.stage = Op::Stage::ended;
    op.error = {};
    op.light = true;
    ++endings_;
    release_memory(op);
  }

  /// Runs the task in the next round, once.
  void schedule(Task& task) noexcept {
    if (!task.linked()) tasks_.push_back(task);
    unflushed_ = true;
  }

  /// Runs the task when the node is destroyed.
  void at_shutdown(Task& task) noexcept { residents_.push_back(task); }
  void note_posted() noexcept { unflushed_ = true; }

  /// Puts posted work on its way, for a wait that has nothing to wait for.
  void send_off() {
    if (!unflushed_) return;
    flush();
    if (unflushed_ || clock_moved()) poll();
  }

  [[gnu::noinline]] bool poll() {
    clock_moved();
    return round();
  }

  /// Progresses the node until `done`: it spins first, and then sleeps.
  template <class Done>
  Outcome wait(Done done, Timeout timeout, bool wakeable = true) {
    clock_moved();
    Instant deadline{};
    Instant idle_since{};
    bool slept = false;
    for (std::uint64_t seen_ticks = ticks_;;) {
      const bool worked = round();
      if (worked && idle_since != Instant{}) {
        if (!std::exchange(slept, false)) spin_.on_caught(now_ - idle_since);
        idle_since = {};
      }
      if (done(worked)) return Outcome::done;
      if (wakeable && poller_->take_wake()) return Outcome::interrupted;
      if (timeout.duration() == Duration::zero()) return Outcome::timed_out;
      if (idle_since != Instant{}) relax();
      const bool bulk = !worked && poller_->awaits_bulk();
      if (bulk) tick();
      // The clock is read only now and then, and not at all in a wait that is soon over.
      if (std::exchange(seen_ticks, ticks_) == ticks_) continue;
      if (deadline == Instant{}) deadline = after(now_, timeout.duration());
      if (now_ >= deadline) return Outcome::timed_out;
      if (worked) continue;
      if (idle_since == Instant{}) idle_since = now_;
      if (now_ - idle_since < (bulk ? std::min(bulk_spin, spin_.time()) : spin_.time()) || !arm_drivers())
        continue;
      poller_->await_bulk(false);
      if (!std::exchange(slept, true) && !bulk) spin_.on_missed();
      if (tracer_) tracer_->flush();
      woke_to_work_ = poller_->dispatch(deadline);
      effort_ = 2 * effort_per_tick;
    }
  }

  bool arm() {
    // A task may end a request, which the caller must get to see before it sleeps.
    const bool worked = flush();
    poller_->check_soon();
    if (worked || poller_->take_wake() || !arm_drivers()) return false;
    poller_->set_alarm();
    return true;
  }

  void shut_down() noexcept {
    while (Task* const resident = residents_.pop_front()) resident->run();
    drivers_.clear();
    transports_.clear();
    flows_.reset();
    poller_.reset();
    tracer_.reset();
    open_ = unflushed_ = false;
  }

 private:
  struct Active {
    AnyDriver* driver;
    bool timed;
  };

  static constexpr unsigned effort_per_tick = 128;
  static constexpr Duration dispatch_interval = std::chrono::microseconds{100};
  /// Enough for the next step of a stream of 20 Gbit/s, whose sender would be slowed by having to wake this
  /// end.
  static constexpr Duration bulk_spin = std::chrono::microseconds{200};

  void release_memory(Op& op) noexcept {
    if (!std::exchange(op.tenant, false)) return op.memory.clear();
    op.memory.give_back();
    block_refs_.leave(op.memory.first().block);
  }

  [[gnu::always_inline]] bool round() {
    ++rounds_;
    bool worked = std::exchange(woke_to_work_, false);
    if (unflushed_) worked |= flush();
    if (poller_->check_wanted()) worked |= poller_->dispatch();
    for (const Active& active : drivers_)
      worked |= active.timed ? timed([&] { return active.driver->poll(); }) : active.driver->poll();
    if (unflushed_) worked |= flush();
    effort_ += worked ? 8 : idle_effort_;
    // Preferably in a round that keeps nobody waiting.
    if (effort_ >= (worked ? 2 : 1) * effort_per_tick) [[unlikely]] {
      tick();
    }
    return worked;
  }

  /// Tells whether any task ran.
  bool flush() {
    const bool any = !tasks_.empty();
    if (any) run_tasks();
    unflushed_ = false;
    for (const Active& active : drivers_) {
      const auto ring = [&] {
        active.driver->flush();
        return true;
      };
      active.timed ? timed(ring) : ring();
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
    while (Task* const task = due.pop_front()) task->run();
  }

  /// Set-up sockets and timers are looked at between rounds, seldom enough to cost nothing.
  void tick() noexcept {
    effort_ = 0;
    ++ticks_;
    now_ = timers().now();
    if (now_ - last_dispatch_ < dispatch_interval && now_ < timers().earliest()) return;
    last_dispatch_ = now_;
    poller_->check_soon();
  }

  /// Catches a caller who has been away, and who may poll too seldom ever to reach a tick.
  bool clock_moved() noexcept {
    const std::int64_t tick = coarse_tick();
    if (std::exchange(coarse_tick_, tick) == tick) return false;
    poller_->check_soon();
    return true;
  }

  bool arm_drivers() {
    bool idle = true;
    for (const Active& active : drivers_) idle &= active.driver->arm();
    return idle && !unflushed_;
  }

  std::shared_ptr<Tracer> tracer_;
  std::optional<Poller> poller_;
  std::vector<TransportSlot> transports_;
  std::vector<Active> drivers_;
  std::optional<FlowBoard> flows_;
  Duration cpu_rail_time_{};

  BlockRefCache block_refs_;
  List<Task> tasks_;
  List<Task> residents_;
  bool woke_to_work_ = false;
  unsigned effort_ = 0;
  /// An idle round may hold a system call, so a short spin ends on time only if the clock is read often.
  const unsigned idle_effort_ = options.max_spin < dispatch_interval ? effort_per_tick / 4 : 1;
  Spin spin_{options.max_spin};
  std::uint64_t rounds_ = 0;
  std::uint64_t endings_ = 0;
  std::uint64_t ticks_ = 0;
  std::int64_t coarse_tick_ = 0;
  Instant now_;
  Instant last_dispatch_;
};

}  // namespace headrace::detail
