#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "headrace/core/error.hpp"
#include "headrace/core/internals.hpp"

namespace headrace::feed {

/// A batch must be a pure function of its id, so that any worker can make it, and make it again.
struct BatchId {
  std::uint64_t seed = 0;
  std::uint64_t epoch = 0;
  /// The index counts the batches of all ranks.
  std::uint64_t index = 0;

  friend constexpr auto operator<=>(const BatchId&, const BatchId&) noexcept = default;
};

/// A worker's code threw for this batch. The code is `Errc::batch_failed`, and `what()` has the message.
class BatchError : public Error {
 public:
  [[nodiscard]] BatchId id() const noexcept { return id_; }

 private:
  friend detail::Internals;

  BatchError(BatchId id, const std::string& text)
      : Error{Errc::batch_failed, "batch " + std::to_string(id.index) + " of epoch " +
                                      std::to_string(id.epoch) + " failed " + text},
        id_{id} {}

  BatchId id_;
};

}  // namespace headrace::feed
