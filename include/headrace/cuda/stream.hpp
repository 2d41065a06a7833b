#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "headrace/core/fifo.hpp"
#include "headrace/cuda/copy_batcher.hpp"
#include "headrace/cuda/event.hpp"

namespace headrace::detail::cuda {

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

  void start_batch(std::span<const Copy> copies) override {
    if (free_events_.empty()) make_events();
    context_.run("cannot copy CUDA memory", [&](const Driver& cu) {
      const CUresult queued = batcher_.queue(copies, handle_);
      return queued == CUDA_SUCCESS ? cu.event_record(free_events_.back(), handle_) : queued;
    });
    marks_.push(free_events_.back());
    free_events_.pop_back();
  }

  bool take_batch() override {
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

  [[nodiscard]] std::string_view why_unbatched() const noexcept override { return batcher_.why_unbatched(); }

 private:
  static constexpr const char* copy_failed = "a copy of CUDA memory failed";

  /// Makes several at once, or a warm stream would still allocate whenever it ran a little deeper than
  /// before.
  void make_events() {
    while (free_events_.size() < 8) free_events_.push_back(make_event(context_));
  }

  Context context_;
  CUstream handle_ = nullptr;
  CopyBatcher batcher_{context_.driver()};
  /// Each running batch has an event behind it.
  Fifo<CUevent> marks_;
  std::vector<CUevent> free_events_;
};

}  // namespace headrace::detail::cuda
