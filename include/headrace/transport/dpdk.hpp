#pragma once

#include "headrace/packet/cubic.hpp"
#include "headrace/packet/swift.hpp"
#include "headrace/transport/dpdk/driver.hpp"
#include "headrace/transport/seam.hpp"

namespace headrace {

/// Congestion control by delay: it keeps queues short, and rides out stray loss.
struct Swift {
  using Control = detail::packet::Swift;
};

/// Congestion control by loss: it keeps its share of a link beside kernel TCP.
struct Cubic {
  using Control = detail::packet::Cubic;
};

/// UDP from user space, made reliable. `Congestion` is `Swift` or `Cubic`, and the two ends may differ.
/// Link with `headrace::dpdk`.
template <class Congestion>
struct BasicDpdk {
  static constexpr detail::Capabilities capabilities{
      .name = "dpdk", .eager_limit = detail::packet::eager_limit, .frame_copies = 2};

  template <class Sink>
  using Driver = detail::dpdk::Driver<Sink, typename Congestion::Control>;
};

using Dpdk = BasicDpdk<Swift>;

}  // namespace headrace
