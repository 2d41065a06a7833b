#pragma once

#include <algorithm>
#include <chrono>
#include <concepts>
#include <cstddef>

#include "headrace/packet/round_trip.hpp"
#include "headrace/packet/wire.hpp"

// Congestion control sees counts and times, never data. Windows are in full packets.
namespace headrace::detail::packet {

struct Feedback {
  Instant now;
  /// What this acknowledgement showed to have arrived, or to be lost.
  double packets = 0;
  /// When the latest of those was sent.
  Instant sent;
  /// The latest round trip, less what it may have spent waiting for either end to poll.
  Duration delay{};
  /// Whether the window, and not the want of data, had been holding the sender back.
  bool limited = true;
  /// It flips by the peer's clock, and so at the same time for all who send to that peer.
  bool beat = false;
};

template <class C>
concept Controller =
    std::default_initializable<C> && requires(C control, const Feedback& feedback, const RoundTrip& trip) {
      control.on_ack(feedback, trip);
      control.on_loss(feedback, trip);
      // Below one, a single packet goes less often than once a round trip.
      { control.window() } -> std::same_as<double>;
      // How much faster than a window each round trip packets may leave.
      { control.pacing_gain() } -> std::same_as<double>;
    };

inline constexpr double first_window = 16;
inline constexpr double largest_window = window_packets / 2.0;

inline double seconds(Duration time) noexcept { return std::chrono::duration<double>{time}.count(); }

/// Spaces packets out. A sender that polls can be late, so it may catch up with a short burst.
class Pacer {
 public:
  [[nodiscard]] Instant due() const noexcept { return due_; }

  /// `packets` have gone, of a window that is to be spread over `round`.
  void on_sent(Instant now, double packets, double window, Duration round) noexcept {
    constexpr double longest_gap = 50e6;  // nanoseconds, since a gap cannot be shortened once it is set
    const double each = std::min(static_cast<double>(round.count()) / window, longest_gap);
    const Duration burst{static_cast<Duration::rep>(each * std::min(window / 2, 32.0))};
    due_ = std::max(due_, now - burst) + Duration{static_cast<Duration::rep>(each * packets)};
  }

 private:
  Instant due_ = Instant::min();
};

}  // namespace headrace::detail::packet
