#pragma once

#include <memory>
#include <utility>

#include "headrace/channel/impl/rail_sink.hpp"
#include "headrace/channel/progress/any_driver.hpp"
#include "headrace/core/error.hpp"
#include "headrace/seam/name.hpp"
#include "headrace/seam/rail.hpp"

namespace headrace::detail {

/// Joins a back end to the channel. A file that instantiates this compiles the back end and the way in from
/// its rails, but not the rest of the channel. A back end that cannot start gives a slot with the reason.
template <class Name>
TransportSlot open_transport(DriverContext context) {
  using T = Backend<Name>;
  static_assert(Transport<T, RailSink>);
  try {
    auto driver = std::make_unique<DriverOf<typename T::template Driver<RailSink>>>(context);
    return {driver->refine(T::capabilities), std::move(driver), {}};
  } catch (const Error& error) {
    return {T::capabilities, nullptr, Failure{error}};
  }
}

}  // namespace headrace::detail
