#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <cstddef>

#include "errors.hpp"
#include "headrace/core/stats.hpp"
#include "stats.hpp"

namespace binding::engine {

inline py::str reason_of(const headrace::ChannelStats& stats) {
  return in_python_terms(lenient_text(stats.reason));
}

inline py::dict to_python(const headrace::RailStats& stats) {
  constexpr std::array states{"active", "standby", "probing", "down"};
  py::dict fields;
  fields["transport"] = stats.transport;
  fields["address"] = stats.address;
  fields["detail"] = lenient_text(stats.detail);
  fields["bytes_sent"] = stats.bytes_sent;
  fields["bytes_received"] = stats.bytes_received;
  fields["state"] = states.at(static_cast<std::size_t>(stats.state));
  fields["rate"] = stats.rate;
  fields["delay_seconds"] = seconds(stats.delay);
  fields["failovers"] = stats.failovers;
  return fields;
}

inline py::dict to_python(const headrace::GpuRouteStats& stats) {
  constexpr std::array routes{"dma_buf", "peer_memory", "ipc", "staged"};
  py::dict fields;
  fields["route"] = routes.at(static_cast<std::size_t>(stats.route));
  fields["reason"] = lenient_text(stats.reason);
  fields["bytes_sent"] = stats.bytes_sent;
  fields["bytes_received"] = stats.bytes_received;
  return fields;
}

inline py::dict to_python(const headrace::Fallback& fallback) {
  py::dict fields;
  fields["what"] = lenient_text(fallback.what);
  fields["reason"] = lenient_text(fallback.reason);
  return fields;
}

inline py::dict to_python(const headrace::ChannelStats& stats) {
  constexpr std::array states{"connecting", "open", "closing", "closed", "failed"};
  const auto list_of = [](const auto& items) {
    py::list list;
    for (const auto& item : items) list.append(to_python(item));
    return list;
  };
  py::dict fields;
  fields["peer"] = stats.peer;
  fields["state"] = states.at(static_cast<std::size_t>(stats.state));
  fields["reason"] = reason_of(stats);
  fields["messages_sent"] = stats.messages_sent;
  fields["messages_received"] = stats.messages_received;
  fields["bytes_sent"] = stats.bytes_sent;
  fields["bytes_received"] = stats.bytes_received;
  fields["bytes_copied"] = stats.bytes_copied;
  fields["bytes_staged"] = stats.bytes_staged;
  fields["rails"] = list_of(stats.rails);
  fields["gpu_routes"] = list_of(stats.gpu_routes);
  fields["fallbacks"] = list_of(stats.fallbacks);
  return fields;
}

}  // namespace binding::engine
