#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/feed/types/batch_id.hpp"

namespace headrace::detail::feed {

/// Numbers a position that workers hold one after another, as when one replaces another that died.
using WorkerPlace = std::uint32_t;

/// Numbers a loader's open epochs from 1, since the trainer may give several the same epoch number. An
/// ordinary epoch has 0.
using Opening = std::uint64_t;

/// Holds what the trainer has asked one step of an open epoch to be. Threads share it, so it never changes.
struct BatchRequest {
  Opening opening = 0;
  std::vector<std::byte> arguments;
  /// Only the worker at this place may make the batch, and it makes that place's batches in order.
  std::optional<WorkerPlace> place;
};

using SharedRequest = std::shared_ptr<const BatchRequest>;

/// The key is the step.
using BatchRequests = std::map<std::uint64_t, SharedRequest>;

/// Tells a batch from every other of its loader, which an id alone does only in ordinary epochs.
struct BatchKey {
  headrace::feed::BatchId id;
  Opening opening = 0;

  friend constexpr auto operator<=>(const BatchKey&, const BatchKey&) noexcept = default;
};

}  // namespace headrace::detail::feed
