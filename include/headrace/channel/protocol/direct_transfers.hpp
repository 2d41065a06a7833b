#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/protocol/direct_reports.hpp"
#include "headrace/channel/protocol/direct_windows.hpp"
#include "headrace/channel/protocol/transfers.hpp"
#include "headrace/channel/rails/pacer.hpp"
#include "headrace/core/object_pool.hpp"

namespace headrace::detail {

/// Runs this end's reads and writes of the peer's direct windows, as batches on the rails' ports. The peer
/// knows nothing of them. An op that cannot go on this way starts again, to be served like any other, but
/// only once none of its batches can land any more.
class DirectTransfers {
 public:
  /// `on_handed_back` gets a waiting op that the owner must serve.
  DirectTransfers(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, Transfers& transfers, GpuAccess& gpu,
                  const Pacer& pacer, Callback<Op&> on_handed_back) noexcept
      : windows{tasks, rails},
        reports{rails},
        node_{node},
        tasks_{tasks},
        rails_{rails},
        transfers_{transfers},
        gpu_{gpu},
        pacer_{pacer},
        on_handed_back_{on_handed_back} {}

  DirectWindows windows;
  DirectReports reports;

  [[nodiscard]] bool busy() const noexcept {
    return !batches_.empty() || !posting_.empty() || !waiting_[urgent].empty() || !waiting_[bulk].empty();
  }
  /// Tells whether it has ever taken an op.
  [[nodiscard]] bool in_use() const noexcept { return in_use_; }

  /// Takes a read or a write out of the sender's backlog, if the peer has given keys to its window. It
  /// calls `on_leaving` before it does that, since an op that the window refuses ends at once.
  template <class OnLeaving>
  bool take(Op& op, OnLeaving on_leaving) {
    if (op.path != Op::Path::undecided) return false;
    op.path = Op::Path::served;
    const DirectWindow* const window = windows.find(op.window);
    if (window == nullptr) return false;
    if (const auto fault = check(op, *window)) {
      on_leaving();
      op.failed_piece = fault->piece;
      transfers_.end(op, fault->code);
      return true;
    }
    if (const char* const reason = reason_to_serve(op, *window)) {
      why_served_ = reason;
      return false;
    }
    on_leaving();
    op.path = Op::Path::direct;
    op.Hook<Queued>::unlink();
    waiting_[op.priority == Priority::urgent ? urgent : bulk].push_back(op);
    in_use_ = true;
    return true;
  }

  /// Posts all that the ports have room for.
  void progress() {
    start_waiting(waiting_[urgent]);
    posting_.for_each([&](Job& job) { continue_job(job); });
    start_waiting(waiting_[bulk]);
    reports.send_if_answered();
  }

  void on_batch_done(DirectBatch& done) {
    auto& batch = static_cast<Batch&>(done);
    const DirectVerb verb = verb_of(*batch.job->op);
    batch.lane->count_unchunked(batch.bytes, direction_of(verb));
    reports.count(batch.rail, verb, batch.bytes);
    retire(batch);
  }

  /// It gives false if the frame is invalid.
  bool on_withdraw(std::uint64_t window) {
    reports.send_now();
    return windows.on_withdraw(window);
  }

  /// Finds a lane on which the owner's NIC has refused a key, which it does once a revoked window's grace is
  /// over.
  [[nodiscard]] const Lane* lane_cut_short() const noexcept {
    for (const Batch* batch = batches_.front(); batch != nullptr; batch = batches_.next(*batch)) {
      if (batch->lane->failure().code == Errc::aborted) return batch->lane;
    }
    return nullptr;
  }

  /// Gives up the batches of rails that both ends have closed. Until the owner has, a write could still land.
  void review_rails() {
    batches_.for_each([&](Batch& batch) {
      if (rails_.find(batch.rail) != nullptr) return;
      why_served_ = "a rail failed under a direct transfer";
      give_up(*batch.job);
      retire(batch);
    });
  }

  /// Passes each op to `end`. Call this once the rails are closed.
  template <class End>
  void end_all(End end) {
    jobs_.for_each([&](Job& job) {
      job.unlink();
      if (job.op != nullptr) end(*std::exchange(job.op, nullptr));
    });
    for (List<Op, Queued>& queue : waiting_) queue.for_each(end);
    batches_.for_each([](Batch& batch) { batch.unlink(); });
    windows.clear();
  }

  void add_to(ChannelStats& stats) const {
    if (!why_served_.empty()) add_fallback(stats.fallbacks, {"direct access", why_served_});
  }

 private:
  static constexpr std::size_t urgent = 0;
  static constexpr std::size_t bulk = 1;

  /// Holds an op that has begun. It is in `posting_` while it has pieces to post.
  struct Job : Hook<> {
    Op* op = nullptr;
    DirectWindow* window = nullptr;
    /// This is the range of an op that has no list.
    ListRange range{0, 0};
    DirectCursor cursor;
    std::size_t batches = 0;
    bool given_up = false;
  };

  struct Batch : DirectBatch, Hook<> {
    Job* job = nullptr;
    Lane* lane = nullptr;
    std::uint32_t rail = 0;
    std::uint64_t bytes = 0;
  };

  struct Choice {
    Lane* lane = nullptr;
    std::span<const RemoteSegment> keys;
  };

  enum class Posted : std::uint8_t { batch, no_room, never };

  static DirectVerb verb_of(const Op& op) noexcept {
    return op.kind == Op::Kind::read ? DirectVerb::read : DirectVerb::write;
  }

  static Direction direction_of(DirectVerb verb) noexcept {
    return verb == DirectVerb::read ? Direction::receive : Direction::send;
  }

  /// A NIC that refuses an access ends the connection, so this end makes the owner's checks.
  static std::optional<ListFault> check(const Op& op, const DirectWindow& window) noexcept {
    if (op.kind == Op::Kind::write && window.writes == DirectWrites::none)
      return ListFault{Errc::access_denied};
    if (op.list) return op.list->check(window.size, op.kind == Op::Kind::read);
    if (!ListRange{op.window_offset, op.size}.fits(window.size)) return ListFault{Errc::out_of_range};
    return std::nullopt;
  }

  [[nodiscard]] const char* reason_to_serve(const Op& op, const DirectWindow& window) const noexcept {
    if (pacer_.shapes_traffic()) return shaped_traffic_reason;
    const bool unflushed = op.kind == Op::Kind::write && window.writes == DirectWrites::with_notice &&
                           op.notice == Op::NoticeState::none;
    return unflushed ? "the owner must flush its GPU after a write, so only one with a notice is direct"
                     : nullptr;
  }

  /// An op may pass one that waits for another rail, but a pass looks at no more ops than there are rails.
  void start_waiting(List<Op, Queued>& queue) {
    std::size_t passed_over = 0;
    for (Op* op = queue.front(); op != nullptr && passed_over < rails_.lanes().size();) {
      Op* const next = queue.next(*op);
      if (!start(*op)) ++passed_over;
      op = next;
    }
  }

  /// It gives false if the op has to go on waiting, and so can still be cancelled at once.
  bool start(Op& op) {
    DirectWindow* const window = windows.find(op.window);
    if (window == nullptr) return hand_back(op);
    Job& job = jobs_.acquire();
    job.op = &op;
    job.window = window;
    job.given_up = false;
    job.range = {op.window_offset, op.size};
    job.cursor = {op.memory, op.list ? op.list->remote() : std::span{&job.range, 1}};
    const Posted posted = job.cursor.done() ? Posted::batch : post_batch(job);
    if (posted != Posted::batch) {
      release(job);
      return posted == Posted::never && hand_back(op);
    }
    op.Hook<Queued>::unlink();
    node_.enter(op, Op::State::moving);
    ++window->users;
    if (op.priority == Priority::urgent) {
      posting_.push_front(job);
    } else {
      posting_.push_back(job);
    }
    continue_job(job);
    return true;
  }

  void continue_job(Job& job) {
    Posted posted = Posted::batch;
    while (posted == Posted::batch && !job.cursor.done()) posted = post_batch(job);
    if (posted == Posted::no_room) return;
    job.unlink();
    if (posted == Posted::never) give_up(job);
    if (job.batches == 0) finish(job);
  }

  /// Takes the least busy of the rails that are nearest to the job's next piece, at both ends.
  [[nodiscard]] Choice choose(const Job& job) const {
    const Affinity affinity{node_.nics.costs_to(job.cursor.next_local()), job.window->costs};
    const auto rank = [&](Lane& lane) {
      return std::pair{lane.schedule.cost(affinity), lane.direct_port()->bytes_in_flight()};
    };
    Choice best;
    for (const DirectWindow::RailKeys& keys : job.window->rails) {
      Lane* const lane = rails_.find(keys.rail);
      if (lane == nullptr || lane->direct_port() == nullptr || keys.end() != job.window->size) continue;
      if (best.lane == nullptr || rank(*lane) < rank(*best.lane)) best = {lane, keys.segments};
    }
    return best;
  }

  Posted post_batch(Job& job) {
    const Choice choice = choose(job);
    if (choice.lane == nullptr) return refuse("no rail that has keys to the window is in service");
    DirectPort& port = *choice.lane->direct_port();
    // `direct_settled` asks for another pass. A transfer that has begun goes on, within the grace.
    if (job.op->state == Op::State::waiting && windows.awaits_withdrawal(port)) return Posted::no_room;
    const DirectVerb verb = verb_of(*job.op);
    const Piece first = job.cursor.next(choice.keys).local;
    std::optional<DeviceRoute> route;
    // Only a read's pieces can be too short for a NIC to place.
    if (first.device() != nullptr)
      route = choice.lane->device_route(verb == DirectVerb::read ? first : whole_block_of(first), false);
    if (route && route->route == GpuRoute::staged) return refuse(route->reason);
    const std::uint64_t start = job.cursor.position();
    Batch& batch = batch_pool_.acquire();
    const std::string_view refusal = port.post(verb, job.cursor, choice.keys, batch);
    batch.bytes = job.cursor.position() - start;
    if (batch.bytes == 0) {
      batch_pool_.release(batch);
      return refusal.empty() ? Posted::no_room : refuse(refusal);
    }
    batch.job = &job;
    batch.lane = choice.lane;
    batch.rail = choice.lane->setup.serial;
    batches_.push_back(batch);
    ++job.batches;
    if (route) gpu_.count(*route, batch.bytes, direction_of(verb));
    job.op->needs_flush |= route && verb == DirectVerb::read;
    return Posted::batch;
  }

  Posted refuse(std::string_view reason) {
    why_served_ = reason;
    return Posted::never;
  }

  static void give_up(Job& job) noexcept {
    job.given_up = true;
    job.unlink();
  }

  void retire(Batch& batch) {
    Job& job = *batch.job;
    batch.unlink();
    batch_pool_.release(batch);
    --job.batches;
    tasks_.request_transmit("a direct batch is over");
    if (job.batches == 0 && !job.linked()) finish(job);
  }

  void finish(Job& job) {
    Op& op = *job.op;
    DirectWindow& window = *job.window;
    const bool given_up = job.given_up;
    release(job);
    if (given_up) {
      node_.enter(op, Op::State::waiting);
      hand_back(op);
    } else {
      complete(op, window);
    }
    if (window.state == DirectWindow::State::withdrawn) reports.send_now();
    windows.release(window);
  }

  void complete(Op& op, const DirectWindow& window) {
    op.started = op.size;
    if (op.kind == Op::Kind::read) {
      // The channel is about to end if the flush fails, but no longer knows of the op.
      const bool flushed = !op.needs_flush || gpu_.flush_nic_writes(op.memory, op.size);
      op.finished = op.size;
      return transfers_.end(op, flushed ? success : make_error_code(Errc::gpu_failure));
    }
    if (op.notice == Op::NoticeState::pending) {
      reports.send_now();
      if (window.writes == DirectWrites::with_notice)
        rails_.post(frame_header(FrameType::direct_written, window.key));
    }
    transfers_.on_sent(op, op.size);
  }

  void release(Job& job) noexcept {
    job.op = nullptr;
    jobs_.release(job);
  }

  /// It gives true, since the op waits here no longer.
  bool hand_back(Op& op) {
    op.path = Op::Path::served;
    op.Hook<Queued>::unlink();
    on_handed_back_(op);
    return true;
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  Transfers& transfers_;
  GpuAccess& gpu_;
  const Pacer& pacer_;
  Callback<Op&> on_handed_back_;
  /// These hold the ops of which nothing has been posted.
  std::array<List<Op, Queued>, 2> waiting_;
  List<Job> posting_;
  List<Batch> batches_;
  ObjectPool<Job> jobs_;
  ObjectPool<Batch> batch_pool_;
  /// This says why the latest op that had keys was served all the same.
  std::string why_served_;
  bool in_use_ = false;
};

}  // namespace headrace::detail
