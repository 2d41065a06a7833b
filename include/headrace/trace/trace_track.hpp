#pragma once

#include <string_view>

#include "headrace/trace/tracer.hpp"

namespace headrace::detail {

/// Draws the life of one object in a trace: a span, and inside it one phase at a time. Until it is opened
/// with a tracer, and after it is closed, its calls do nothing. Names must be literals. One thread uses it at
/// a time.
class TraceTrack {
 public:
  explicit operator bool() const noexcept { return tracer_ != nullptr; }

  /// The tracer may be null. Otherwise it must live until `close`.
  void open(Tracer* tracer, std::string_view name, TraceArgs args = {}) noexcept {
    if (tracer == nullptr) return;
    tracer_ = tracer;
    id_ = tracer->new_track();
    name_ = name;
    tracer->begin(id_, name, args);
  }

  /// Ends the present phase, and begins this one.
  void enter(std::string_view phase, TraceArgs args = {}) noexcept {
    if (tracer_ == nullptr) return;
    end_phase();
    phase_ = phase;
    tracer_->begin(id_, phase, args);
  }

  void instant(std::string_view name, TraceArgs args = {}) noexcept {
    if (tracer_ != nullptr) tracer_->instant(id_, name, args);
  }

  void close(TraceArgs args = {}) noexcept {
    if (tracer_ == nullptr) return;
    end_phase();
    tracer_->end(id_, name_, args);
    tracer_ = nullptr;
  }

 private:
  void end_phase() noexcept {
    if (!phase_.empty()) tracer_->end(id_, phase_);
    phase_ = {};
  }

  Tracer* tracer_ = nullptr;
  TrackId id_ = TrackId::none;
  std::string_view name_;
  std::string_view phase_;
};

}  // namespace headrace::detail
