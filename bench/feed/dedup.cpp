// The same batches with and without deduplication. Dense features are sent whole in both, and count in both.
#include <algorithm>
#include <limits>
#include <stdexcept>

#include "meters.hpp"
#include "scenarios.hpp"
#include "sides.hpp"
#include "workloads.hpp"

namespace bench::feed {
namespace {

constexpr std::size_t row_repeats = 4;

RecBatch repetitive_batch(std::uint64_t index) {
  Random random{index};
  return make_rec(random, row_repeats);
}

bool equal_when_expanded(const hr::feed::Batch& batch, const RecBatch& source) {
  const auto same_array = [&](const Array& array) {
    return std::ranges::equal(batch[array.name].slice().bytes(), array.bytes);
  };
  const auto same_feature = [&](const Feature& feature) {
    const auto whole = batch.jagged(feature.name).expand<std::int64_t>();
    return whole.values == feature.values && std::ranges::equal(whole.offsets, feature.offsets);
  };
  return std::ranges::all_of(source.dense, same_array) && std::ranges::all_of(source.sparse, same_feature);
}

struct Volume {
  /// Tensors and their padding.
  double payload_mb;
  /// With headers, framing and set-up. NaN on other transports than TCP.
  double wire_mb;
};

Volume send_epoch(const Command& command, std::uint64_t batches, hr::feed::Rows rows) {
  const Workers workers{
      command, 1, {.batches = batches}, [&](hr::feed::BatchId id, hr::feed::BatchWriter& out) {
        // The loader's guesses at the next epoch must add no bytes to the wire.
        if (id.epoch != 0) throw std::runtime_error("there is only one epoch");
        const RecBatch source = repetitive_batch(id.index);
        for (const Array& array : source.dense)
          std::ranges::copy(array.bytes, out.add(array.name, array.type, array.shape).begin());
        for (const Feature& feature : source.sparse)
          out.add_jagged(feature.name, feature.values, feature.offsets, rows);
      }};
  const std::uint64_t inherited = tcp_bytes_received();
  hr::feed::AnyLoader loader = connect_loader(command, workers);

  std::uint64_t step = 0;
  for (const hr::feed::Batch& batch : loader.epoch(0)) {
    if (!equal_when_expanded(batch, repetitive_batch(step)))
      throw std::runtime_error("batch " + std::to_string(step) + " differs from its source when expanded");
    ++step;
  }
  if (step != batches)
    throw std::runtime_error(std::to_string(step) + " batches came, not " + std::to_string(batches));

  const hr::feed::LoaderStats stats = loader.stats();
  return {static_cast<double>(stats.bytes) / 1e6,
          stats.workers.front().transport == "tcp"
              ? static_cast<double>(tcp_bytes_received() - inherited) / 1e6
              : std::numeric_limits<double>::quiet_NaN()};
}

}  // namespace

Findings measure_dedup(const Command& command) {
  const std::uint64_t batches = command.batches.value_or(32);
  const Volume whole = send_epoch(command, batches, hr::feed::Rows::all);
  const Volume distinct = send_epoch(command, batches, hr::feed::Rows::deduplicated);
  return {{},
          {{"batches", "batches, each equal when expanded", static_cast<double>(batches), 0},
           {"whole_payload_mb", "MB of tensors, whole", whole.payload_mb, 2},
           {"deduplicated_payload_mb", "  deduplicated", distinct.payload_mb, 2},
           {"payload_ratio", "  ratio", distinct.payload_mb / whole.payload_mb, 3},
           {"whole_wire_mb", "MB through the TCP socket, whole", whole.wire_mb, 2},
           {"deduplicated_wire_mb", "  deduplicated", distinct.wire_mb, 2},
           {"wire_ratio", "  ratio", distinct.wire_mb / whole.wire_mb, 3}}};
}

}  // namespace bench::feed
