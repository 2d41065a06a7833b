#pragma once

#include <cstdint>
#include <optional>

#include "headrace/core/random.hpp"
#include "headrace/core/time.hpp"
#include "headrace/schedule/backoff.hpp"
#include "headrace/schedule/silence_detector.hpp"

// Other classes keep these records about a lane's present rail. The lane stores them, and resets them for
// each rail.
namespace headrace::detail {

// NOLINTBEGIN(readability-redundant-member-init)

/// An extra connection is closed only when neither end has a chunk on it, so that no request has to wait for
/// the exchange of fences.
enum class Retirement : std::uint8_t {
  none,
  /// This end posts no more chunks, and waits for those in flight.
  draining,
  /// The dialler has sent `retire`.
  requested,
};

/// `RailConnector` keeps this while it brings the rail up and takes it down.
struct RailSetup {
  /// Both ends know the rail by this number.
  std::uint32_t serial = 0;
  Instant began{};
  /// The dialler's rail shows this, to prove which rail it is.
  Secret secret{};
  /// The acceptor has sent `rail_up`, or the dialler has received it.
  bool acceptor_is_up = false;
  /// The dialler has sent the answer to the offer, or the acceptor has received it.
  bool answered = false;
  /// This is the index of the peer's NIC, once it has said that.
  std::uint8_t peers_nic = 0;
  /// This counts the chunks that the peer had placed when it closed its end.
  std::optional<std::uint64_t> placed_by_peer{};
  Retirement retirement = Retirement::none;
};

// NOLINTEND(readability-redundant-member-init)

/// `RailMonitor` keeps this for its acknowledgements and probes.
struct RailAcks {
  /// These count what the rail has delivered here, and how much of it the peer has been told.
  std::uint64_t chunks_received = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t bytes_acknowledged = 0;
  bool ack_due = false;
  bool probe_due = false;
  SilenceDetector silence;
};

}  // namespace headrace::detail
