#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/core/fifo.hpp"
#include "headrace/core/size.hpp"
#include "headrace/core/time.hpp"
#include "headrace/schedule/pauses.hpp"

namespace headrace::detail {

inline double in_seconds(Duration length) noexcept { return std::chrono::duration<double>{length}.count(); }

inline Duration from_seconds(double seconds) noexcept {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>{std::min(seconds, 1e9)});
}

/// How a rail stands against its node's other channels, whose queues it may be waiting behind.
enum class Standing : std::uint8_t { alone, competing, yielding };

/// What one rail delivers, learnt from its acknowledgements, and so how much to keep in flight on it.
class RailEstimate {
 public:
  static constexpr std::size_t least_chunk = 16 * kib;
  static constexpr std::size_t least_window = 2 * least_chunk;

  /// `sent` is what the rail carried before it was measured.
  explicit RailEstimate(std::uint64_t sent = 0) noexcept : sent_{sent}, acked_{sent} {}

  [[nodiscard]] std::uint64_t sent() const noexcept { return sent_; }
  [[nodiscard]] std::uint64_t in_flight() const noexcept { return sent_ - acked_; }
  /// Bytes a second. A guess until `measured_at` is set.
  [[nodiscard]] double rate() const noexcept { return rate_; }
  [[nodiscard]] Instant measured_at() const noexcept { return measured_at_; }
  /// The round trip with no queue of this channel's, and the smoothed one with it.
  [[nodiscard]] Duration base_delay() const noexcept { return base_delay_; }
  [[nodiscard]] Duration delay() const noexcept { return delay_; }

  /// Enough to fill the path and a queue of `queue` more, which is what later bytes wait behind.
  [[nodiscard]] std::size_t window(Duration queue) const noexcept {
    const double wanted =
        rate_ * (1.25 * in_seconds(std::max(base_delay_, pauses_.allowance())) + in_seconds(queue));
    return std::max(least_window, static_cast<std::size_t>(std::min(wanted, static_cast<double>(ceiling_))));
  }

  /// Several to a window, so that the rail is never empty while an acknowledgement is on its way. On a
  /// long path they are no longer than on a short one, or the part of a window that fits none stops its
  /// growth.
  [[nodiscard]] std::size_t chunk(Duration queue) const noexcept {
    const auto most = static_cast<std::size_t>(std::min(rate_ * in_seconds(queue) / 3, 1e9));
    return std::clamp(std::min(window(queue) / 4, most) / least_chunk * least_chunk, least_chunk, 1 * mib);
  }

  /// Seconds until this many more bytes would be acknowledged.
  [[nodiscard]] double finish(std::uint64_t bytes) const noexcept {
    return in_seconds(base_delay_) + static_cast<double>(in_flight() + bytes) / rate_;
  }

  /// `prompt`: the peer acknowledges these bytes at once, so they can time a round trip.
  void on_sent(Instant now, std::size_t bytes, bool prompt) {
    const bool was_busy = busy();
    sent_ += bytes;
    if (!was_busy) busy_since_ = now;
    if (prompt) marks_.push({sent_, now, in_flight() <= least_window});
  }

  /// The window is full, and more is waiting. `may_widen` is false when a short queue matters more than
  /// speed.
  void on_full(bool may_widen) noexcept {
    full_at_ = may_widen ? sent_ : 0;
    acked_when_full_ = acked_;
    if (!may_widen) pauses_ = {};
  }

  /// The sender has had a chance to refill the window.
  void on_turn() noexcept {
    if (acked_ != acked_when_full_) full_at_ = 0;
  }

  /// `total` is cumulative, and no more than was sent. Gives the bytes that are new.
  std::uint64_t on_acked(Instant now, std::uint64_t total, Duration queue,
                         Standing standing = Standing::alone) noexcept {
    if (total <= acked_) return 0;
    const std::uint64_t bytes = total - acked_;
    if (busy()) {
      sample_bytes_ += bytes;
      sample_time_ += now - std::exchange(busy_since_, now);
    }
    acked_ = total;
    // Growth is tied to delivery, since a shaper's burst makes a slow rail look fast for a moment.
    const std::size_t current = window(queue);
    ceiling_ = std::min<std::size_t>(current + bytes / 4, most_window);
    if (sample_time_ > Duration::zero() && (sample_bytes_ >= current || sample_time_ >= memory || !busy()))
      take_rate(now);
    for (; !marks_.empty() && marks_.front().end <= total; marks_.pop()) {
      take_delay(now, marks_.front(), standing);
      if (marks_.front().end == full_at_ && !busy())
        pauses_.on_pause(now, now - marks_.front().sent_at, rate_, current <= 2 * least_window);
    }
    pauses_.age(now);
    return bytes;
  }

 private:
  static constexpr std::size_t most_window = 256 * mib;
  static constexpr Duration memory = std::chrono::milliseconds{4};
  static constexpr Duration stale = std::chrono::milliseconds{250};

  struct Mark {
    std::uint64_t end = 0;
    Instant sent_at;
    /// Too little was ahead of it to have delayed it much.
    bool unqueued = false;
  };

  /// Less than this may be acknowledged late, and says nothing of the rate.
  [[nodiscard]] bool busy() const noexcept { return in_flight() >= least_chunk; }

  /// A sample counts for the time that it covers, so a rail that has slowed is believed at once.
  void take_rate(Instant now) noexcept {
    const double time = in_seconds(std::exchange(sample_time_, {}));
    const double sample = static_cast<double>(std::exchange(sample_bytes_, 0)) / time;
    const bool fresh = measured_at_ != Instant{} && now - measured_at_ < stale;
    rate_ += (sample - rate_) * (fresh ? time / (time + in_seconds(std::max(memory, base_delay_))) : 1);
    measured_at_ = now;
  }

  /// The base falls with any sample. It rises only with those that this channel's own queue cannot
  /// explain, or that queue would feed on itself. So would rivals' queues on each other: among rivals it
  /// rises only once the window has collapsed, and not because the rail was meant to yield.
  void take_delay(Instant now, const Mark& mark, Standing standing) noexcept {
    const Duration sample = now - mark.sent_at;
    const bool first = period_start_ == Instant{};
    delay_ = first ? sample : delay_ + (sample - delay_) / 8;
    base_delay_ = first ? sample : std::min(base_delay_, sample);
    if (!first && standing != Standing::alone && (standing == Standing::yielding || !mark.unqueued))
      return start_period(now);
    period_least_ = std::min(period_least_, sample);
    period_unqueued_ += mark.unqueued;
    if (!first && (now - period_start_ < stale || period_unqueued_ < 4)) return;
    base_delay_ = period_least_;
    start_period(now);
  }

  void start_period(Instant now) noexcept {
    period_least_ = Duration::max();
    period_unqueued_ = 0;
    period_start_ = now;
  }

  std::uint64_t sent_;
  std::uint64_t acked_;
  double rate_ = 125e6;
  std::size_t ceiling_ = 4 * least_window;
  Duration base_delay_{};
  Duration delay_{};
  Pauses pauses_;
  std::uint64_t full_at_ = 0;
  std::uint64_t acked_when_full_ = 0;
  Instant measured_at_;
  Instant busy_since_;
  std::uint64_t sample_bytes_ = 0;
  Duration sample_time_{};
  Fifo<Mark> marks_;
  Instant period_start_;
  Duration period_least_ = Duration::max();
  unsigned period_unqueued_ = 0;
};

}  // namespace headrace::detail
