#pragma once

#include "headrace/transport/rdma/driver.hpp"
#include "headrace/transport/seam.hpp"

namespace headrace {

/// Reliable connected verbs, on InfiniBand or RoCE: the NIC places the payload. Link with `headrace::rdma`.
struct Rdma {
  static constexpr detail::Capabilities capabilities{
      .name = "rdma", .eager_limit = detail::rdma::eager_limit, .offload = true};

  template <class Sink>
  using Driver = detail::rdma::Driver<Sink>;
};

}  // namespace headrace
