#pragma once

#include "headrace/packet/cubic.hpp"
#include "headrace/packet/swift.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/dpdk/driver.hpp"

namespace headrace {

struct Swift;
struct Cubic;
template <class Congestion>
struct BasicDpdk;

namespace detail {

template <class Controller>
struct DpdkBackend {
  static constexpr Capabilities capabilities{
      .name = "dpdk", .eager_limit = packet::eager_limit, .frame_copies = 2};

  template <class Sink>
  using Driver = dpdk::Driver<Sink, Controller>;
};

template <>
struct Backend<BasicDpdk<Swift>> : DpdkBackend<packet::Swift> {};

template <>
struct Backend<BasicDpdk<Cubic>> : DpdkBackend<packet::Cubic> {};

}  // namespace detail
}  // namespace headrace
