#pragma once

#include <algorithm>
#include <cstddef>
#include <forward_list>
#include <vector>

#include "headrace/core/fifo.hpp"
#include "headrace/cuda/context.hpp"
#include "headrace/memory/device.hpp"

namespace headrace::detail::cuda {

inline CUevent make_event(const Context& context) {
  CUevent event = nullptr;
  context.run("cannot create a CUDA event",
              [&](const Driver& cu) { return cu.event_create(&event, CU_EVENT_DISABLE_TIMING); });
  return event;
}

/// Owns a stream of the library's, which neither waits for the default stream nor holds it up.
class Stream final : public CopyStream {
 public:
  explicit Stream(const Context& context) : context_{context} {
    context_.run("cannot create a CUDA stream",
                 [&](const Driver& cu) { return cu.stream_create(&handle_, CU_STREAM_NON_BLOCKING); });
  }

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  ~Stream() override {
    context_.try_run([&](const Driver& cu) {
      cu.stream_wait(handle_);
      while (!marks_.empty()) cu.event_destroy(marks_.pop());
      for (CUevent event : free_events_) cu.event_destroy(event);
      return cu.stream_destroy(handle_);
    });
  }

  [[nodiscard]] CUstream handle() const noexcept { return handle_; }

  void copy(std::byte* to, const std::byte* from, std::size_t size) override {
    context_.run("cannot copy CUDA memory",
                 [&](const Driver& cu) { return cu.copy_async(address(to), address(from), size, handle_); });
  }

  void mark() override {
    if (free_events_.empty()) make_events();
    context_.run("cannot record a CUDA event",
                 [&](const Driver& cu) { return cu.event_record(free_events_.back(), handle_); });
    marks_.push(free_events_.back());
    free_events_.pop_back();
  }

  bool take_mark() override {
    const CUresult result =
        context_.try_run([&](const Driver& cu) { return cu.event_query(marks_.front()); });
    if (result == CUDA_ERROR_NOT_READY) return false;
    context_.driver().check(result, copy_failed);
    free_events_.push_back(marks_.pop());
    return true;
  }

  void wait() override {
    context_.run(copy_failed, [&](const Driver& cu) { return cu.stream_wait(handle_); });
  }

 private:
  static constexpr const char* copy_failed = "a copy of CUDA memory failed";

  /// Makes several at once, or a warm stream would still allocate whenever it ran a little deeper than
  /// before.
  void make_events() {
    while (free_events_.size() < 8) free_events_.push_back(make_event(context_));
  }

  Context context_;
  CUstream handle_ = nullptr;
  Fifo<CUevent> marks_;
  std::vector<CUevent> free_events_;
};

/// This fence can be recorded again and again within one context.
class Event final : public Fence {
 public:
  explicit Event(const Context& context) : context_{context}, handle_{make_event(context)} {}

  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  ~Event() override {
    context_.try_run([&](const Driver& cu) {
      if (pending_) cu.event_wait(handle_);
      return cu.event_destroy(handle_);
    });
  }

  [[nodiscard]] CUcontext context() const noexcept { return context_.handle(); }

  void record(CUstream stream) {
    context_.run("cannot record a CUDA event",
                 [&](const Driver& cu) { return cu.event_record(handle_, stream); });
    pending_ = true;
  }

  /// Records the work of all the context's streams. The driver must have `context_record`.
  void record_context() {
    context_.run("cannot record a CUDA context's work",
                 [&](const Driver& cu) { return cu.context_record(context_.handle(), handle_); });
    pending_ = true;
  }

  /// After an error, the context runs nothing more.
  bool passed() noexcept override {
    const auto query = [&](const Driver& cu) { return cu.event_query(handle_); };
    pending_ = pending_ && context_.try_run(query) == CUDA_ERROR_NOT_READY;
    return !pending_;
  }

 private:
  Context context_;
  CUevent handle_;
  bool pending_ = false;
};

/// This fence passes when several contexts have each ended the work that they had.
class ContextsFence final : public Fence {
 public:
  void add(const Context& context) {
    const auto is_its = [&](const Event& event) { return event.context() == context.handle(); };
    if (std::ranges::none_of(events_, is_its)) events_.emplace_front(context).record_context();
  }

  bool passed() noexcept override { return std::ranges::all_of(events_, &Event::passed); }

 private:
  std::forward_list<Event> events_;
};

}  // namespace headrace::detail::cuda
