#pragma once

#include "headrace/seam/rail.hpp"
#include "headrace/transport/fabric/driver.hpp"

namespace headrace {

struct Fabric;

template <>
struct detail::Backend<Fabric> {
  static constexpr Capabilities capabilities{.name = "fabric", .eager_limit = fabric::eager_limit};

  template <class Sink>
  using Driver = fabric::Driver<Sink>;
};

}  // namespace headrace
