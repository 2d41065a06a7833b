#pragma once

#include <pybind11/pybind11.h>

#include <chrono>

#include "errors.hpp"
#include "headrace/feed/stats.hpp"

namespace binding {

inline double seconds(std::chrono::nanoseconds time) { return std::chrono::duration<double>{time}.count(); }

inline py::tuple to_python(const headrace::feed::Percentiles& times) {
  return py::make_tuple(seconds(times.p50), seconds(times.p90), seconds(times.p99));
}

inline py::tuple to_python(const headrace::feed::AwaitedBatch& awaited) {
  return py::make_tuple(to_python(awaited.id), awaited.worker, seconds(awaited.age));
}

inline py::dict to_python(const headrace::feed::WorkerStats& stats) {
  py::dict fields;
  fields["address"] = stats.address;
  fields["state"] = name_of(stats.state);
  fields["reason"] = lenient_text(stats.reason);
  fields["transport"] = stats.transport;
  fields["threads"] = stats.threads;
  fields["batches"] = stats.batches;
  fields["bytes"] = stats.bytes;
  fields["batches_per_second"] = stats.batches_per_second;
  fields["make_seconds"] = seconds(stats.make_time);
  fields["transfer_seconds"] = seconds(stats.transfer_time);
  fields["losses"] = stats.losses;
  fields["busy_seconds"] = seconds(stats.busy_time);
  fields["bytes_lent"] = stats.bytes_lent;
  fields["hung"] = stats.hung;
  return fields;
}

inline py::dict to_python(const headrace::feed::LoaderStats& stats) {
  py::list workers;
  for (const headrace::feed::WorkerStats& worker : stats.workers) workers.append(to_python(worker));
  py::dict fields;
  fields["batches"] = stats.batches;
  fields["bytes"] = stats.bytes;
  fields["skipped"] = stats.skipped;
  fields["asked_again"] = stats.asked_again;
  fields["late_copies"] = stats.late_copies;
  fields["failures"] = stats.failures;
  fields["last_failure"] = lenient_text(stats.last_failure);
  fields["stall_seconds"] = seconds(stats.stall_time);
  fields["stall_fraction"] = stats.stall_fraction;
  fields["bottleneck"] = name_of(stats.bottleneck);
  fields["queue_depth"] = stats.queue_depth;
  fields["prefetch"] = stats.prefetch;
  fields["memory_used"] = stats.memory_used;
  fields["memory_cap"] = stats.memory_cap;
  fields["workers"] = workers;
  fields["awaited"] = stats.awaited ? py::object{to_python(*stats.awaited)} : py::none();
  fields["wait_seconds"] = to_python(stats.wait_time);
  fields["make_seconds"] = to_python(stats.make_time);
  return fields;
}

}  // namespace binding
