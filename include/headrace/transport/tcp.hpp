#pragma once

#include "headrace/transport/seam.hpp"
#include "headrace/transport/tcp/driver.hpp"

namespace headrace {

/// Kernel TCP sockets, through io_uring where it is allowed. Link with `headrace::tcp`.
struct Tcp {
  static constexpr detail::Capabilities capabilities{
      .name = "tcp", .eager_limit = detail::tcp::eager_limit, .frame_copies = 2};

  template <class Sink>
  using Driver = detail::tcp::Driver<Sink>;
};

}  // namespace headrace
