#pragma once

#include <string_view>

#include "headrace/channel/progress/node_impl.hpp"
#include "headrace/trace/trace_track.hpp"

namespace headrace::detail {

/// Lets the parts of a channel ask for its two deferred passes, and draw on its track of the trace.
///
/// The transmit pass sends whatever is waiting. It is deferred so that a burst shares one doorbell. The
/// control pass acts on news of the set-up sockets, the rails and faults. It is deferred because it may
/// destroy a rail, which must not happen inside that rail's callback.
class ChannelTasks {
 public:
  ChannelTasks(NodeImpl& node, Callback<> transmit, Callback<> control) noexcept
      : node_{node}, transmit_{transmit}, control_{control} {}

  // Each reason is a literal, and appears in the trace.

  void request_transmit(const char* reason) noexcept { request(transmit_, "transmit", reason); }
  void request_control(const char* reason) noexcept { request(control_, "control", reason); }

  void cancel() noexcept {
    transmit_.unlink();
    control_.unlink();
  }

  [[nodiscard]] TraceTrack& trace() noexcept { return trace_; }

 private:
  void request(Task& task, const char* pass, const char* reason) noexcept {
    if (trace_) [[unlikely]] {
      trace_request(task, pass, reason);
    }
    node_.schedule(task);
  }

  /// A run of requests for one reason is drawn once, since waiting for a GPU makes one in every round.
  [[gnu::noinline, gnu::cold]] void trace_request(const Task& task, const char* pass,
                                                  const char* reason) noexcept {
    if (task.linked() || reason == last_reason_) return;
    last_reason_ = reason;
    trace_.instant(pass, {{"reason", reason}});
  }

  NodeImpl& node_;
  TraceTrack trace_;
  Task transmit_;
  Task control_;
  const char* last_reason_ = nullptr;
};

}  // namespace headrace::detail
