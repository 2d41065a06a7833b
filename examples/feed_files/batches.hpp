// What a worker puts in a batch, and what the trainer does with it. Neither names a transport.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <headrace/feed.hpp>

#include "dataset.hpp"

namespace feed_files {

namespace hr = headrace;

inline constexpr std::size_t batch_samples = 16;

inline std::uint64_t batch_count(const Dataset& dataset) {
  return (dataset.samples.size() + batch_samples - 1) / batch_samples;
}

/// A batch depends on nothing but its id, so any worker can make one that a dead worker owed.
inline void make_batch(const Dataset& dataset, hr::feed::BatchId id, hr::feed::BatchWriter& out) {
  const hr::feed::Permutation order{dataset.samples.size(), id};
  const std::uint64_t first = id.index * batch_samples;
  const std::size_t count = std::min(batch_samples, order.size() - first);
  const std::span ids = out.add<std::uint64_t>("id", {count});

  thread_local std::vector<std::uint8_t> room(batch_samples * largest_sample);
  std::vector<std::size_t> offsets{0};
  for (std::size_t row = 0; row < count; ++row) {
    ids[row] = order[first + row];
    const std::size_t size = dataset.read(ids[row], std::span{room}.subspan(offsets.back())).size();
    offsets.push_back(offsets.back() + size);
  }
  out.add_jagged("content", std::span{room}.first(offsets.back()), offsets);
}

/// Stands in for one epoch of training. It throws unless each sample comes once, and equals the disk's.
class Checker {
 public:
  explicit Checker(const Dataset& dataset) : dataset_{&dataset}, seen_(dataset.samples.size()) {}

  void step(const hr::feed::Batch& batch) {
    const std::span ids = batch["id"].as<std::uint64_t>();
    const hr::feed::Jagged content = batch.jagged("content");
    for (std::size_t row = 0; row < ids.size(); ++row) {
      const std::uint64_t id = ids[row];
      const std::span sample = content.row<std::uint8_t>(row);
      if (!std::ranges::equal(sample, dataset_->read(id, on_disk_))) {
        throw std::runtime_error(shown(dataset_->path_of(id)) +
                                 " differs from what arrived; did it change during the run?");
      }
      if (seen_[id]) throw std::runtime_error("sample " + std::to_string(id) + " came twice");
      seen_[id] = true;
      if (first_ids_.size() < 4) first_ids_.push_back(id);
      bytes_ += sample.size();
    }
  }

  void finish() const {
    if (const auto missing = std::count(seen_.begin(), seen_.end(), false); missing != 0)
      throw std::runtime_error(std::to_string(missing) + " samples never came");
  }

  std::uint64_t bytes() const { return bytes_; }
  std::span<const std::uint64_t> first_ids() const { return first_ids_; }

 private:
  const Dataset* dataset_;
  std::vector<bool> seen_;
  std::vector<std::uint64_t> first_ids_;
  std::uint64_t bytes_ = 0;
  std::vector<std::uint8_t> on_disk_ = std::vector<std::uint8_t>(largest_sample);
};

}  // namespace feed_files
