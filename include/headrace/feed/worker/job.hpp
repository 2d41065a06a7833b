#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "headrace/feed/types/batch_id.hpp"

namespace headrace::detail::feed {

/// A job is one trainer's request for one batch, as the threads that make batches see it.
struct Job {
  std::uint64_t trainer = 0;
  std::uint64_t request = 0;
  headrace::feed::BatchId id{};
  /// The trainer needs a batch with a lower step sooner.
  std::uint64_t step = 0;
  /// The trainer shares memory with this worker, and would read the batch in place.
  bool borrows = false;
  /// It would write there too, and the worker allows that.
  bool writes = false;
  /// An earlier try showed that the batch needs a slot of this size.
  std::size_t min_slot = 0;
  /// The trainer wants to hear that it has started.
  bool report = false;
  /// Only a batch of an open epoch has these. Copies of the job share them.
  std::shared_ptr<const std::vector<std::byte>> arguments{};  // NOLINT(readability-redundant-member-init)
};

}  // namespace headrace::detail::feed
