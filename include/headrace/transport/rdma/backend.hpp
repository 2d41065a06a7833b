#pragma once

#include "headrace/transport/rdma/driver.hpp"
#include "headrace/transport/seam.hpp"

namespace headrace {

struct Rdma;

template <>
struct detail::Backend<Rdma> {
  static constexpr Capabilities capabilities{
      .name = "rdma", .eager_limit = rdma::eager_limit, .offload = true};

  template <class Sink>
  using Driver = rdma::Driver<Sink>;
};

}  // namespace headrace
