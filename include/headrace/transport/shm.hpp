#pragma once

#include "headrace/transport/seam.hpp"
#include "headrace/transport/shm/driver.hpp"

namespace headrace {

/// Shared memory between processes of one host and network namespace.
struct Shm {
  static constexpr detail::Capabilities capabilities{
      .name = "shm", .eager_limit = detail::shm::eager_limit, .exclusive = true, .maps_buffers = true};

  template <class Sink>
  using Driver = detail::shm::Driver<Sink>;
};

}  // namespace headrace
