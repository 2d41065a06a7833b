#include "workloads.hpp"

#include <algorithm>
#include <functional>
#include <utility>

namespace bench::feed {
namespace {

constexpr std::size_t rec_rows = 4096;
constexpr std::size_t sparse_features = 26;

template <class T>
Array array_of(std::string name, std::vector<std::size_t> shape, const std::vector<T>& elements) {
  const std::span bytes = std::as_bytes(std::span{elements});
  return {std::move(name), hr::feed::dtype_of<T>, std::move(shape), {bytes.begin(), bytes.end()}};
}

template <class Distribution>
auto draw(Random& random, std::size_t count, Distribution distribution) {
  std::vector<typename Distribution::result_type> elements(count);
  std::ranges::generate(elements, [&] { return distribution(random); });
  return elements;
}

Arrays make_vision(Random& random) {
  constexpr std::size_t images = 256;
  const auto pixels =
      draw(random, images * 3 * 224 * 224 / 8, std::uniform_int_distribution<std::uint64_t>{});
  Arrays arrays;
  arrays.push_back(array_of("image", {images, 3, 224, 224}, pixels));
  arrays.back().type = hr::feed::DType::uint8;  // drawn eight at a time
  arrays.push_back(
      array_of("label", {images}, draw(random, images, std::uniform_int_distribution<std::int64_t>{0, 999})));
  return arrays;
}

Feature make_feature(Random& random, std::string name, std::size_t repeats) {
  Feature feature{std::move(name), {}, {0}};
  std::vector<std::int64_t> ids;
  for (std::size_t row = 0; row < rec_rows; ++row) {
    if (row % repeats == 0) {
      ids.resize(random() % 9);
      std::ranges::generate(ids, [&] { return static_cast<std::int64_t>(random() >> 24); });
    }
    feature.values.insert(feature.values.end(), ids.begin(), ids.end());
    feature.offsets.push_back(static_cast<std::int32_t>(feature.values.size()));
  }
  return feature;
}

Arrays as_values_and_lengths(RecBatch batch) {
  Arrays arrays = std::move(batch.dense);
  for (const auto& [name, values, offsets] : batch.sparse) {
    std::vector<std::int32_t> lengths(rec_rows);
    std::transform(offsets.begin() + 1, offsets.end(), offsets.begin(), lengths.begin(), std::minus{});
    arrays.push_back(array_of(name + ".values", {values.size()}, values));
    arrays.push_back(array_of(name + ".lengths", {rec_rows}, lengths));
  }
  return arrays;
}

}  // namespace

RecBatch make_rec(Random& random, std::size_t repeats) {
  const std::uniform_real_distribution<float> unit;
  RecBatch batch;
  batch.dense.push_back(array_of("dense", {rec_rows, 13}, draw(random, rec_rows * 13, unit)));
  batch.dense.push_back(array_of("label", {rec_rows}, draw(random, rec_rows, unit)));
  while (batch.sparse.size() < sparse_features)
    batch.sparse.push_back(make_feature(random, "sparse" + std::to_string(batch.sparse.size()), repeats));
  return batch;
}

std::vector<Arrays> make_workload(const std::string& name) {
  const bool vision = name == "vision";
  Random random;
  std::vector<Arrays> batches(vision ? 4 : 32);
  for (Arrays& batch : batches)
    batch = vision ? make_vision(random) : as_values_and_lengths(make_rec(random, 1));
  return batches;
}

}  // namespace bench::feed
