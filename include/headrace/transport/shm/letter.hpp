#pragma once

#include <cstdint>

#include "headrace/core/local_socket.hpp"

namespace headrace::detail::shm {

/// What crosses the Unix socket beside a rail's rings. That passes memfds, wakes a sleeping peer, and ends
/// when the peer does.
struct Letter {
  enum class Kind : std::uint64_t { greeting = 1, region, doorbell };

  Kind kind = Kind::doorbell;
  /// A greeting's secret, or a region's id first.
  Secret words{};
};

}  // namespace headrace::detail::shm
