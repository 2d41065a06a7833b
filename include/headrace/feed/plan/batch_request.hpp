#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace headrace::detail::feed {

/// Numbers a position that workers hold one after another, as when one replaces another that died.
using WorkerPlace = std::uint32_t;

/// Holds what the trainer has asked one step of an open epoch to be. Threads share it, so it never changes.
struct BatchRequest {
  std::vector<std::byte> arguments;
  /// Only the worker at this place may make the batch, and it makes that place's batches in order.
  std::optional<WorkerPlace> place;
};

using SharedRequest = std::shared_ptr<const BatchRequest>;

/// The key is the step.
using BatchRequests = std::map<std::uint64_t, SharedRequest>;

}  // namespace headrace::detail::feed
