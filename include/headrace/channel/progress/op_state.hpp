#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "headrace/channel/progress/op.hpp"
#include "headrace/trace/tracer.hpp"

// This file says which transitions an op may make, and draws them in a trace.
namespace headrace::detail {

inline bool is_legal(const Op& op, Op::State next) noexcept {
  using enum Op::State;
  // A closed rail may still hold a write's source, however far its notice has got.
  if (next == draining && op.notice == Op::NoticeState::sending) return !op.settled();
  switch (op.state) {
    case waiting: return next == announced || next == moving || next == ended;
    case announced: return next == granted || next == ended;
    case granted: return next == moving || next == ended;
    case moving:
      // A receive waits again when its message is withdrawn, and a refused IPC offer falls back to chunks.
      // A write waits again as the send of its notice, and a direct transfer that is given up waits to be
      // served.
      if (next == waiting) {
        const bool may_wait =
            op.kind == Op::Kind::recv || op.notice == Op::NoticeState::sending || op.path == Op::Path::direct;
        return may_wait && op.started == 0;
      }
      if (next == granted) return op.ipc == Op::IpcState::offered;
      return next == draining || next == ended;
    case draining: return next == ended;
    case ended: return next == waiting;
  }
  return false;
}

inline std::string_view name_of(Op::Kind kind) noexcept {
  constexpr std::array names{"send",       "recv",  "write", "read", "serve write",
                             "serve read", "flush", "close", "ready"};
  return names[static_cast<std::size_t>(kind)];
}

inline std::string_view name_of(Op::State state) noexcept {
  constexpr std::array names{"waiting", "announced", "granted", "moving", "draining", "ended"};
  return names[static_cast<std::size_t>(state)];
}

/// Begins the span of an op that is filled in, and has yet to be submitted.
[[gnu::noinline, gnu::cold]] inline void trace_start(Tracer& tracer, Op& op, std::string_view peer) noexcept {
  op.track = tracer.new_track();
  const TraceArg to{"peer", peer};
  if (op.kind == Op::Kind::recv) {
    tracer.begin(op.track, "recv",
                 {to, op.filter.any ? TraceArg{"accepts", "any tag"} : TraceArg{"accepts", op.filter.tag}});
  } else if (op.kind == Op::Kind::send) {
    tracer.begin(op.track, "send", {to, {"tag", op.tag}, {"bytes", op.size}});
  } else {
    tracer.begin(op.track, name_of(op.kind), {to, {"bytes", op.size}});
  }
  tracer.begin(op.track, name_of(op.state));
}

/// Call this before the op's state changes. An op that ends must have its `error` by then.
[[gnu::noinline, gnu::cold]] inline void trace_transition(Tracer& tracer, const Op& op,
                                                          Op::State next) noexcept {
  tracer.end(op.track, name_of(op.state));
  if (next != Op::State::ended) return tracer.begin(op.track, name_of(next), {{"transfer", op.id}});
  const std::string result = op.error ? op.error.code().message() : "success";
  if (op.kind == Op::Kind::recv && !op.error) {
    tracer.end(op.track, "recv", {{"result", result}, {"tag", op.tag}, {"bytes", op.size}});
  } else {
    tracer.end(op.track, name_of(op.kind), {{"result", result}});
  }
}

/// Draws a send that was complete when it was posted, and so never had an op.
[[gnu::noinline, gnu::cold]] inline void trace_eager_send(Tracer& tracer, std::string_view peer,
                                                          std::uint64_t tag, std::size_t size) noexcept {
  const TrackId track = tracer.new_track();
  tracer.begin(track, "send", {{"peer", peer}, {"tag", tag}, {"bytes", size}});
  tracer.end(track, "send", {{"result", "success"}});
}

}  // namespace headrace::detail
