#pragma once

#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/driver.hpp"

namespace headrace {

struct Shm;

template <>
struct detail::Backend<Shm> {
  static constexpr Capabilities capabilities{.name = "shm",
                                             .eager_limit = shm::eager_limit,
                                             .exclusive = true,
                                             .maps_buffers = true,
                                             .detects_peer_loss = true};

  template <class Sink>
  using Driver = shm::Driver<Sink>;
};

}  // namespace headrace
