#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/feed/loader/loader_thread.hpp"

namespace headrace::detail::feed {

/// The trainer's half of a loader. It alone knows what has been consumed, and after any error or jump it
/// gives the progress thread a new plan from there, so what was merely prefetched never counts.
class Consumer {
 public:
  Consumer(AnyNode node, const std::vector<std::string>& workers, headrace::feed::LoaderOptions options)
      : share_{options.seed, options.rank, options.world_size, options.pad},
        in_step_{options.order == headrace::feed::Order::repeatable &&
                 options.on_error != headrace::feed::OnError::skip},
        thread_{std::move(node), workers, std::move(options)} {}

  [[nodiscard]] LoaderThread& thread() noexcept { return thread_; }
  [[nodiscard]] std::weak_ptr<Consumer> handle() const noexcept { return self_; }
  [[nodiscard]] std::uint64_t epoch() const noexcept { return cursor_.epoch; }

  [[nodiscard]] std::optional<std::uint64_t> steps(Instant deadline) {
    if (dataset_.batches == 0) dataset_ = thread_.await_dataset(deadline);
    return dataset_.batches != 0 ? std::optional{checked_steps()} : std::nullopt;
  }

  /// It goes on where it is in an epoch that has not been seen to end, and starts any other.
  void enter(std::uint64_t epoch) {
    if (epoch != cursor_.epoch || ended_) move_to({epoch, 0, {}});
    ensure_plan();
  }

  /// True when `take` will not block.
  bool await(Instant deadline) {
    ResultQueue& handover = thread_.handover();
    while (!at_end()) {
      ensure_plan();
      // The plan may turn out to have no steps, of which the thread says nothing.
      const Instant now = std::chrono::steady_clock::now();
      const StepResult* const result = handover.await(
          dataset_.batches != 0 ? deadline : std::min(deadline, now + std::chrono::milliseconds{20}));
      if (result == nullptr) {
        if (std::chrono::steady_clock::now() >= deadline) return false;
        continue;
      }
      if (result->generation == generation_ && !result->skipped) return true;
      if (result->generation == generation_) {
        consume(result->step);
        ++skipped_;
      }
      handover.take();
    }
    handover.stop_waiting();
    return true;
  }

  /// Waits until it knows whether the epoch has another step.
  bool over() {
    await(never);
    if (!at_end()) return false;
    static_cast<void>(checked_steps());
    return ended_ = true;
  }

  /// The next batch's parcel, or none at the end of the epoch.
  BlockRef take() {
    if (over()) return {};
    BlockRef taken = thread_.handover().take();
    const auto& result = static_cast<const StepResult&>(*taken.get());
    if (result.error) {
      planned_ = false;
      std::rethrow_exception(result.error);
    }
    consume(result.step);
    ++batches_;
    bytes_ += result.bytes.size();
    return taken;
  }

  [[nodiscard]] std::string state() {
    learn_dataset();
    return SavedState{dataset_, share_, cursor_}.encode();
  }

  void restore(std::string_view text) {
    const SavedState saved = SavedState::decode(text);
    Cursor cursor = resume_from(saved, share_);
    if (saved.dataset.batches != 0) thread_.require(saved.dataset);
    move_to(std::move(cursor));
  }

  /// Any thread.
  [[nodiscard]] headrace::feed::LoaderStats stats() {
    headrace::feed::LoaderStats stats = thread_.stats();
    stats.batches = batches_;
    stats.bytes = bytes_;
    stats.skipped = skipped_;
    return stats;
  }

 private:
  void consume(std::uint64_t step) {
    cursor_.consume(step);
    cursor_.own |= !in_step_;
  }

  void learn_dataset() {
    if (dataset_.batches == 0) dataset_ = thread_.dataset();
  }

  [[nodiscard]] bool at_end() {
    learn_dataset();
    return dataset_.batches != 0 && cursor_.next >= share_.steps(dataset_.batches);
  }

  [[nodiscard]] std::uint64_t checked_steps() const {
    if (const std::uint64_t steps = share_.steps(dataset_.batches); steps != 0) return steps;
    throw Error{Errc::bad_option, "the dataset has " + std::to_string(dataset_.batches) + " batches for " +
                                      std::to_string(share_.world_size) +
                                      " ranks; use fewer ranks, or LoaderOptions::pad"};
  }

  void move_to(Cursor cursor) noexcept {
    cursor_ = std::move(cursor);
    planned_ = ended_ = false;
    thread_.handover().stop_waiting();
  }

  void ensure_plan() {
    if (planned_) return;
    thread_.plan(++generation_, cursor_);
    planned_ = true;
    // Old parcels count against the prefetch.
    ResultQueue& handover = thread_.handover();
    while (handover.front() != nullptr && handover.front()->generation != generation_) handover.take();
  }

  const Shard share_;
  /// Ranks that have taken as many batches are at the same step.
  const bool in_step_;
  Dataset dataset_;
  Cursor cursor_;
  std::uint64_t generation_ = 0;
  bool planned_ = false;
  /// The trainer has been told that the epoch is over.
  bool ended_ = false;
  std::atomic<std::uint64_t> batches_{0};
  std::atomic<std::uint64_t> bytes_{0};
  std::atomic<std::uint64_t> skipped_{0};
  LoaderThread thread_;
  /// It owns nothing, and tells epochs when this has gone.
  std::shared_ptr<Consumer> self_{this, [](Consumer* /*self*/) {}};
};

}  // namespace headrace::detail::feed
