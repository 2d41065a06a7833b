#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <system_error>
#include <utility>

#include "headrace/channel/extension.hpp"
#include "headrace/core/assert.hpp"
#include "headrace/feed/worker/pending_batch.hpp"
#include "headrace/trace/tracer.hpp"

namespace headrace::detail::feed {

/// Follows one request at its worker, from the trainer's `Ask` until the trainer is done with the batch. It
/// belongs to the progress thread. It may end in any state, and is then destroyed.
class WorkOrder {
 public:
  enum class State : std::uint8_t {
    /// The job waits in the queue, or a thread is making its batch.
    making,
    /// The trainer has been told that it can fetch the batch.
    offered,
    /// The trainer may also be reading the batch in place.
    lent,
    sending,
  };

  /// `tracer` may be null, and must outlive the order.
  WorkOrder(const Job& job, Tracer* tracer) noexcept : tracer_{tracer} {
    if (tracer_ == nullptr) return;
    track_ = tracer_->new_track();
    tracer_->begin(track_, "order",
                   {{"trainer", job.trainer}, {"epoch", job.id.epoch}, {"index", job.id.index}});
    tracer_->begin(track_, name_of(state_));
  }

  WorkOrder(const WorkOrder&) = delete;
  WorkOrder& operator=(const WorkOrder&) = delete;

  ~WorkOrder() {
    if (tracer_ == nullptr) return;
    tracer_->end(track_, name_of(state_));
    tracer_->end(track_, "order", {{"outcome", outcome_}});
  }

  [[nodiscard]] State state() const noexcept { return state_; }

  [[nodiscard]] const PendingBatch& batch() const noexcept {
    HEADRACE_ASSERT(state_ != State::making, "an order has its batch once that is made");
    return *batch_;
  }

  /// From then on, the memory of an offered batch may go to a job that is waiting.
  [[nodiscard]] Instant expiry() const noexcept { return expiry_; }
  void expire_by(Instant latest) noexcept { expiry_ = std::min(expiry_, latest); }

  /// The trace will say that the order ended so. The text must be a literal.
  void set_outcome(std::string_view outcome) noexcept { outcome_ = outcome; }

  void offer(std::unique_ptr<PendingBatch> batch, bool lent) noexcept {
    batch_ = std::move(batch);
    batch_->reusable = !lent;
    enter(lent ? State::lent : State::offered);
  }

  /// The trainer has said that it no longer reads the batch in place. Only that lets a lent slot be reused.
  void on_returned() noexcept { batch_->reusable = true; }

  void send(Channel& channel) {
    enter(State::sending);
    on_returned();
    send_ = channel.send(Tag{batch_->job.request}, batch_->payload());
  }

  [[nodiscard]] bool send_done() const noexcept {
    HEADRACE_ASSERT(state_ == State::sending, "only an order that is sending has a send");
    return send_.done();
  }

  [[nodiscard]] std::error_code take_send_error() { return take_result(send_).error; }

 private:
  static std::string_view name_of(State state) noexcept {
    return std::array{"making", "offered", "lent", "sending"}[static_cast<std::size_t>(state)];
  }

  void enter(State next) noexcept {
    HEADRACE_ASSERT(next == State::sending ? state_ == State::offered || state_ == State::lent
                                           : state_ == State::making && next != State::making,
                    "an order is made, then offered or lent, and then sent");
    if (tracer_ != nullptr) {
      tracer_->end(track_, name_of(state_));
      tracer_->begin(track_, name_of(next), {{"bytes", batch_->size()}});
    }
    state_ = next;
  }

  State state_ = State::making;
  Tracer* const tracer_;
  TrackId track_ = TrackId::none;
  std::string_view outcome_ = "trainer gone";
  std::unique_ptr<PendingBatch> batch_;
  Instant expiry_ = never;
  /// The send comes after the batch, so that it ends before the batch's memory goes.
  Request send_;
};

}  // namespace headrace::detail::feed
