#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "headrace/channel/rails/lane.hpp"
#include "headrace/channel/rails/payload_queue.hpp"
#include "headrace/channel/rails/steering.hpp"

namespace headrace::detail {

/// Holds the payload that waits for a rail, and cuts it into chunks at the last moment.
class Dispatcher {
 public:
  Dispatcher(NodeImpl& node, Steering& steering) noexcept : node_{node}, steering_{steering} {}

  [[nodiscard]] bool empty() const noexcept {
    return resends_.empty() && queues_[urgent].empty() && queues_[bulk].empty();
  }

  [[nodiscard]] bool has_resends() const noexcept { return !resends_.empty(); }

  void push(Op& op, const Affinity& affinity) {
    HEADRACE_ASSERT(op.state == Op::State::granted && op.started == 0,
                    "only a granted op is queued for chunks");
    queues_[op.priority == Priority::urgent ? urgent : bulk].push(op, affinity);
  }

  /// Takes a chunk whose rail failed before it arrived.
  void resend(const Chunk& chunk) { resends_.push(chunk); }
  void clear() noexcept { resends_.clear(); }

  /// Gives a lone rail all that it will take.
  void send_all(Lane& lane) {
    const auto take_turn = [&](Op& op) {
      return post_next(lane, op, op.size - op.started) != 0 ? step_after_chunk(op) : Step::stop;
    };
    if (queues_[urgent].walk(take_turn)) queues_[bulk].walk(take_turn);
  }

  /// Sends as the scheduler chooses, and as far as `limit` allows. Lanes and the scheduler's rails are in
  /// the same order.
  void send_scheduled(const Lanes& lanes, Scheduler& scheduler, TokenBucket& limit, Instant now) {
    for (const auto& lane : lanes) {
      lane->schedule.blocked = !lane->healthy();
      lane->schedule.estimate.on_refill_chance();
    }
    Pass pass{lanes, scheduler, steering_, limit, now};
    if (!send_queue(pass, queues_[urgent])) return;
    while (!resends_.empty()) {
      Chunk& chunk = resends_.front();
      pass.aim(*chunk.op, chunk.offset);
      const std::size_t sent = pass.send(chunk.length, [&](Lane& lane, std::size_t length) {
        return lane.post_chunk(*chunk.op, chunk.offset, length);
      });
      if (sent == 0) break;
      chunk.offset += sent;
      chunk.length -= sent;
      if (chunk.length == 0) resends_.pop();
    }
    send_queue(pass, queues_[bulk]);
  }

 private:
  using Step = PayloadQueue::Step;

  static constexpr std::size_t urgent = 0;
  static constexpr std::size_t bulk = 1;

  /// Holds the state of one call of `send_scheduled`.
  struct Pass {
    const Lanes& lanes;
    Scheduler& scheduler;
    Steering& steering;
    TokenBucket& limit;
    Instant now;
    /// This counts the bytes that were passed over.
    std::uint64_t skipped = 0;

    [[nodiscard]] bool open() const noexcept {
      return now >= limit.available_at() && scheduler.has_room(now);
    }

    /// What was passed over does not delay a transfer that goes by other rails.
    void aim(const Op& op, std::uint64_t offset) {
      if (scheduler.ranks_rails() && steering.aim(scheduler, op, offset)) skipped = 0;
    }

    /// Sends one chunk of `left` bytes through `post`. It gives zero if no rail should take one now.
    template <class Post>
    std::size_t send(std::uint64_t left, Post post) {
      while (now >= limit.available_at()) {
        const auto choice = scheduler.choose(now, left, skipped + left);
        if (!choice) break;
        Lane& lane = *lanes[choice->rail];
        const auto burst = static_cast<std::size_t>(limit.rate() * TokenBucket::depth_seconds / 4);
        const std::size_t sent =
            post(lane, limit.rate() > 0 ? std::min(choice->length, std::max(burst, kib)) : choice->length);
        lane.schedule.blocked = sent == 0;
        if (sent == 0) continue;
        scheduler.on_chunk_sent(lane.schedule, now, sent);
        if (limit.rate() > 0) limit.spend(now, static_cast<double>(sent));
        return sent;
      }
      skipped += left;
      return 0;
    }
  };

  /// A rail too slow for the end of one transfer may still help with a later one. It gives false when all
  /// rails are full.
  bool send_queue(Pass& pass, PayloadQueue& queue) {
    return queue.walk([&](Op& op) {
      if (!pass.open()) return Step::stop;
      pass.aim(op, op.started);
      const std::size_t sent = pass.send(
          op.size - op.started, [&](Lane& lane, std::size_t length) { return post_next(lane, op, length); });
      if (sent != 0) return step_after_chunk(op);
      return pass.scheduler.has_room_nearby(pass.now) ? Step::pass_over : Step::leave_group;
    });
  }

  static Step step_after_chunk(const Op& op) noexcept {
    return op.started == op.size ? Step::next : Step::again;
  }

  std::size_t post_next(Lane& lane, Op& op, std::uint64_t limit) {
    const std::size_t length = lane.post_chunk(op, op.started, limit);
    if (length != 0 && op.state == Op::State::granted) node_.enter(op, Op::State::moving);
    op.started += length;
    if (op.started == op.size) op.Hook<Queued>::unlink();
    return length;
  }

  NodeImpl& node_;
  Steering& steering_;
  std::array<PayloadQueue, 2> queues_;
  Fifo<Chunk> resends_;
};

}  // namespace headrace::detail
