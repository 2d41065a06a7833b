#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "headrace/core/time.hpp"
#include "headrace/feed/plan/attempt.hpp"

namespace headrace::detail::feed {

/// Sums up what a worker has been asked for and has not delivered.
struct Load {
  std::size_t requests = 0;
  /// This many of the requests are not made yet.
  std::size_t unmade = 0;
  /// Of those, this many are known to be running in time, and this many have run out of time.
  std::size_t running = 0;
  std::size_t overdue = 0;
  Instant oldest_unmade = never;
  Instant oldest_queued = never;
  Instant oldest_fetch = never;
  /// One of the requests is for a batch that must be made alone.
  bool has_suspect = false;

  void add(const Attempt& attempt) noexcept {
    ++requests;
    if (attempt.fetching()) oldest_fetch = std::min(oldest_fetch, attempt.since);
    if (!attempt.unmade()) return;
    ++unmade;
    oldest_unmade = std::min(oldest_unmade, attempt.since);
    if (attempt.queued()) oldest_queued = std::min(oldest_queued, attempt.since);
    if (attempt.running()) ++(attempt.overdue ? overdue : running);
  }
};

/// Estimates how quickly one worker serves this loader, whatever holds it back: its callback, its other
/// trainers or the network.
class Pace {
 public:
  [[nodiscard]] bool measured() const noexcept { return batches_ != 0; }
  [[nodiscard]] Instant last_made() const noexcept { return last_made_; }
  [[nodiscard]] Duration make_time() const noexcept { return make_time_; }
  [[nodiscard]] Duration transfer_time() const noexcept { return transfer_time_; }

  /// The estimate goes stale, because a worker that is passed over may have become faster.
  [[nodiscard]] bool stale(Instant now) const noexcept {
    const Duration batch = make_time_ + transfer_time_;
    // One hiccup must not idle a worker of quick batches for seconds.
    return now - last_made_ > std::max(10 * batch, std::min<Duration>(std::chrono::seconds{2}, 50 * batch));
  }

  void on_made(Instant now, Instant asked, Duration make_time) noexcept {
    // A first batch often pays for opening files and filling caches.
    const bool was_cold = batches_ == 1 && make_time < make_time_;
    const bool restart = !measured() || was_cold || stale(asked);
    update_mean(make_time_, std::clamp<Duration>(make_time, {}, now - asked), restart);
    update_mean(make_interval_, now - std::max(asked, last_made_), restart);
    last_made_ = now;
    ++batches_;
  }

  /// The batch was slow for reasons of its own, so it says nothing of the worker.
  void on_outlier(Instant now) noexcept { last_made_ = now; }

  void on_fetched(Instant now, Instant started) noexcept {
    const bool restart = transfer_time_ == Duration{} || started - last_fetched_ > std::chrono::seconds{2};
    update_mean(transfer_time_, now - std::max(started, last_fetched_), restart);
    last_fetched_ = now;
  }

  /// Says how long one more batch would take.
  [[nodiscard]] Duration forecast(Instant now, const Load& load, std::size_t threads) const noexcept {
    Duration each = std::max(make_interval_, transfer_time_);
    // A worker that is overdue is slower than was thought, perhaps for ever. But one thread that hangs leaves
    // the others working.
    if (load.unmade >= threads)
      each = std::max(each, now - std::min(now, std::max(load.oldest_unmade, last_made_)));
    each = std::max(each, now - std::min(now, std::max(load.oldest_fetch, last_fetched_)));
    return std::max(make_time_ + transfer_time_, each * static_cast<Duration::rep>(load.requests + 1));
  }

 private:
  static void update_mean(Duration& mean, Duration sample, bool restart) noexcept {
    mean = restart ? sample : mean + (sample - mean) / 4;
  }

  std::uint64_t batches_ = 0;
  Duration make_time_{};
  /// This is the time between batches while the worker has work.
  Duration make_interval_{};
  Duration transfer_time_{};
  Instant last_made_;
  Instant last_fetched_;
};

}  // namespace headrace::detail::feed
