#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/feed/plan/batch_request.hpp"

namespace headrace::detail::feed {

/// Records what the trainer has requested in an open epoch and has not consumed. It is to such an epoch what
/// a `Cursor` is to an ordinary one: each new plan starts from it.
class OpenEpoch {
 public:
  explicit OpenEpoch(Opening opening) noexcept : opening_{opening} {}

  [[nodiscard]] Opening opening() const noexcept { return opening_; }
  [[nodiscard]] const BatchRequests& unconsumed() const noexcept { return unconsumed_; }

  /// Gives the earliest step that is not consumed, which may have yet to be requested.
  [[nodiscard]] std::uint64_t next() const noexcept {
    return unconsumed_.empty() ? requested_ : unconsumed_.begin()->first;
  }

  /// Says how many more requests would keep this prefetch supplied. Twice as many let it deepen while the
  /// trainer waits.
  [[nodiscard]] std::size_t shortfall(std::size_t prefetch) const noexcept {
    const std::size_t enough = 2 * std::max<std::size_t>(prefetch, 4);
    return enough - std::min(enough, unconsumed_.size());
  }

  /// Gives the step and its request, which are valid until that step is consumed.
  const BatchRequests::value_type& add(std::vector<std::byte> arguments, std::optional<WorkerPlace> place) {
    auto request = std::make_shared<const BatchRequest>(BatchRequest{opening_, std::move(arguments), place});
    const auto added = unconsumed_.emplace_hint(unconsumed_.end(), requested_, std::move(request));
    ++requested_;
    return *added;
  }

  void consume(std::uint64_t step) noexcept {
    HEADRACE_ASSERT(unconsumed_.contains(step), "each request is consumed once");
    unconsumed_.erase(step);
  }

 private:
  Opening opening_;
  std::uint64_t requested_ = 0;
  BatchRequests unconsumed_;
};

}  // namespace headrace::detail::feed
