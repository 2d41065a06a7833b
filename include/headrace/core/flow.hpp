#pragma once

#include <cstdint>

namespace headrace {

/// Urgent payload overtakes bulk at chunk boundaries. Messages still match in send order.
enum class Priority : std::uint8_t { bulk, urgent };

/// Sets a channel's share of its node's capacity.
struct Flow {
  /// Channels that compete, in either direction, get bytes in proportion to this.
  double weight = 1;
  /// These limit payload, in bytes a second. Zero means no limit.
  std::uint64_t max_send_rate = 0;
  std::uint64_t max_receive_rate = 0;
};

}  // namespace headrace
