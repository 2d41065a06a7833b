#pragma once

#include <cstdint>
#include <mutex>
#include <utility>

#include "headrace/feed/plan/batch_request.hpp"

namespace headrace::detail::feed {

/// Passes an open epoch's requests from the trainer to the progress thread. Its lock is never held for long,
/// so the trainer does not wait for the thread's round.
class RequestQueue {
 public:
  void add(std::uint64_t step, SharedRequest request) {
    const std::lock_guard lock{mutex_};
    requests_.emplace_hint(requests_.end(), step, std::move(request));
  }

  [[nodiscard]] BatchRequests take() {
    const std::lock_guard lock{mutex_};
    return std::exchange(requests_, {});
  }

  void clear() { static_cast<void>(take()); }

 private:
  std::mutex mutex_;
  BatchRequests requests_;
};

}  // namespace headrace::detail::feed
