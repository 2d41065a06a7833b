#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/options.hpp"
#include "headrace/schedule/fair_share.hpp"
#include "headrace/schedule/rail.hpp"
#include "headrace/schedule/token_bucket.hpp"
#include "headrace/schedule/trials.hpp"

namespace headrace::detail {

/// Decides, for one direction of one channel, which rail takes the next chunk and which carries the frames.
/// It does no I/O and reads no clock.
class Scheduler {
 public:
  struct Choice {
    std::size_t rail = 0;
    std::size_t length = 0;
  };

  /// The scheduler does not own these. Call `on_rails_changed` after changing the list, or whether a rail is
  /// usable.
  std::vector<ScheduledRail*> rails;

  void configure(ScheduleMode mode, double cpu_budget, Instant now) noexcept {
    mode_ = mode;
    for (TokenBucket* const cpu : {&own_cpu_, &peer_cpu_}) cpu->set_rate(now, cpu_budget);
  }

  [[nodiscard]] ScheduleMode mode() const noexcept { return mode_; }

  void on_rails_changed() noexcept {
    trials_.restart(rails);
    const auto has_nics = [](const ScheduledRail* rail) { return rail->usable && rail->nics; };
    ranks_rails_ = mode_ != ScheduleMode::weighted && std::ranges::count_if(rails, has_nics) > 1;
    affinity_.reset();
    for (ScheduledRail* const rail : rails) {
      rail->bytes_per_share = 0;
      rail->ranked = ranks_rails_ && has_nics(rail);
      rail->outranked = false;
    }
  }

  /// Tells whether the choice of a rail depends on where a transfer's memory lies.
  [[nodiscard]] bool ranks_rails() const noexcept { return ranks_rails_; }
  [[nodiscard]] const std::optional<Affinity>& affinity() const noexcept { return affinity_; }

  /// From now on, `choose` takes only the nearest of the rails that have NICs. It returns their cost.
  unsigned set_affinity(const Affinity& affinity) noexcept {
    affinity_ = affinity;
    std::optional<unsigned> least;
    for (const ScheduledRail* const rail : rails) {
      if (rail->ranked && preferred(*rail) && (!least || rail->cost(affinity) < *least))
        least = rail->cost(affinity);
    }
    for (ScheduledRail* const rail : rails)
      rail->outranked = rail->ranked && least && rail->cost(affinity) > *least;
    return least.value_or(0);
  }

  /// For a while, bulk keeps only a short queue for urgent messages to wait behind.
  void on_urgent(Instant now) noexcept { urgent_until_ = now + std::chrono::seconds{2}; }

  /// Takes a boost from `set_boosts`. One comes from each end, and lapses unless it is repeated.
  void set_boost(bool from_peer, double factor, Instant now) noexcept {
    Boost& boost = from_peer ? peer_boost_ : own_boost_;
    boost.factor = factor;
    boost.until = now + std::chrono::milliseconds{200};
  }

  /// Records that one end's CPU rails have taken this much more of its time.
  void on_cpu_used(bool by_peer, Duration time, Instant now) noexcept {
    TokenBucket& cpu = by_peer ? peer_cpu_ : own_cpu_;
    cpu.spend(now, in_seconds(time));
    // What a failover cost is not held against the time after it.
    cpu.limit_debt(std::chrono::seconds{1});
  }

  /// Returns how long a queue each rail should keep.
  [[nodiscard]] Duration target_queue_delay(Instant now) const noexcept {
    return from_seconds(now < urgent_until_ ? 0.0006 * std::min(boost(now), 2.0) : 0.003 * boost(now));
  }

  /// Returns whether the channel holds back, for urgent traffic or for a rival.
  [[nodiscard]] bool keeps_short_queue(Instant now) const noexcept {
    return now < urgent_until_ || boost(now) < 1;
  }

  [[nodiscard]] Contention contention(const ScheduledRail& rail, Instant now) const noexcept {
    if (now >= std::max(own_boost_.until, peer_boost_.until)) return Contention::alone;
    const bool yields = !preferred(rail) || boost(now) < 1;
    return yields ? Contention::yielding : Contention::competing;
  }

  /// `busy` says that chunks are waiting or in flight.
  void on_progress(Instant now, std::uint64_t delivered, bool busy) noexcept {
    if (mode_ != ScheduleMode::fastest || rails.size() < 2) return;
    // In a crowd, a trial would measure only what the other channels did meanwhile.
    if (boost(now) > max_share_boost) return trials_.restart(rails);
    trials_.advance(now, delivered, busy, contention(*rails.front(), now), rails);
  }

  /// Returns whether the mode now lets the rail carry bulk at all.
  [[nodiscard]] bool carries_bulk(const ScheduledRail& rail) const noexcept {
    return rail.usable && (preferred(rail) || none_preferred() ||
                           (mode_ == ScheduleMode::offload_first && own_cpu_.rate() > 0));
  }

  /// Returns whether any chunk at all could go now.
  [[nodiscard]] bool has_room(Instant now) const noexcept {
    return std::any_of(rails.begin(), rails.end(),
                       [&](const auto* rail) { return eligible(*rail, now) && has_room(*rail, now); });
  }

  /// Returns whether any chunk of the present affinity could go now.
  [[nodiscard]] bool has_room_nearby(Instant now) const noexcept {
    return std::any_of(rails.begin(), rails.end(), [&](const auto* rail) {
      return !rail->outranked && eligible(*rail, now) && has_room(*rail, now);
    });
  }

  /// Returns how long bytes have lately waited in a queue, on the rail where that is longest.
  [[nodiscard]] Duration longest_queue() const noexcept {
    Duration longest{};
    for (const ScheduledRail* const rail : rails) {
      if (rail->usable) longest = std::max(longest, rail->estimate.delay() - rail->estimate.base_delay());
    }
    return longest;
  }

  /// Returns whether chunks are in flight, and every rail that has some is busy for far longer than a thread
  /// takes to wake.
  [[nodiscard]] bool has_long_queues() const noexcept {
    bool any = false;
    for (const ScheduledRail* const rail : rails) {
      if (!rail->usable || rail->estimate.in_flight() < RailEstimate::min_window) continue;
      if (rail->estimate.seconds_to_deliver(0) < 0.002) return false;
      any = true;
    }
    return any;
  }

  /// Returns the rail for the next chunk of a transfer that has `left` bytes unsent, or nothing if it is
  /// better to wait. `queued` counts `left` and all that is to be sent before it.
  [[nodiscard]] std::optional<Choice> choose(Instant now, std::uint64_t left,
                                             std::uint64_t queued) const noexcept {
    if (mode_ == ScheduleMode::weighted) return choose_by_share(now, left);
    const bool may_spill = mode_ != ScheduleMode::offload_first ||
                           std::none_of(rails.begin(), rails.end(), [&](const auto* rail) {
                             return may_choose(*rail) && rail->offload && has_room(*rail, now);
                           });
    // With three rails each may defer to another, and then no acknowledgement would end the wait.
    const bool may_wait = may_spill && std::any_of(rails.begin(), rails.end(), [](const auto* rail) {
                            return may_choose(*rail) && rail->estimate.in_flight() >= RailEstimate::min_chunk;
                          });
    std::optional<Choice> best;
    double earliest = std::numeric_limits<double>::infinity();
    for (std::size_t index = 0; index < rails.size(); ++index) {
      const ScheduledRail& rail = *rails[index];
      if (rail.outranked || !eligible(rail, now) || !has_room(rail, now) || !(may_spill || rail.offload))
        continue;
      // A rail that has been passed over is given a little now and then, in case it has become faster.
      const bool stale = now - rail.estimate.measured_at() > std::chrono::milliseconds{500};
      if (stale && rail.estimate.in_flight() < RailEstimate::min_chunk && left >= RailEstimate::min_chunk &&
          rails.size() > 1) {
        return Choice{index, RailEstimate::min_chunk};
      }
      const std::size_t length = std::min<std::uint64_t>(left, rail.estimate.chunk(target_queue_delay(now)));
      const double finish = rail.estimate.seconds_to_deliver(length);
      if (finish >= earliest || (may_wait && finish > finish_without(rail, now, length, queued))) continue;
      earliest = finish;
      best = {index, length};
    }
    return best;
  }

  void on_chunk_sent(ScheduledRail& rail, Instant now, std::size_t length) {
    rail.estimate.on_sent(now, length, true);
    if (!has_room(rail, now)) rail.estimate.on_window_full(now >= urgent_until_);
    if (rail.share > 0) rail.bytes_per_share += static_cast<double>(length) / rail.share;
  }

  /// Returns the rail that would deliver `pending` bytes of frames soonest. It changes only for a clear gain.
  /// When frames are `saturated`, a rail that has not been measured lately is chosen, so that it is measured.
  [[nodiscard]] std::size_t choose_primary(Instant now, std::size_t current, std::size_t pending,
                                           bool saturated) const noexcept {
    HEADRACE_ASSERT(current < rails.size(), "the current lead is one of the rails");
    const auto cost = [&](const ScheduledRail& rail) {
      if (!rail.usable || rail.first != nullptr ||
          (mode_ != ScheduleMode::fastest && !preferred(rail) && !none_preferred())) {
        return std::numeric_limits<double>::infinity();
      }
      const RailEstimate& estimate = rail.estimate;
      // A rail that has yet to answer has no delay on record, which must not make it the quickest.
      if (estimate.delay() == Duration::zero()) return 1e3;
      if (saturated && now - estimate.measured_at() > std::chrono::seconds{5}) return 0.0;
      return in_seconds(estimate.base_delay()) + static_cast<double>(pending + kib) / estimate.rate();
    };
    std::size_t best = current;
    double lowest_cost = cost(*rails[current]) / 1.5 - 20e-6;
    for (std::size_t index = 0; index < rails.size(); ++index) {
      if (cost(*rails[index]) >= lowest_cost) continue;
      lowest_cost = cost(*rails[index]);
      best = index;
    }
    return best;
  }

 private:
  struct Boost {
    double factor = 1;
    Instant until;

    [[nodiscard]] double at(Instant now) const noexcept { return now < until ? factor : 1; }
  };

  /// The boosts of two crowded ends do not multiply, since one long queue serves both.
  [[nodiscard]] double boost(Instant now) const noexcept {
    const double own = own_boost_.at(now);
    const double peers = peer_boost_.at(now);
    return std::min(own * peers, std::max({own, peers, max_share_boost * max_share_boost}));
  }

  static bool may_choose(const ScheduledRail& rail) noexcept { return rail.usable && !rail.outranked; }

  [[nodiscard]] bool preferred(const ScheduledRail& rail) const noexcept {
    if (mode_ == ScheduleMode::offload_first) return rail.offload;
    if (mode_ == ScheduleMode::weighted) return rail.share > 0;
    return !(rail.first != nullptr ? *rail.first : rail).standby;
  }

  /// If no preferred rail is usable, the others take over, with no limit.
  [[nodiscard]] bool none_preferred() const noexcept {
    return std::none_of(rails.begin(), rails.end(),
                        [&](const auto* rail) { return rail->usable && preferred(*rail); });
  }

  [[nodiscard]] bool eligible(const ScheduledRail& rail, Instant now) const noexcept {
    if (!carries_bulk(rail)) return false;
    return preferred(rail) || none_preferred() ||
           now >= std::max(own_cpu_.available_at(), peer_cpu_.available_at());
  }

  [[nodiscard]] bool has_room(const ScheduledRail& rail, Instant now) const noexcept {
    const RailEstimate& estimate = rail.estimate;
    return !rail.blocked && estimate.in_flight() + estimate.chunk(target_queue_delay(now)) <=
                                estimate.window(target_queue_delay(now));
  }

  /// Returns the seconds until the transfer would end if the other rails carried the rest. A chunk that this
  /// rail would deliver later than that holds the transfer up.
  [[nodiscard]] double finish_without(const ScheduledRail& rail, Instant now, std::size_t length,
                                      std::uint64_t queued) const noexcept {
    double alone = std::numeric_limits<double>::infinity();
    double delay = alone;
    double rate = 0;
    for (const ScheduledRail* const other : rails) {
      if (other == &rail || other->outranked || !eligible(*other, now)) continue;
      alone = std::min(alone, other->estimate.seconds_to_deliver(length));
      delay = std::min(delay, in_seconds(other->estimate.base_delay()));
      rate += other->estimate.rate();
      queued += other->estimate.in_flight();
    }
    return rate > 0 ? std::max(alone, delay + static_cast<double>(queued) / rate) : alone;
  }

  [[nodiscard]] std::optional<Choice> choose_by_share(Instant now, std::uint64_t left) const noexcept {
    std::optional<Choice> next;
    for (std::size_t index = 0; index < rails.size(); ++index) {
      const ScheduledRail& rail = *rails[index];
      if (!carries_bulk(rail) || (next && rail.bytes_per_share >= rails[next->rail]->bytes_per_share))
        continue;
      next = {index, std::min<std::uint64_t>(left, rail.estimate.chunk(target_queue_delay(now)))};
    }
    return next && has_room(*rails[next->rail], now) ? next : std::nullopt;
  }

  ScheduleMode mode_ = ScheduleMode::fastest;
  bool ranks_rails_ = false;
  std::optional<Affinity> affinity_;
  Trials trials_;
  TokenBucket own_cpu_;
  TokenBucket peer_cpu_;
  Instant urgent_until_;
  Boost own_boost_;
  Boost peer_boost_;
};

}  // namespace headrace::detail
