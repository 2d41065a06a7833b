#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "headrace/schedule/estimate.hpp"

namespace headrace::detail {

/// Tells whether a new connection waits in the same queue as a busy one. The link is then full, and more
/// connections could only take others' share of it. Under a cap on each connection, a new one sees no queue.
/// The arguments are round trips: the path's least, the busy connection's, and the new one's.
inline bool shares_queue(Duration least, Duration busy, Duration fresh) noexcept {
  // A busy host adds a little delay of its own.
  return fresh - least > std::max<Duration>((busy - least) / 2, std::chrono::microseconds{500});
}

/// Finds how many connections one direction of a channel should have. When payload waits on the path at a
/// steady goodput, it tries more, and keeps them only if goodput rises. It does no I/O and reads no clock.
class ConnectionSearch {
 public:
  static constexpr std::uint32_t most = 16;

  /// Describes a short time in which payload was waiting.
  struct Interval {
    Duration length{};
    std::uint64_t bytes_delivered = 0;
    /// The payload waited for the network, and not for the receiver, a core or a rate limit.
    bool path_bound = false;
    /// The peer may have asked for more than `wanted`.
    std::uint32_t connections = 1;
    Duration least_round_trip{};
  };

  enum class State : std::uint8_t { watching, opening, judging };

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] std::uint32_t wanted() const noexcept {
    return state_ == State::watching ? kept_ : std::min(std::max(2 * connections_, first_step), most);
  }
  /// Counts the connections that the trial started from.
  [[nodiscard]] std::uint32_t connections_before_trial() const noexcept { return connections_; }

  /// Tells whether intervals are of any use now. Measuring them costs system calls.
  [[nodiscard]] bool needs_intervals(Instant now, std::uint32_t connections) const noexcept {
    return wanted() > 1 || is_trial_due(now, connections);
  }

  /// Says when to call `on_deadline`.
  [[nodiscard]] Instant deadline() const noexcept {
    if (state_ != State::watching) return trial_deadline_;
    return kept_ > 1 ? last_use_ + idle_time : never;
  }

  /// Records that the channel has sent bulk payload.
  void on_use(Instant now) noexcept { last_use_ = now; }

  /// Returns true when a trial is worth making. The caller may then call `start_trial` or `postpone_trial`.
  bool on_interval(Instant now, const Interval& interval) noexcept {
    on_use(now);
    if (state_ == State::opening) return false;
    if (state_ == State::watching && interval.connections != connections_) {
      connections_ = interval.connections;
      meter_ = {};
    }
    least_round_trip_ = interval.least_round_trip;
    if (!meter_.add(interval)) return false;
    if (state_ == State::judging) {
      judge(now);
      return false;
    }
    review_kept(now);
    return meter_.steady() && meter_.path_bound() && connections_ >= kept_ && connections_ < most &&
           is_trial_due(now, connections_);
  }

  void start_trial(Instant now) noexcept {
    HEADRACE_ASSERT(state_ == State::watching, "there is one trial at a time");
    state_ = State::opening;
    goodput_before_ = meter_.goodput();
    // A connection takes five round trips to come into use.
    trial_deadline_ = now + std::chrono::seconds{1} + 8 * least_round_trip_;
  }

  /// Gives back the trial's connections, if there are any, and waits longer than last time for the next.
  void postpone_trial(Instant now) noexcept {
    state_ = State::watching;
    meter_ = {};
    postponed_with_ = connections_;
    next_trial_ = now + pause_;
    pause_ = std::min(4 * pause_, longest_pause);
  }

  /// Call this when the trial's connections are open.
  void on_opened(Instant now) noexcept {
    HEADRACE_ASSERT(state_ == State::opening, "connections are opened for a trial");
    state_ = State::judging;
    meter_ = {};
    trial_deadline_ = now + idle_time;
  }

  /// `connections` counts those that are open.
  void on_deadline(Instant now, std::uint32_t connections) noexcept {
    if (state_ == State::watching) {
      *this = {};
    } else if (state_ == State::opening && connections > connections_) {
      on_opened(now);
    } else {
      postpone_trial(now);
    }
  }

 private:
  static constexpr std::uint32_t first_step = 4;
  /// These say what an added connection must bring, as a part of what each had before: to be kept, and to be
  /// kept without measuring further.
  static constexpr double least_gain = 0.15;
  static constexpr double clear_gain = 0.7;
  static constexpr Duration first_pause = std::chrono::milliseconds{500};
  static constexpr Duration longest_pause = std::chrono::seconds{60};
  static constexpr Duration short_hold = std::chrono::seconds{2};
  /// A new connection may need this many round trips to reach its speed.
  static constexpr int slow_start = 20;
  static constexpr Duration idle_time = std::chrono::seconds{10};

  /// Adds intervals up to periods that are long enough to give a goodput, and compares the last two.
  class Meter {
   public:
    /// Returns true if the interval ends a period.
    bool add(const Interval& interval) noexcept {
      running_.length += interval.length;
      running_.bytes += interval.bytes_delivered;
      if (interval.path_bound) running_.path_bound += interval.length;
      const Duration shortest =
          std::max<Duration>(std::chrono::milliseconds{30}, 4 * interval.least_round_trip);
      if (running_.length < shortest || running_.bytes < 256 * kib) return false;
      previous_ = last_;
      last_ = running_;
      running_ = {};
      ++periods_;
      length_ += last_.length;
      return true;
    }

    [[nodiscard]] std::uint64_t periods() const noexcept { return periods_; }
    [[nodiscard]] Duration length() const noexcept { return length_; }
    [[nodiscard]] Duration last_length() const noexcept { return last_.length; }
    /// This is the better of the two, since a process that stalls spoils one.
    [[nodiscard]] double goodput() const noexcept { return std::max(previous_.goodput(), last_.goodput()); }
    /// Tells whether goodput has stopped rising, as it does while a congestion window opens.
    [[nodiscard]] bool steady() const noexcept {
      return periods_ >= 2 && last_.goodput() <= 1.15 * previous_.goodput();
    }
    [[nodiscard]] bool path_bound() const noexcept {
      return 3 * (previous_.path_bound + last_.path_bound) >= 2 * (previous_.length + last_.length);
    }

   private:
    struct Period {
      Duration length{};
      Duration path_bound{};
      std::uint64_t bytes = 0;

      [[nodiscard]] double goodput() const noexcept {
        return bytes == 0 ? 0 : static_cast<double>(bytes) / in_seconds(length);
      }
    };

    Period running_;
    Period last_;
    Period previous_;
    std::uint64_t periods_ = 0;
    Duration length_{};
  };

  /// A trial that failed on top of the peer's connections says nothing once the peer has given those back.
  [[nodiscard]] bool is_trial_due(Instant now, std::uint32_t connections) const noexcept {
    return now >= next_trial_ || connections < postponed_with_;
  }

  void judge(Instant now) noexcept {
    const double added = static_cast<double>(wanted() - connections_) / connections_;
    const double gain = (meter_.goodput() / goodput_before_ - 1) / added;
    const bool settled =
        meter_.periods() >= 3 && meter_.length() >= slow_start * least_round_trip_ && meter_.steady();
    if (gain >= clear_gain) {
      keep_trial(longest_pause);
    } else if (settled && gain >= least_gain) {
      // Noise may have made so small a gain, so it must soon be shown again.
      keep_trial(unclear_hold_);
      unclear_hold_ = std::min(4 * unclear_hold_, longest_pause);
    } else if (settled) {
      postpone_trial(now);
    }
  }

  void keep_trial(Duration hold) noexcept {
    kept_ = wanted();
    connections_ = kept_;
    kept_goodput_ = meter_.goodput();
    state_ = State::watching;
    hold_left_ = hold;
    pause_ = first_pause;
  }

  /// Paths change, so now and then the last step is taken back, and must pass another trial. That comes
  /// soon if goodput has fallen by half.
  void review_kept(Instant now) noexcept {
    if (kept_ == 1) return;
    // One long stall is no decline, so a period counts for only so much.
    const Duration counted = std::min<Duration>(meter_.last_length(), short_hold / 4);
    hold_left_ -= counted;
    declined_for_ = meter_.goodput() < kept_goodput_ / 2 ? declined_for_ + counted : Duration{};
    if (hold_left_ > Duration::zero() && declined_for_ < short_hold) return;
    kept_ = kept_ / 2 >= first_step ? kept_ / 2 : 1;
    // Unless the step is taken again, the one before it is in doubt too.
    hold_left_ = short_hold;
    declined_for_ = {};
    meter_ = {};
    next_trial_ = now;
    pause_ = first_pause;
  }

  State state_ = State::watching;
  /// This many connections have proved their worth, with this goodput.
  std::uint32_t kept_ = 1;
  double kept_goodput_ = 0;
  /// These count only the time in which payload waits.
  Duration hold_left_{};
  Duration unclear_hold_ = short_hold;
  Duration declined_for_{};
  /// This many were open when the meter last started outside a trial.
  std::uint32_t connections_ = 1;
  Meter meter_;
  double goodput_before_ = 0;
  Duration least_round_trip_{};
  Instant trial_deadline_;
  Instant last_use_;
  Instant next_trial_;
  Duration pause_ = first_pause;
  /// This many were open when a trial was last postponed.
  std::uint32_t postponed_with_ = 0;
};

}  // namespace headrace::detail
