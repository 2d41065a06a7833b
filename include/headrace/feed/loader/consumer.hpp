#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/feed/loader/loader_thread.hpp"
#include "headrace/feed/plan/open_epoch.hpp"
#include "headrace/feed/plan/resume.hpp"

namespace headrace::detail::feed {

/// This is the trainer's half of a loader. It alone knows what has been consumed. After any error or jump it
/// gives the progress thread a new plan from there, so a batch that was merely prefetched never counts.
class Consumer {
 public:
  Consumer(AnyNode node, const std::vector<std::string>& workers, headrace::feed::LoaderOptions options)
      : shard_{Shard::of(options)},
        ranks_in_step_{options.order == headrace::feed::Order::repeatable &&
                       options.on_error != headrace::feed::OnError::skip},
        thread_{std::move(node), workers, std::move(options)} {}

  [[nodiscard]] LoaderThread& thread() noexcept { return thread_; }
  [[nodiscard]] std::weak_ptr<Consumer> handle() const noexcept { return self_; }
  [[nodiscard]] std::uint64_t epoch() const noexcept { return cursor_.epoch; }
  [[nodiscard]] Opening opening() const noexcept { return open_ ? open_->opening() : 0; }

  [[nodiscard]] std::optional<std::uint64_t> steps(Instant deadline) {
    if (!dataset_.known()) {
      const TracedWait wait{thread_.wait_trace()};
      dataset_ = thread_.await_dataset(deadline, [&] {
        if (wait) wait->on_sleep(std::nullopt);
      });
    }
    return dataset_.known() ? std::optional{checked_steps()} : std::nullopt;
  }

  /// Goes on where it is in an epoch that has not been seen to end, and starts any other afresh.
  void start_epoch(std::uint64_t epoch) {
    if (epoch != cursor_.epoch || state_ == State::ended || open_) rewind(epoch);
    ensure_plan();
  }

  /// Starts an epoch whose steps are those that the trainer requests.
  void open_epoch(std::uint64_t epoch) {
    rewind(epoch);
    ++last_opening_;
    open_.emplace(last_opening_);
    ensure_plan();
  }

  /// Gives the request's step.
  std::uint64_t request(ConstBytes arguments, std::optional<WorkerPlace> place) {
    if (!open_) throw Error{Errc::invalid_handle, "only an epoch from open_epoch takes requests"};
    if (arguments.size() > max_arguments) {
      throw Error{Errc::out_of_range, "a request's arguments take " + format_size(arguments.size()) +
                                          ", and the limit is " + format_size(max_arguments)};
    }
    ensure_plan();
    // Behind a full prefetch, a request must wait anyway until the trainer takes a batch, which wakes the
    // thread.
    const bool urgent = open_->unconsumed().size() <= thread_.prefetch();
    const auto& [step, request] = open_->add({arguments.begin(), arguments.end()}, place);
    thread_.add_request(step, request, urgent);
    return step;
  }

  [[nodiscard]] std::size_t requests_wanted() const noexcept {
    return open_ ? open_->shortfall(thread_.prefetch()) : 0;
  }

  /// Forgets what has been consumed. The next `start_epoch` with this number gives all of it.
  void rewind(std::uint64_t epoch) noexcept { seek({epoch, 0, {}}); }

  /// Gives true when `take` will not block, and false at the deadline.
  bool await(Instant deadline) {
    ResultQueue& results = thread_.results();
    const TracedWait wait{thread_.wait_trace()};
    while (!at_end()) {
      ensure_plan();
      // The plan may turn out to have no steps, and the thread says nothing of that.
      const Instant now = std::chrono::steady_clock::now();
      const Instant until =
          dataset_.known() || open_ ? deadline : std::min(deadline, now + std::chrono::milliseconds{20});
      const StepResult* const result = results.await(until, [&] {
        if (wait) wait->on_sleep(next_batch());
      });
      if (result == nullptr) {
        if (std::chrono::steady_clock::now() >= deadline) return false;
      } else if (result->generation != generation_) {
        pop("abandoned");
      } else if (result->skipped) {
        consume(result->step);
        ++skipped_;
        pop("skipped");
      } else {
        return true;
      }
    }
    results.stop_waiting();
    return true;
  }

  /// Waits until it knows whether the epoch has another step.
  bool is_over() {
    await(never);
    if (!at_end()) return false;
    if (open_) return true;
    static_cast<void>(checked_steps());
    enter(State::ended);
    return true;
  }

  /// Gives the next batch's `StepResult`, or none at the end of the epoch.
  BlockRef take() {
    if (is_over()) return {};
    const StepResult& result = *thread_.results().front();
    BlockRef taken = pop(result.error ? "failed" : "consumed");
    if (result.error) {
      enter(State::unplanned);
      throw_error_of(result);
    }
    consume(result.step);
    thread_.results().count_wait();
    ++batches_;
    bytes_ += result.bytes.size();
    return taken;
  }

  [[nodiscard]] std::string save() {
    if (open_)
      throw Error{Errc::bad_state, "an open epoch has no state, since only the trainer knows its requests"};
    // Version 1 can hold the end of an epoch, however that was shared out.
    const bool drops_remainder = at_end() && cursor_.remainder != Remainder{} && !shard_.uneven;
    const Cursor cursor = drops_remainder ? end_of_epoch(cursor_.epoch, shard_, dataset_.batches) : cursor_;
    return SavedState{dataset_, shard_, cursor}.encode();
  }

  void restore(std::string_view text) {
    const SavedState saved = SavedState::decode(text);
    resume(saved.dataset, resume_from(saved, shard_));
  }

  void restore_all(const std::vector<std::string>& texts) {
    std::vector<SavedState> states;
    states.reserve(texts.size());
    for (const std::string& text : texts) states.push_back(SavedState::decode(text));
    states = one_for_each_rank(std::move(states));
    resume(states.front().dataset, resume_from_all(states, shard_));
  }

  /// Any thread may call this.
  [[nodiscard]] headrace::feed::LoaderStats stats() {
    headrace::feed::LoaderStats stats = thread_.stats();
    stats.batches = batches_;
    stats.bytes = bytes_;
    stats.skipped = skipped_;
    return stats;
  }

 private:
  enum class State : std::uint8_t {
    /// The progress thread has no plan that starts from the cursor.
    unplanned,
    planned,
    /// The trainer has been told that the epoch is over.
    ended,
  };

  struct EndWait {
    void operator()(WaitTrace* trace) const noexcept { trace->end_wait(); }
  };

  /// Ends the trace's "wait" with its scope. It is null unless the node is traced.
  using TracedWait = std::unique_ptr<WaitTrace, EndWait>;

  void enter(State next) noexcept {
    HEADRACE_ASSERT(next != State::planned || state_ == State::unplanned,
                    "a plan is made only when there is none");
    state_ = next;
  }

  /// `outcome` is for the trace.
  BlockRef pop(std::string_view outcome) {
    ResultQueue& results = thread_.results();
    if (Tracer* const tracer = thread_.tracer()) BatchTrace::finish(*tracer, *results.front(), outcome);
    return results.pop();
  }

  /// Names the earliest batch that is not consumed. Padding cannot wrap its index until the dataset is known.
  [[nodiscard]] headrace::feed::BatchId next_batch() const noexcept {
    if (open_) return {shard_.seed, cursor_.epoch, open_->next()};
    const std::uint64_t batches =
        dataset_.known() ? dataset_.batches : std::numeric_limits<std::uint64_t>::max();
    return {shard_.seed, cursor_.epoch, shard_.index(cursor_.next, batches, cursor_.remainder)};
  }

  void consume(std::uint64_t step) {
    if (open_) return open_->consume(step);
    HEADRACE_ASSERT(step >= cursor_.next && !cursor_.ahead.contains(step), "each step is consumed once");
    cursor_.consume(step);
    cursor_.rank_specific |= !ranks_in_step_;
  }

  /// A request whose batch has failed is consumed, so that the trainer can go on. It may request it anew.
  [[noreturn]] void throw_error_of(const StepResult& result) {
    try {
      std::rethrow_exception(result.error);
    } catch (const headrace::feed::BatchError&) {
      if (open_) consume(result.step);
      throw;
    }
  }

  void learn_dataset() {
    if (!dataset_.known()) dataset_ = thread_.dataset();
  }

  [[nodiscard]] bool at_end() {
    if (open_) return open_->unconsumed().empty();
    learn_dataset();
    return dataset_.known() && cursor_.next >= shard_.steps(dataset_.batches, cursor_.remainder);
  }

  [[nodiscard]] std::uint64_t checked_steps() const {
    if (const std::uint64_t steps = shard_.steps(dataset_.batches); steps != 0 || shard_.uneven) return steps;
    throw Error{Errc::bad_option, "the dataset has " + std::to_string(dataset_.batches) + " batches for " +
                                      std::to_string(shard_.world_size) +
                                      " ranks; use fewer ranks, or LoaderOptions::pad or uneven"};
  }

  void resume(Dataset dataset, Cursor cursor) {
    if (dataset.known()) thread_.require(dataset);
    seek(std::move(cursor));
  }

  void seek(Cursor cursor) noexcept {
    cursor_ = std::move(cursor);
    open_.reset();
    enter(State::unplanned);
    thread_.results().stop_waiting();
  }

  void ensure_plan() {
    if (state_ != State::unplanned) return;
    ++generation_;
    if (open_) {
      thread_.start_open_plan(generation_, cursor_.epoch, *open_);
    } else {
      thread_.start_plan(generation_, cursor_);
    }
    enter(State::planned);
    // Old results count against the prefetch.
    ResultQueue& results = thread_.results();
    while (results.front() != nullptr && results.front()->generation != generation_) pop("abandoned");
  }

  const Shard shard_;
  /// Ranks that have taken as many batches are at the same step.
  const bool ranks_in_step_;
  Dataset dataset_;
  Cursor cursor_;
  /// This is set while the epoch is one that the trainer fills with requests. The cursor then gives only its
  /// number.
  std::optional<OpenEpoch> open_;
  Opening last_opening_ = 0;
  std::uint64_t generation_ = 0;
  State state_ = State::unplanned;
  std::atomic<std::uint64_t> batches_{0};
  std::atomic<std::uint64_t> bytes_{0};
  std::atomic<std::uint64_t> skipped_{0};
  LoaderThread thread_;
  /// This owns nothing. It tells epochs when the consumer has gone.
  std::shared_ptr<Consumer> self_{this, [](Consumer* /*self*/) {}};
};

}  // namespace headrace::detail::feed
