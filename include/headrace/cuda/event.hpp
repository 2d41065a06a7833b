#pragma once

#include <algorithm>
#include <forward_list>
#include <string>

#include "headrace/cuda/context.hpp"
#include "headrace/memory/device.hpp"

namespace headrace::detail::cuda {

inline CUevent make_event(const Context& context) {
  CUevent event = nullptr;
  context.run("cannot create a CUDA event",
              [&](const Driver& cu) { return cu.event_create(&event, CU_EVENT_DISABLE_TIMING); });
  return event;
}

/// The legacy stream counts as captured while any blocking stream of its context is.
inline bool is_captured(const Driver& cu, CUstream stream) noexcept {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = cu.stream_capture_status(stream, &status);
  return result == CUDA_SUCCESS ? status != CU_STREAM_CAPTURE_STATUS_NONE
                                : result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

/// Owns an event, which can be recorded again and again within one context.
class Event {
 public:
  explicit Event(const Context& context) : context_{context}, handle_{make_event(context)} {}

  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  ~Event() {
    context_.try_run([&](const Driver& cu) { return cu.event_destroy(handle_); });
  }

  [[nodiscard]] const Context& context() const noexcept { return context_; }

  void record(CUstream stream) {
    require_not_captured(stream);
    context_.run("cannot record a CUDA event",
                 [&](const Driver& cu) { return cu.event_record(handle_, stream); });
  }

  /// Records the work of all the context's streams. The driver must have `context_record`, which spoils any
  /// capture in the context. Only that of a blocking stream can be found beforehand.
  void record_context() {
    require_not_captured(CU_STREAM_LEGACY);
    const CUresult result =
        context_.try_run([&](const Driver& cu) { return cu.context_record(context_.handle(), handle_); });
    if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) throw StreamIsCaptured{};
    context_.driver().check(result, "cannot record a CUDA context's work");
  }

  [[nodiscard]] CUresult query() const noexcept {
    return context_.try_run([&](const Driver& cu) { return cu.event_query(handle_); });
  }

  void wait() const noexcept {
    context_.try_run([&](const Driver& cu) { return cu.event_wait(handle_); });
  }

 private:
  /// An event that is recorded during a capture becomes part of the graph, and can never be asked about.
  void require_not_captured(CUstream stream) const {
    bool captured = false;
    context_.try_run([&](const Driver& cu) {
      captured = is_captured(cu, stream);
      return CUDA_SUCCESS;
    });
    if (captured) throw StreamIsCaptured{};
  }

  Context context_;
  CUevent handle_;
};

class EventFence final : public Fence {
 public:
  explicit EventFence(const Context& context) : event_{context} {}

  EventFence(const EventFence&) = delete;
  EventFence& operator=(const EventFence&) = delete;

  ~EventFence() override {
    if (pending_) event_.wait();
  }

  [[nodiscard]] CUcontext context() const noexcept { return event_.context().handle(); }

  void record(CUstream stream) {
    event_.record(stream);
    pending_ = true;
  }

  void record_context() {
    event_.record_context();
    pending_ = true;
  }

  /// A query that merely fails says nothing of the work, which may still use the memory.
  bool passed() noexcept override {
    if (!pending_) return true;
    const CUresult result = event_.query();
    pending_ = result != CUDA_SUCCESS && !is_fatal(result);
    return !pending_;
  }

 private:
  Event event_;
  bool pending_ = false;
};

/// This fence passes when several contexts have each ended the work that they had.
class ContextsFence final : public Fence {
 public:
  void add(const Context& context) {
    const auto is_its = [&](const EventFence& fence) { return fence.context() == context.handle(); };
    if (std::ranges::none_of(fences_, is_its)) fences_.emplace_front(context).record_context();
  }

  bool passed() noexcept override { return std::ranges::all_of(fences_, &EventFence::passed); }

 private:
  std::forward_list<EventFence> fences_;
};

class EventMark final : public StreamMark {
 public:
  EventMark(const Context& context, CUstream stream) : event_{context} { event_.record(stream); }

  bool is_pending() noexcept override {
    if (result_ == CUDA_ERROR_NOT_READY) result_ = event_.query();
    return result_ == CUDA_ERROR_NOT_READY;
  }

  [[nodiscard]] Failure failure() const override {
    if (result_ == CUDA_SUCCESS) return {};
    return {Errc::gpu_failure, "a CUDA stream that the channel follows has failed: " +
                                   event_.context().driver().describe(result_)};
  }

 private:
  Event event_;
  CUresult result_ = CUDA_ERROR_NOT_READY;
};

}  // namespace headrace::detail::cuda
