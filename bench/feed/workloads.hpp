// Batches of random numbers, in the shapes that batch_peers.py gives the peers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <headrace/feed.hpp>

#include "../common/link.hpp"

namespace bench::feed {

using Random = std::mt19937_64;

struct Array {
  std::string name;
  hr::feed::DType type;
  std::vector<std::size_t> shape;
  std::vector<std::byte> bytes;

  void attach_to(hr::feed::BatchWriter& out) const { out.attach(name, type, shape, std::span{bytes}); }
};

using Arrays = std::vector<Array>;

/// A sparse feature: up to 8 ids in each row.
struct Feature {
  std::string name;
  std::vector<std::int64_t> values;
  std::vector<std::int32_t> offsets;
};

/// A recommendation batch of 4096 rows.
struct RecBatch {
  /// 13 dense features, and the labels.
  Arrays dense;
  std::vector<Feature> sparse;
};

/// Each sparse row comes `repeats` times running, as a user's history does in the samples of one session.
RecBatch make_rec(Random& random, std::size_t repeats);

/// Distinct batches of "vision" or "rec", about 130 MB or more together, so that the cache cannot hold them.
std::vector<Arrays> make_workload(const std::string& name);

}  // namespace bench::feed
