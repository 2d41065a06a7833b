#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/node.hpp"
#include "headrace/feed/batch.hpp"
#include "headrace/feed/progress/fork_safe_ptr.hpp"
#include "headrace/feed/stats.hpp"
#include "headrace/feed/types/options.hpp"

namespace headrace::detail::feed {
class Consumer;
}

// The calls that are only declared here are defined in feed/calls.hpp.
namespace headrace::feed {

/// This is one pass over an epoch, as a range that gives each batch exactly once. A call that throws has
/// consumed nothing, and the next one tries the same batch again. It is for the thread that uses its loader,
/// and throws `Errc::invalid_handle` once that has gone or has moved to another epoch.
class Epoch {
  /// It takes a batch only when that is read or stepped over, so a loop that stops early loses none.
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Iterator() = default;

    /// The batch is moved out.
    Batch&& operator*() const {
      if (!epoch_->current_) epoch_->current_ = epoch_->next();
      if (!epoch_->current_) throw Error{Errc::out_of_range, "the epoch is over"};
      return std::move(*epoch_->current_);
    }

    Iterator& operator++() {
      static_cast<void>(**this);
      epoch_->current_.reset();
      return *this;
    }
    void operator++(int) { ++*this; }

    bool operator==(std::default_sentinel_t /*end*/) const { return !epoch_->current_ && epoch_->is_over(); }

   private:
    friend Epoch;
    explicit Iterator(Epoch& epoch) noexcept : epoch_{&epoch} {}

    Epoch* epoch_ = nullptr;
  };

 public:
  /// Blocks for the next batch, and gives nothing at the end. Throws `BatchError`, or an `Error` with
  /// `no_worker`, `dataset_mismatch`, `wrong_key`, `pool_exhausted` or `short_buffer`.
  [[nodiscard]] std::optional<Batch> next();

  /// Gives true when `next` will not block, and false on timeout.
  [[nodiscard]] bool wait(Timeout timeout);

  /// Adds a batch to an epoch from `open_epoch`, and gives the index in its id, which counts from 0. The
  /// worker reads a copy of the bytes from `BatchWriter::arguments`. With a `place`, only the worker at that
  /// place is asked, and that place's batches are asked for and given in order. Throws `Errc::out_of_range`
  /// above 64 MiB.
  std::uint64_t request(std::span<const std::byte> arguments,
                        std::optional<std::uint32_t> place = std::nullopt);

  /// Says how many more requests an epoch from `open_epoch` should have now, to keep the prefetch supplied.
  [[nodiscard]] std::size_t requests_wanted() const;

  /// Gives an input iterator, which is valid until the epoch is moved or destroyed. It blocks and throws as
  /// `next` does.
  [[nodiscard]] Iterator begin() noexcept {
    current_.reset();
    return Iterator{*this};
  }
  [[nodiscard]] static std::default_sentinel_t end() noexcept { return {}; }

 private:
  friend detail::Internals;

  Epoch(detail::feed::Consumer& consumer, std::uint64_t number);

  [[nodiscard]] detail::feed::Consumer& consumer() const;
  [[nodiscard]] bool is_over() const;

  std::weak_ptr<detail::feed::Consumer> consumer_;
  std::uint64_t number_;
  /// This tells an open epoch from others of its number. It is 0 for an ordinary one.
  std::uint64_t opening_;
  detail::ForkDetector fork_detector_;
  std::optional<Batch> current_;
};

/// This is a loader on any node, and the base of every `Loader<Node>`. It owns a progress thread, so batches
/// arrive while the trainer computes. `stats`, `add_worker` and `remove_worker` are for any thread, and the
/// rest for one at a time. Destroying it drops the workers, and its batches stay valid. Its calls throw
/// `Errc::invalid_handle` once it is moved from, and `Errc::forked` in a forked child.
class AnyLoader {
 public:
  /// Returns at once, and dials the workers as they appear. Each is "host:port", or a list with commas for
  /// one worker's rails; a host name with several addresses is several workers. Throws for a malformed
  /// address or option, or memory that cannot be had. `options.node` is not used.
  AnyLoader(AnyNode node, const std::vector<std::string>& workers, LoaderOptions options = {})
      : impl_{start(std::move(node), workers, std::move(options))} {}

  /// Starts to prefetch this epoch. If it is the one that the loader is part-way through, as after `restore`,
  /// an error or a `break`, it goes on from there.
  [[nodiscard]] Epoch epoch(std::uint64_t number) &;

  /// Starts this epoch from its first batch, whatever has been consumed of it.
  [[nodiscard]] Epoch restart_epoch(std::uint64_t number) &;

  /// Starts an epoch whose batches are those that the trainer adds with `Epoch::request`. A `BatchError`
  /// consumes its request. It is at its end whenever all of those are consumed. The options for ranks do not
  /// apply, and `state` throws meanwhile. Each call starts another epoch, even with the same number. Its
  /// workers need `takes_arguments`.
  [[nodiscard]] Epoch open_epoch(std::uint64_t number) &;

  /// Gives the epoch that was last started or restored, and 0 at first.
  [[nodiscard]] std::uint64_t current_epoch() const;

  /// Counts the batches of a whole epoch for this rank. It blocks until a worker has answered, and throws as
  /// `next` does.
  [[nodiscard]] std::uint64_t steps() { return try_steps(forever).value(); }

  /// Does the same, but gives nothing on timeout.
  [[nodiscard]] std::optional<std::uint64_t> try_steps(Timeout timeout = std::chrono::seconds{0});

  /// Gives a short line of text that counts the batches consumed, not those prefetched. Every later release
  /// reads it.
  [[nodiscard]] std::string state() const;

  /// Goes to where `state` was taken: `epoch(current_epoch())` gives the rest. Ranks of another world size
  /// share that out as they would a whole epoch. Throws `Errc::bad_state` or `Errc::dataset_mismatch`, and
  /// then changes nothing.
  void restore(std::string_view state);

  /// Does the same from the states of all ranks, in any order. Unlike one state, these serve another world
  /// size though the ranks were not in step, as with `Order::first_ready` or `OnError::skip`.
  void restore_all(const std::vector<std::string>& states);

  /// Takes a name as the constructor does, and returns at once. Throws for a malformed one.
  void add_worker(std::string_view address);

  /// Does the same for a worker that also takes the requests for that place. A name that has been added
  /// already moves there.
  void add_worker(std::string_view address, std::uint32_t place);

  /// Takes the name that it was added by, and gives false if there is none. Its batches are asked of the
  /// others.
  bool remove_worker(std::string_view address);

  /// Takes a snapshot.
  [[nodiscard]] LoaderStats stats() const;

 private:
  using Impl = detail::feed::ForkSafePtr<detail::feed::Consumer>;

  static Impl start(AnyNode node, const std::vector<std::string>& workers, LoaderOptions options);

  Impl impl_;
};

}  // namespace headrace::feed
