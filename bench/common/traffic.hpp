// One end's part in a flow of equal messages. All its memory is taken before the flow starts.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "layout.hpp"
#include "link.hpp"
#include "progress.hpp"
#include "settings.hpp"
#include "slots.hpp"

namespace bench {

enum class End { connector, listener };

/// What one end's traffic is made from.
struct Setup {
  Link& link;
  End end;
  Plan plan;
  Shape shape;
  hr::Memory source = hr::Memory::host;
  hr::Memory destination = hr::Memory::host;

  Layout layout(Side side) const { return {plan.size, shape.piece, side}; }

  Slots slots(Side side, std::size_t in_flight) const {
    return {link.host(), plan, layout(side), in_flight, side == Side::source ? source : destination};
  }

  /// How many of the `wanted` messages this side has the memory to keep in flight.
  std::size_t room(Side side, std::size_t wanted) const {
    return side == Side::source ? wanted : fit_memlock(plan, layout(side), wanted);
  }
};

/// The traffic at one size. It goes through two phases: to warm up, then to measure.
class Traffic {
 public:
  Traffic() = default;
  Traffic(const Traffic&) = delete;
  Traffic& operator=(const Traffic&) = delete;
  virtual ~Traffic() = default;

  /// Before the first phase, the two ends tell each other whatever the plan does not say.
  virtual void introduce() {}
  /// These come before and after each phase.
  virtual void open() {}
  virtual void close() {}

  /// Runs this end's half of a phase. The connecting end stops after `duration` and shows `progress`. The
  /// listening end uses neither, and goes on until the other signals.
  virtual void run(Seconds duration, Progress& progress) = 0;

  /// The messages whose arrival this end has seen, in all phases. Only one end counts each.
  virtual std::uint64_t arrivals() const { return 0; }
  /// The longest gap between two of those in the last phase. Small messages are timed by the batch, which
  /// can only overstate it.
  virtual Seconds longest_stall() const { return {}; }
};

/// A one-way stream of sends, writes or reads, as `setup.shape` asks.
std::unique_ptr<Traffic> make_stream(const Setup& setup);

/// Finds the longest gap between the calls of `mark`.
class StallTimer {
 public:
  /// Gives the time.
  Clock::time_point mark() {
    const auto now = Clock::now();
    longest_ = std::max(longest_, now - std::exchange(marked_, now));
    return now;
  }

  Seconds longest() const { return longest_; }

 private:
  Clock::time_point marked_ = Clock::now();
  Clock::duration longest_{};
};

/// Messages between two readings of the clock. A power of two, as is a full window of small messages.
inline std::size_t batch_of(std::size_t size) {
  constexpr std::size_t most_bytes = std::size_t{256} << 10;
  std::size_t batch = 256;
  while (batch > 1 && batch * size > most_bytes) batch /= 2;
  return batch;
}

inline Seconds warm_up_for(Seconds measured) { return std::min(measured / 5, Seconds{0.5}); }

}  // namespace bench
