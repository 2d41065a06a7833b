#pragma once

#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/driver.hpp"

namespace headrace {

struct Rdma;

template <>
struct detail::Backend<Rdma> {
  static constexpr Capabilities capabilities{.name = "rdma",
                                             .eager_limit = rdma::eager_limit,
                                             .offload = true,
                                             .version = rdma::wire_format_version};

  template <class Sink>
  using Driver = rdma::Driver<Sink>;
};

}  // namespace headrace
