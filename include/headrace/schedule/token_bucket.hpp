#pragma once

#include <algorithm>
#include <chrono>

#include "headrace/schedule/estimate.hpp"

namespace headrace::detail {

/// Holds an allowance that grows at a steady rate. It may be overdrawn, so a cost need not be known
/// beforehand.
class TokenBucket {
 public:
  /// Unused allowance is kept for this long, which covers a caller who wakes late.
  static constexpr double depth_seconds = 0.01;

  [[nodiscard]] double rate() const noexcept { return rate_; }

  void set_rate(Instant now, double per_second) noexcept {
    refill(now);
    // A debt run up at a high rate would take for ever to pay at a low one.
    if (per_second < rate_) tokens_ *= per_second / rate_;
    rate_ = per_second;
  }

  void spend(Instant now, double amount) noexcept {
    refill(now);
    tokens_ -= amount;
  }

  /// Limits the debt to what would be paid off in this time.
  void limit_debt(Duration time) noexcept { tokens_ = std::max(tokens_, -rate_ * in_seconds(time)); }

  /// Returns when the bucket is no longer overdrawn.
  [[nodiscard]] Instant available_at() const noexcept {
    if (tokens_ >= 0) return {};
    return rate_ > 0 ? after(updated_, from_seconds(-tokens_ / rate_)) : never;
  }

 private:
  void refill(Instant now) noexcept {
    tokens_ = std::min(tokens_ + rate_ * in_seconds(now - updated_), rate_ * depth_seconds);
    updated_ = now;
  }

  double rate_ = 0;
  double tokens_ = 0;
  Instant updated_;
};

}  // namespace headrace::detail
