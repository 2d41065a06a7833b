#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/feed/plan/cursor.hpp"
#include "headrace/feed/plan/step.hpp"

namespace headrace::detail::feed {

/// Holds the steps that a loader is working on. It slides over the epoch as the trainer consumes, and on into
/// the next epoch, whose steps are guesses until a plan asks for them. A step's key is its position, which is
/// its number in the epoch unless the window has run on from an earlier one.
class StepWindow {
 public:
  using Steps = std::map<std::uint64_t, Step>;

  explicit StepWindow(const Shard& shard) noexcept : shard_{shard} {}

  [[nodiscard]] Steps& steps() noexcept { return steps_; }
  [[nodiscard]] const Steps& steps() const noexcept { return steps_; }
  /// The window is active while its plan has steps left to deliver.
  [[nodiscard]] bool active() const noexcept { return state_ == State::active; }
  [[nodiscard]] bool is_open() const noexcept { return requests_.has_value(); }
  /// This numbers the plan, for the trainer.
  [[nodiscard]] std::uint64_t generation() const noexcept { return generation_; }
  /// This changes whenever the steps are thrown away, after which their positions mean other batches.
  [[nodiscard]] std::uint64_t run() const noexcept { return run_; }
  [[nodiscard]] std::uint64_t epoch() const noexcept { return start_.epoch; }
  /// The steps from this position on are guesses.
  [[nodiscard]] std::uint64_t end() const noexcept { return end_; }
  [[nodiscard]] bool is_guess(std::uint64_t position) const noexcept { return position >= end_; }
  [[nodiscard]] std::uint64_t number_of(std::uint64_t position) const noexcept { return position - origin_; }

  /// Gives the plan's earliest step that is not delivered, or null.
  [[nodiscard]] const Steps::value_type* head() const noexcept {
    return steps_.empty() || is_guess(steps_.begin()->first) ? nullptr : &*steps_.begin();
  }

  [[nodiscard]] std::optional<WorkerPlace> head_place() const noexcept {
    const auto* const first = head();
    return first != nullptr ? first->second.place() : std::nullopt;
  }

  /// Gives null if the step is of an earlier run, or has its outcome.
  [[nodiscard]] Step* find_pending(std::uint64_t run, std::uint64_t position) noexcept {
    return is_pending(run, position) ? &steps_.find(position)->second : nullptr;
  }

  [[nodiscard]] bool is_pending(std::uint64_t run, std::uint64_t position) const noexcept {
    const auto found = steps_.find(position);
    return run == run_ && found != steps_.end() && found->second.pending();
  }

  /// Says whether a plan from there begins with the steps that have been guessed.
  [[nodiscard]] bool has_guessed(const Cursor& from) const noexcept {
    return state_ != State::stopped && !is_open() && !guesses_stale_ && head() == nullptr && next_ >= end_ &&
           from.epoch == guessed_epoch() && from.next == 0 && from.ahead.empty() &&
           from.remainder == Remainder{};
  }

  /// If there are guesses, no plan will take them.
  void invalidate_guesses() noexcept { guesses_stale_ |= next_ > end_; }

  /// It keeps its steps if it has guessed them. Otherwise it must have been stopped.
  void start(std::uint64_t generation, Cursor from) noexcept {
    HEADRACE_ASSERT(generation > generation_, "each plan has a new generation");
    const bool guessed = has_guessed(from);
    HEADRACE_ASSERT(guessed || state_ == State::stopped, "a plan starts only when the last one has stopped");
    origin_ = guessed ? end_ : 0;
    if (!guessed) next_ = from.next;
    guessed_right_ = guessed;
    guesses_stale_ = false;
    generation_ = generation;
    start_ = std::move(from);
    end_ = unknown;
    requests_.reset();
    state_ = State::active;
  }

  /// Makes the plan that has just started an open epoch. Its steps are those that are requested, and none
  /// is guessed.
  void open(BatchRequests requests) noexcept { requests_ = std::move(requests); }

  /// A plan that has stopped ignores this, since the next one brings all the requests again.
  void add_request(std::uint64_t step, SharedRequest request) {
    HEADRACE_ASSERT(is_open(), "only an open epoch takes requests");
    if (state_ == State::stopped || !requests_) return;
    requests_->emplace_hint(requests_->end(), step, std::move(request));
    state_ = State::active;
  }

  void stop() noexcept {
    steps_.clear();
    ++run_;
    state_ = State::stopped;
  }

  struct Room {
    /// The window may hold this many steps,
    std::size_t steps = 0;
    /// and this many of them may be pending.
    std::size_t pending = 0;
  };

  /// Adds steps while there is room. The dataset has `batches`, or 0 if that is unknown. It guesses only as
  /// far as `is_safe` allows, which is given the batch of the present epoch that has the same index.
  template <class IsSafe>
  void fill(std::uint64_t batches, Room room, Instant now, IsSafe is_safe) {
    if (state_ == State::stopped) return;
    if (requests_) return fill_from(*requests_, room, now);
    if (batches == 0) return;
    end_ = origin_ + shard_.steps(batches, start_.remainder);
    // The trainer may have no further epoch, so little is staked on the first guess.
    const std::uint64_t last =
        end_ + std::min<std::uint64_t>(shard_.steps(batches), guessed_right_ ? room.steps : room.pending);
    std::size_t pending = count_pending();
    for (; next_ < last && steps_.size() < room.steps && pending < room.pending; ++next_) {
      if (!steps_.empty() && next_ - steps_.begin()->first >= Cursor::max_ahead) break;
      if (!is_guess(next_) && start_.ahead.contains(number_of(next_))) continue;
      const headrace::feed::BatchId batch = batch_at(next_, batches);
      if (is_guess(next_) && !is_safe(headrace::feed::BatchId{batch.seed, epoch(), batch.index})) break;
      Step& step = steps_[next_];
      step.batch = batch;
      step.wanted_since = now;
      ++pending;
    }
    if (next_ >= end_ && head() == nullptr) state_ = State::delivered;
  }

 private:
  enum class State : std::uint8_t { stopped, active, delivered };

  /// No step is added once their arguments take this much, which keeps a loader within the limits of its
  /// connections and its workers, whatever its prefetch.
  static constexpr std::size_t max_argument_bytes = 128 * mib;
  static constexpr std::uint64_t unknown = std::numeric_limits<std::uint64_t>::max();

  [[nodiscard]] std::size_t count_pending() const noexcept {
    return static_cast<std::size_t>(
        std::ranges::count_if(steps_, [](const auto& entry) { return entry.second.pending(); }));
  }

  void fill_from(BatchRequests& requests, Room room, Instant now) {
    std::size_t pending = count_pending();
    std::size_t bytes = 0;
    for (const auto& [position, step] : steps_) bytes += step.wanted->arguments.size();
    while (!requests.empty() && steps_.size() < room.steps && pending < room.pending &&
           bytes < max_argument_bytes) {
      const auto request = requests.extract(requests.begin());
      Step& step = steps_[request.key()];
      step.batch = {shard_.seed, epoch(), request.key()};
      step.wanted = std::move(request.mapped());
      step.wanted_since = now;
      ++pending;
      bytes += step.wanted->arguments.size();
    }
    if (requests.empty() && steps_.empty()) state_ = State::delivered;
  }

  [[nodiscard]] std::uint64_t guessed_epoch() const noexcept { return start_.epoch + 1; }

  [[nodiscard]] headrace::feed::BatchId batch_at(std::uint64_t position,
                                                 std::uint64_t batches) const noexcept {
    if (is_guess(position)) return {shard_.seed, guessed_epoch(), shard_.index(position - end_, batches)};
    return {shard_.seed, epoch(), shard_.index(number_of(position), batches, start_.remainder)};
  }

  const Shard shard_;
  State state_ = State::stopped;
  std::uint64_t generation_ = 0;
  std::uint64_t run_ = 0;
  Cursor start_;
  /// These are the positions of the epoch's first step, of the next to be added, and of the next epoch's
  /// first.
  std::uint64_t origin_ = 0;
  std::uint64_t next_ = 0;
  std::uint64_t end_ = unknown;
  /// The present plan is the one that was guessed.
  bool guessed_right_ = false;
  bool guesses_stale_ = false;
  Steps steps_;
  /// An open epoch has this, which holds the requests that have yet to become steps.
  std::optional<BatchRequests> requests_;
};

}  // namespace headrace::detail::feed
