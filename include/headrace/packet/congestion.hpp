#pragma once

#include <algorithm>
#include <chrono>
#include <concepts>
#include <cstddef>

#include "headrace/packet/rtt_estimator.hpp"
#include "headrace/packet/wire.hpp"

// Congestion control sees counts and times, never data. Windows are in full packets.
namespace headrace::detail::packet {

struct CongestionEvent {
  Instant now;
  /// This acknowledgement showed that so many packets have arrived, or are lost.
  double packets = 0;
  /// The latest of those was sent at this time.
  Instant sent;
  /// This is the latest round trip, less what it may have spent waiting for either end to poll.
  Duration delay{};
  /// The window had been holding the sender back, and not a lack of data.
  bool window_limited = true;
  /// This flips by the peer's clock, and so at the same time for all who send to that peer.
  bool peer_clock = false;
};

template <class C>
concept CongestionController = std::default_initializable<C> &&
                               requires(C controller, const CongestionEvent& event, const RttEstimator& rtt) {
                                 controller.on_ack(event, rtt);
                                 controller.on_loss(event, rtt);
                                 // Below a window of one, packets are more than a round trip apart.
                                 { controller.window() } -> std::same_as<double>;
                                 // Packets may leave at this many windows for each round trip.
                                 { controller.pacing_gain() } -> std::same_as<double>;
                               };

inline constexpr double initial_window = 16;
inline constexpr double max_window = window_packets / 2.0;

inline double seconds(Duration time) noexcept { return std::chrono::duration<double>{time}.count(); }

/// Spaces packets out. A sender that polls can be late, so it may catch up with a short burst.
class Pacer {
 public:
  [[nodiscard]] Instant due() const noexcept { return due_; }

  /// Returns how many full packets may go now, of a window that is to be spread over `rtt`.
  [[nodiscard]] double allowance(Instant now, double window, Duration rtt) const noexcept {
    if (now < due_) return 0;
    const double gap = gap_ns(window, rtt);
    return 1 + static_cast<double>((now - start(now, window, gap)).count()) / gap;
  }

  /// Records that `packets` have gone.
  void on_sent(Instant now, double packets, double window, Duration rtt) noexcept {
    const double gap = gap_ns(window, rtt);
    due_ = start(now, window, gap) + Duration{static_cast<Duration::rep>(gap * packets)};
  }

 private:
  /// A gap is limited, since it cannot be shortened once it is set.
  static double gap_ns(double window, Duration rtt) noexcept {
    constexpr double max_gap_ns = 50e6;
    return std::min(static_cast<double>(rtt.count()) / window, max_gap_ns);
  }

  /// Returns the time from which the next packets are spaced.
  [[nodiscard]] Instant start(Instant now, double window, double gap) const noexcept {
    // With a large window the sender's core may be the limit, and each poll should then send much.
    const double burst = std::min(window / 2, std::clamp(window / 8, 32.0, 128.0));
    return std::max(due_, now - Duration{static_cast<Duration::rep>(gap * burst)});
  }

  Instant due_ = Instant::min();
};

}  // namespace headrace::detail::packet
