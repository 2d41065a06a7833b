#pragma once

#include <cstdint>

#include "headrace/core/local_socket.hpp"

namespace headrace::detail::shm {

/// Crosses the Unix socket that a rail has beside its rings. That socket passes memfds, wakes a sleeping
/// peer, and closes when the peer ends.
struct SocketMessage {
  enum class Kind : std::uint64_t { hello = 1, region, doorbell, descriptor };

  Kind kind = Kind::doorbell;
  /// A `hello` has the rail's secret here. A `region` has its id, and then 1 if the peer may write to it. A
  /// `descriptor` has its key.
  Secret words{};
};

}  // namespace headrace::detail::shm
