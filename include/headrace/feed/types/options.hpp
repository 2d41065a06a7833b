#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/core/options.hpp"
#include "headrace/memory/pool.hpp"

namespace headrace::feed {

/// Sets the order in which an epoch gives its batches.
enum class Order : std::uint8_t {
  /// They come by index, whatever the number and speed of the workers.
  repeatable,
  /// They come as they arrive.
  first_ready,
};

/// Says what becomes of a batch for which a worker's code throws, hangs or crashes.
enum class OnError : std::uint8_t {
  /// The loader throws `BatchError` in that batch's place.
  raise,
  /// It is asked for again, of another worker if there is one, and raised after `retries` more failures.
  retry,
  /// It is left out, so this rank takes a step fewer than the others.
  skip,
};

// Every field has an initialiser, so that designated initialisers may leave any out without a warning.
// NOLINTBEGIN(readability-redundant-member-init)

struct WorkerOptions {
  /// Names the data and its preprocessing. Workers that differ in this or in `batches` are not mixed.
  std::string dataset{};
  /// An epoch has this many, for all ranks together.
  std::uint64_t batches = 0;
  /// This caps the batches that are being made, sent or lent. Memory is taken only as it is needed.
  std::size_t pool_bytes = std::size_t{2} << 30;
  /// The worker's node is made with these.
  Options node{};
  /// Lets a loader with `keep` have a batch in place. Such trainers can then write to each other's
  /// batches, so they must all be trusted.
  bool lend_writable = false;
  /// Other workers of this dataset listen on these ports of this host. A loader that is given this worker's
  /// address uses them too. The list may hold this worker's own port.
  std::vector<std::uint16_t> sibling_ports{};
  /// Lets it serve open epochs. The callback must then check `BatchWriter::arguments`, and the index in a
  /// batch's id may pass `batches`.
  bool takes_arguments = false;
};

struct LoaderOptions {
  /// It is passed to the workers in each batch's id.
  std::uint64_t seed = 0;
  /// Rank `r` takes batches `r`, `r + world_size`, and so on.
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  /// This many batches are asked for ahead of the trainer. Zero means enough to keep every worker thread
  /// busy, and more while some batches are slow.
  std::size_t prefetch = 0;
  /// Batches land in this kind of memory.
  Memory memory = Memory::host;
  /// This caps the batches that are prefetched or held. Zero means room for `prefetch` and four more of the
  /// usual batches.
  std::size_t pool_bytes = 0;
  /// The caller's own pool takes the place of `memory` and `pool_bytes`.
  std::optional<Pool> pool{};
  /// Lets a host batch be read in place, in the memory of a worker on `Shm`. It is read-only without `keep`.
  bool borrow = true;
  Order order = Order::repeatable;
  /// When the ranks do not divide the batches, this repeats the first few. Otherwise the last few are left
  /// out.
  bool pad = false;
  OnError on_error = OnError::raise;
  /// Only `OnError::retry` uses this.
  std::uint32_t retries = 3;
  /// Workers must serve this dataset. If it is empty, the loader takes that of most of those which answer
  /// first.
  std::string dataset{};
  /// The trainer waits this long with no worker at all.
  std::chrono::nanoseconds no_worker_timeout = std::chrono::seconds{60};
  /// A worker's process may be silent this long. Making a batch may take any time.
  std::chrono::nanoseconds worker_timeout = std::chrono::seconds{2};
  /// The trainer waits this long for room while its own batches fill the pool, in case another thread drops
  /// one.
  std::chrono::nanoseconds hold_timeout = std::chrono::seconds{2};
  /// The loader's node is made with these.
  Options node{};
  /// A batch that a worker has been making for this long has failed, under `on_error`. With zero, it fails
  /// only when a second try has hung too, for five minutes or more.
  std::chrono::nanoseconds batch_timeout{};
  /// Lets the loader ask for a late batch a second time, while the first try still runs.
  bool second_tries = true;
  /// Gives every batch exactly once, for evaluation. Some ranks then take a step more than others.
  bool uneven = false;
  /// Lets workers make the first batches of the next epoch before the trainer starts it. Turn it off if they
  /// cannot, or if what they serve changes between epochs.
  bool prefetch_next_epoch = true;
  /// Makes the batches the trainer's to write to and to keep, in any number. `pool_bytes` or `pool`, if set,
  /// is the only cap.
  bool keep = false;
};

// NOLINTEND(readability-redundant-member-init)

}  // namespace headrace::feed

namespace headrace::detail::feed {

inline constexpr std::size_t max_dataset_name = 1024;
inline constexpr std::size_t max_prefetch = 4096;

/// A progress thread shares its cores with user code, and what it waits for takes long, so it spins less than
/// a node does by default. The feed sends few small messages, so it costs little to make a channel that
/// survives a reset.
inline Options for_progress_thread(Options options) {
  if (options.max_spin == Options{}.max_spin) options.max_spin = std::chrono::microseconds{10};
  options.reconnect = true;
  return options;
}

}  // namespace headrace::detail::feed
