#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <utility>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"
#include "headrace/core/time.hpp"
#include "headrace/feed/plan/dataset.hpp"

namespace headrace::detail::feed {

/// A worker says that it serves this.
struct ServedDataset {
  std::string name;
  Dataset id;
};

/// Chooses the dataset that a loader reads, and says why a worker of any other is refused. The choice is
/// final. It does no I/O and reads no clock.
class DatasetVote {
 public:
  /// Unless `required_name` is empty, only workers that serve that name have a vote.
  explicit DatasetVote(std::string required_name) noexcept : required_name_{std::move(required_name)} {}

  /// The dataset is unknown until it has been chosen.
  [[nodiscard]] Dataset chosen() const noexcept { return chosen_; }

  /// Chooses the dataset of a saved state. Throws if another is chosen or required already.
  void require(Dataset saved) {
    const bool named_otherwise = !required_name_.empty() && fingerprint(required_name_) != saved.name_hash;
    if (named_otherwise || (chosen_.known() && chosen_ != saved)) {
      throw Error{Errc::dataset_mismatch, "the state was saved from another dataset, of " +
                                              std::to_string(saved.batches) + " batches, than this loader's"};
    }
    chosen_ = saved;
  }

  /// Counts the workers that have answered so far. The vote stays open a moment for the rest, so that the
  /// choice does not depend on which is quickest.
  void count(std::span<const ServedDataset* const> votes, bool all_tried, Instant now) {
    if (chosen_.known()) return;
    std::map<Dataset, std::size_t> counts;
    Dataset leader;
    std::size_t most = 0;
    for (const ServedDataset* const vote : votes) {
      if (!objection(*vote).empty()) continue;
      const std::size_t count = ++counts[vote->id];
      if (count <= most) continue;
      most = count;
      leader = vote->id;
    }
    first_vote_ = most == 0 ? never : std::min(first_vote_, now);
    if (most != 0 && (all_tried || now - first_vote_ > longest_wait)) chosen_ = leader;
  }

  /// Says why a worker of this dataset is refused. The text is empty if it is not.
  [[nodiscard]] std::string objection(const ServedDataset& served) const {
    const auto serves = [&] {
      return "it serves the dataset " + in_quotes(served.name) + " of " + std::to_string(served.id.batches) +
             " batches, not ";
    };
    if (!required_name_.empty() && served.name != required_name_) return serves() + in_quotes(required_name_);
    if (!chosen_.known() || served.id == chosen_) return "";
    const bool name_known = fingerprint(admitted_name_) == chosen_.name_hash;
    return serves() + (name_known ? in_quotes(admitted_name_) : "this run's") + " of " +
           std::to_string(chosen_.batches);
  }

  /// A saved state holds only a hash, so objections take the name from a worker that was admitted.
  void on_admitted(const ServedDataset& served) { admitted_name_ = served.name; }

 private:
  static constexpr Duration longest_wait = std::chrono::milliseconds{500};

  const std::string required_name_;
  Dataset chosen_;
  std::string admitted_name_;
  Instant first_vote_ = never;
};

}  // namespace headrace::detail::feed
