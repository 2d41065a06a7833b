#pragma once

#include "headrace/seam/rail.hpp"
#include "headrace/transport/tcp/driver.hpp"

namespace headrace {

struct Tcp;

template <>
struct detail::Backend<Tcp> {
  static constexpr Capabilities capabilities{.name = "tcp",
                                             .eager_limit = tcp::eager_limit,
                                             .idle_eager_limit = tcp::idle_eager_limit,
                                             .frame_copies = 2,
                                             .detects_peer_loss = true,
                                             .parallel_connections = true};

  template <class Sink>
  using Driver = tcp::Driver<Sink>;
};

}  // namespace headrace
