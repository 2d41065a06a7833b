#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/core/size.hpp"
#include "headrace/core/time.hpp"
#include "headrace/schedule/poll_gaps.hpp"

namespace headrace::detail {

inline double in_seconds(Duration length) noexcept { return std::chrono::duration<double>{length}.count(); }

inline Duration from_seconds(double seconds) noexcept {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>{std::min(seconds, 1e9)});
}

/// Says how a rail competes with its node's other channels, whose queues it may be waiting behind.
enum class Contention : std::uint8_t { alone, competing, yielding };

/// Learns from a rail's acknowledgements what it delivers, and so how much to keep in flight on it.
class RailEstimate {
 public:
  static constexpr std::size_t min_chunk = 16 * kib;
  static constexpr std::size_t min_window = 2 * min_chunk;

  /// `sent` is what the rail carried before it was measured.
  explicit RailEstimate(std::uint64_t sent = 0) noexcept : unmeasured_{sent}, sent_{sent}, acked_{sent} {}

  [[nodiscard]] std::uint64_t sent() const noexcept { return sent_; }
  [[nodiscard]] std::uint64_t in_flight() const noexcept { return sent_ - acked_; }
  /// Returns the bytes a second that the rail delivers while it has any to deliver. It is a guess until
  /// `measured_at` is set.
  [[nodiscard]] double rate() const noexcept { return rate_; }
  [[nodiscard]] Instant measured_at() const noexcept { return measured_at_; }
  /// These return the round trip with no queue of this channel's, and the smoothed one with it.
  [[nodiscard]] Duration base_delay() const noexcept { return base_delay_; }
  [[nodiscard]] Duration delay() const noexcept { return delay_; }
  /// Returns the shortest round trip ever. Unlike the base delay, it never includes the queues of others.
  [[nodiscard]] Duration least_delay() const noexcept { return least_delay_; }

  /// Returns enough bytes to fill the path and a queue of `queue` more, which is what later bytes wait
  /// behind.
  [[nodiscard]] std::size_t window(Duration queue) const noexcept {
    const double path = rate_ * 1.25 * in_seconds(std::max(base_delay_, poll_gaps_.allowance()));
    const double wanted = std::max(path, ramp_window_) + rate_ * in_seconds(queue);
    return std::max(min_window,
                    static_cast<std::size_t>(std::min(wanted, static_cast<double>(window_ceiling_))));
  }

  /// Returns a chunk size of which several fit a window, so that the rail is never empty while an
  /// acknowledgement is on its way. Chunks are no longer on a long path than on a short one, or the part of a
  /// window that fits none would stop its growth.
  [[nodiscard]] std::size_t chunk(Duration queue) const noexcept {
    // One chunk of a queue as long as a crowd's outlasts any acknowledgement, so two are enough.
    const bool crowded = queue > longest_rival_queue;
    const auto limit = static_cast<std::size_t>(std::min(rate_ * in_seconds(queue) / (crowded ? 2 : 3), 1e9));
    const std::size_t length = std::min(window(queue) / (crowded ? 2 : 4), limit);
    return std::clamp(length / min_chunk * min_chunk, min_chunk, 1 * mib);
  }

  /// Returns the seconds until this many more bytes would be acknowledged.
  [[nodiscard]] double seconds_to_deliver(std::uint64_t bytes) const noexcept {
    return in_seconds(base_delay_) + static_cast<double>(in_flight() + bytes) / rate_;
  }

  /// Returns how long a working rail may take from one acknowledgement to the next.
  [[nodiscard]] Duration time_between_acks() const noexcept {
    return from_seconds(static_cast<double>(std::max(last_chunk_, min_window)) / rate_);
  }

  /// `acked_at_once` says that the peer acknowledges these bytes without delay, so they can time a round
  /// trip.
  void on_sent(Instant now, std::size_t bytes, bool acked_at_once) {
    const bool was_busy = busy();
    sent_ += bytes;
    if (!was_busy) busy_since_ = now;
    if (acked_at_once && bytes >= min_chunk) last_chunk_ = bytes;
    if (acked_at_once) timed_sends_.push({sent_, now, in_flight() <= min_window});
  }

  /// Records that the window is full and more is waiting. `may_widen` is false when a short queue matters
  /// more than speed.
  void on_window_full(bool may_widen) noexcept {
    full_at_ = may_widen ? sent_ : 0;
    acked_when_full_ = acked_;
    if (!may_widen) poll_gaps_ = {};
  }

  /// Records that the sender has had a chance to refill the window.
  void on_refill_chance() noexcept {
    if (acked_ != acked_when_full_) full_at_ = 0;
  }

  /// `total` is cumulative. Returns how many of its bytes are new.
  std::uint64_t on_acked(Instant now, std::uint64_t total, Duration queue,
                         Contention contention = Contention::alone) noexcept {
    HEADRACE_ASSERT(total <= sent_, "the caller has refused an acknowledgement of more than was sent");
    if (total <= acked_) return 0;
    const std::uint64_t bytes = total - acked_;
    const Duration path = propagation_delay(contention);
    if (busy()) add_to_sample(now, total, path);
    acked_ = total;
    const std::size_t current = window(queue);
    window_ceiling_ = std::min(current + growth_for(bytes, contention), max_window);
    while (!timed_sends_.empty() && timed_sends_.front().end <= total) {
      const TimedSend timed = timed_sends_.pop();
      sample_delay(now, timed, contention);
      if (timed.end == full_at_ && !busy()) {
        const Duration gap = now - timed.sent_at;
        // A window that the gap outlasts twice over shrinks with each one. Among rivals it may be their
        // queue.
        const bool outlasted = contention == Contention::alone && gap > 2 * (base_delay_ + queue);
        poll_gaps_.on_gap(now, gap, rate_, outlasted || current <= 2 * min_window);
      }
    }
    if (sample_is_complete()) sample_rate(now, path);
    poll_gaps_.decay(now);
    return bytes;
  }

 private:
  static constexpr std::size_t first_window = 4 * min_window;
  static constexpr std::size_t max_window = 256 * mib;
  static constexpr Duration rate_horizon = std::chrono::milliseconds{4};
  /// Outside a crowd, a boost makes no queue longer than this.
  static constexpr Duration longest_rival_queue = std::chrono::milliseconds{12};
  static constexpr Duration stale_after = std::chrono::milliseconds{250};

  struct TimedSend {
    std::uint64_t end = 0;
    Instant sent_at;
    /// Too little was ahead of this send to have delayed it much.
    bool unqueued = false;
  };

  struct RateSample {
    /// `sent_` had this value at the sample's first acknowledgement.
    std::uint64_t end = 0;
    std::uint64_t bytes = 0;
    Duration time{};
    /// In this part of the time, no bytes had been in flight long enough to be acknowledged.
    Duration propagation{};
  };

  /// Fewer bytes than this may be acknowledged late, and so say nothing of the rate.
  [[nodiscard]] bool busy() const noexcept { return in_flight() >= min_chunk; }

  /// Growth is tied to delivery, since a shaper's burst makes a slow rail look fast for a moment. Caution
  /// costs round trips, so a long path grows faster, and outruns the slow start of a transport beneath.
  /// A delay that may be a queue, of a rival or of what the rail carried before it was measured, must not
  /// hurry it. The queues would then never drain to show the path, and weights would have no effect.
  [[nodiscard]] std::size_t growth_for(std::uint64_t delivered, Contention contention) const noexcept {
    const bool behind_unmeasured = unmeasured_ != 0 && acked_ - unmeasured_ <= 2 * first_window;
    const bool may_be_queue =
        contention != Contention::alone && (least_delay_ < longest_rival_queue || behind_unmeasured);
    const double gain = may_be_queue ? 0.25 : std::clamp(in_seconds(least_delay_) / 1e-3, 0.25, 3.0);
    return static_cast<std::size_t>(gain * static_cast<double>(delivered));
  }

  /// Returns the part of a round trip that is surely no queue. A latecomer's base delay includes the queues
  /// of its rivals, and one that is meant to yield must not gain by that.
  [[nodiscard]] Duration propagation_delay(Contention contention) const noexcept {
    if (contention == Contention::alone) return base_delay_;
    return contention == Contention::yielding && least_delay_ < longest_rival_queue ? Duration{}
                                                                                    : least_delay_;
  }

  void add_to_sample(Instant now, std::uint64_t total, Duration path) noexcept {
    if (sample_.bytes == 0) sample_.end = sent_;
    sample_.bytes += total - acked_;
    sample_.time += now - busy_since_;
    // Frames are not timed, so when many are acknowledged, nothing is known of their propagation.
    if (!timed_sends_.empty() && (timed_sends_.front().end <= total || total - acked_ < min_chunk)) {
      const Instant earliest_ack = timed_sends_.front().sent_at + path;
      sample_.propagation += std::clamp(earliest_ack, busy_since_, now) - busy_since_;
    }
    busy_since_ = now;
  }

  /// A sample covers a whole flight, since rails that share a queue get their acknowledgements in bursts, and
  /// within a burst each seems to have the whole link. It ends sooner if the rail has slowed greatly.
  [[nodiscard]] bool sample_is_complete() const noexcept {
    if (sample_.time == Duration::zero()) return false;
    return acked_ >= sample_.end || !busy() || sample_.time >= std::max(rate_horizon, 2 * delay_);
  }

  /// Propagation is left out, or a narrow window or a short transfer would pass for a slow rail, and keep the
  /// window narrow. It is known only roughly, so a sample gives a range, and a rate within that stands.
  ///
  /// A sample counts for the time that it covers, so a rail that has slowed is believed at once.
  void sample_rate(Instant now, Duration path) noexcept {
    const RateSample sample = std::exchange(sample_, {});
    const auto bytes = static_cast<double>(sample.bytes);
    const double time = in_seconds(sample.time);
    const double delivering = in_seconds(sample.time - sample.propagation);
    const double error = in_seconds(sample.propagation) / 16;
    double measured = std::max(rate_, bytes / (delivering + error));
    if (delivering > error) measured = std::min(measured, bytes / (delivering - error));
    const bool fresh = measured_at_ != Instant{} && now - measured_at_ < stale_after;
    // A transport in slow start doubles its rate in each round trip, and a sample is a round trip late.
    const bool ramping = !fresh || measured > 1.25 * rate_;
    ramp_window_ = ramping ? 3 * measured * in_seconds(std::min(path, least_delay_)) : 0;
    const Duration horizon = std::max(rate_horizon, delay_ - least_delay_);
    rate_ += (measured - rate_) * (fresh ? time / (time + in_seconds(horizon)) : 1);
    measured_at_ = now;
  }

  /// The base delay falls with any sample. It rises only with those that this channel's own queue cannot
  /// explain, or that queue would feed on itself. Competing channels' queues would feed on each other too. So
  /// among them it rises only once the window has collapsed, and not because the rail was meant to yield.
  void sample_delay(Instant now, const TimedSend& timed, Contention contention) noexcept {
    const Duration sample = now - timed.sent_at;
    const bool first = period_start_ == Instant{};
    delay_ = first ? sample : delay_ + (sample - delay_) / 8;
    least_delay_ = first ? sample : std::min(least_delay_, sample);
    base_delay_ = first ? sample : std::min(base_delay_, sample);
    if (!first && contention != Contention::alone && (contention == Contention::yielding || !timed.unqueued))
      return start_period(now);
    period_min_delay_ = std::min(period_min_delay_, sample);
    period_unqueued_ += timed.unqueued;
    if (!first && (now - period_start_ < stale_after || period_unqueued_ < 4)) return;
    base_delay_ = period_min_delay_;
    start_period(now);
  }

  void start_period(Instant now) noexcept {
    period_min_delay_ = Duration::max();
    period_unqueued_ = 0;
    period_start_ = now;
  }

  std::uint64_t unmeasured_;
  std::uint64_t sent_;
  std::uint64_t acked_;
  double rate_ = 125e6;
  /// It is zero unless the rate is rising fast.
  double ramp_window_ = 0;
  /// The window may not grow past this until more has been delivered.
  std::size_t window_ceiling_ = first_window;
  std::size_t last_chunk_ = 0;
  Duration base_delay_{};
  Duration least_delay_{};
  Duration delay_{};
  PollGaps poll_gaps_;
  /// `sent_` had this value when the window last filled. It is zero once the sender has had a chance to
  /// refill.
  std::uint64_t full_at_ = 0;
  std::uint64_t acked_when_full_ = 0;
  Instant measured_at_;
  Instant busy_since_;
  RateSample sample_;
  Fifo<TimedSend> timed_sends_;
  Instant period_start_;
  Duration period_min_delay_ = Duration::max();
  unsigned period_unqueued_ = 0;
};

}  // namespace headrace::detail
