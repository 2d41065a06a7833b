#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "headrace/feed/progress/thread_labels.hpp"
#include "headrace/feed/types/batch_id.hpp"
#include "headrace/trace/tracer.hpp"

namespace headrace::detail::feed {

/// Says why the batch that the trainer needs next is not here. With an empty name it says nothing.
struct WaitCause {
  std::string name;
  std::string reason;

  friend bool operator==(const WaitCause&, const WaitCause&) = default;
};

/// Draws a span "wait" on the trainer's row while it blocks, and within that a span named for the cause. Only
/// the progress thread knows the cause, and only the trainer can draw on its own row, so the first publishes
/// it and wakes the second. Each span is written as it begins, so a stall that never ends still shows its
/// cause.
class WaitTrace {
 public:
  explicit WaitTrace(Tracer& tracer) noexcept : tracer_{tracer} {}

  /// Any thread may call this. Gives true if the cause has changed.
  bool publish(WaitCause cause) {
    const std::lock_guard lock{mutex_};
    if (cause == published_) return false;
    published_ = std::move(cause);
    return true;
  }

  /// The trainer calls this each time before it sleeps. Without a batch, it waits to learn the dataset.
  void on_sleep(std::optional<headrace::feed::BatchId> batch) {
    if (batch != awaited_) end_wait();
    if (!waiting_) begin_wait(batch);
    const std::lock_guard lock{mutex_};
    if (shown_ == published_) return;
    end_cause();
    shown_ = published_;
    if (!shown_.name.empty()) tracer_.begin(shown_.name, {{"reason", shown_.reason}});
  }

  /// The trainer calls this whether or not it has slept.
  void end_wait() noexcept {
    if (!waiting_) return;
    end_cause();
    tracer_.end("wait");
    waiting_ = false;
  }

 private:
  void begin_wait(std::optional<headrace::feed::BatchId> batch) {
    labels_.label_once(tracer_, "trainer");
    waiting_ = true;
    awaited_ = batch;
    if (!batch) return tracer_.begin("wait");
    tracer_.begin("wait", {{"epoch", batch->epoch}, {"index", batch->index}});
  }

  void end_cause() noexcept {
    if (!shown_.name.empty()) tracer_.end(shown_.name);
    shown_ = {};
  }

  Tracer& tracer_;
  std::mutex mutex_;
  WaitCause published_;

  // The rest belongs to the trainer.
  ThreadLabels labels_;
  bool waiting_ = false;
  std::optional<headrace::feed::BatchId> awaited_;
  WaitCause shown_;
};

}  // namespace headrace::detail::feed
