#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/schedule/nic_costs.hpp"

// These are the bodies of the frames about direct windows.
namespace headrace::detail {

/// Says which direct writes a window takes. The owner serves the others.
enum class DirectWrites : std::uint32_t {
  /// The window is read-only.
  none,
  all,
  /// The owner must flush its GPU before the bytes are visible, and only a notice makes it do so.
  with_notice,
};

/// Starts a `direct_keys` frame. `RemoteSegment`s follow.
struct DirectKeys {
  std::uint64_t window_size;
  /// The first of the segments starts here in the window.
  std::uint64_t first_offset;
  /// This ranks the owner's NICs for the window.
  NicCosts costs;
  /// The keys are good only on the rail with this serial.
  std::uint32_t rail;
  DirectWrites writes;
};

/// A window of more segments is served.
inline constexpr std::size_t max_direct_segments = 65536;

/// Counts what the initiator has moved on one rail since its last report.
struct DirectReport {
  std::uint64_t bytes_read;
  std::uint64_t bytes_written;
  std::uint32_t rail;
  /// Unless this is zero, the owner answers with `direct_counted`.
  std::uint32_t wants_answer;
};

}  // namespace headrace::detail
