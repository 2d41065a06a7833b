#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "headrace/core/time.hpp"

namespace headrace::detail::weights {

using Version = std::uint64_t;
using SubscriberId = std::uint64_t;

/// Stands for the publisher where a parent is named. No subscriber has this id.
inline constexpr SubscriberId source = 0;

/// Tells a subscriber where to read. A version is a row of chunks, which are read and checked in order.
struct Order {
  Version version = 0;
  /// It differs for each choice of a parent, so that a late report about an earlier choice can be ignored.
  std::uint64_t assignment = 0;
  SubscriberId parent = source;
  /// How many chunks, from the first, the parent has.
  std::uint64_t limit = 0;

  bool operator==(const Order&) const = default;
};

/// What the publisher knows of one subscriber.
struct Subscriber {
  /// What its parameters hold.
  enum class Holding { nothing, part, whole };
  enum class Liveness { heard, silent };
  /// Whether it may be a parent. `lagging` and `altered` last until it starts on a version again.
  enum class Service { serving, lagging, altered, not_listening };

  /// The choice of a parent, and how reading from it goes.
  struct Assignment {
    Order order;
    Instant made;
    /// Since when there has been a chunk to read, and none has arrived.
    Instant stuck_since;
    /// The fewest chunks by which it has trailed the parent.
    std::uint64_t least_backlog = 0;
  };

  Holding holding = Holding::nothing;
  Liveness liveness = Liveness::heard;
  Service service = Service::serving;
  Instant last_heard;
  /// The oldest version that its fetch accepts, while it is in one.
  std::optional<Version> wanted;
  /// Unless it holds nothing: the version, its chunks, and how many of those have arrived and been checked.
  Version version = 0;
  std::uint64_t chunks = 0;
  std::uint64_t checked = 0;
  /// Only a subscriber that is heard and holds a part has one.
  std::optional<Assignment> assignment;
  /// The subscribers that it could not read from, and until when that is remembered.
  std::map<SubscriberId, Instant> unreachable;
  /// These decide its place in later chains.
  std::int64_t times_lagging = 0;
  std::int64_t times_first = 0;

  [[nodiscard]] bool is_fetching() const noexcept {
    return holding == Holding::part && liveness == Liveness::heard;
  }

  [[nodiscard]] bool serves(Version asked) const noexcept {
    return holding != Holding::nothing && version == asked && liveness == Liveness::heard &&
           service == Service::serving;
  }

  [[nodiscard]] bool reads_from(SubscriberId parent) const noexcept {
    return assignment && assignment->order.parent == parent;
  }

  /// The chunks that it may read and has yet to.
  [[nodiscard]] std::uint64_t backlog() const noexcept {
    return assignment && assignment->order.limit > checked ? assignment->order.limit - checked : 0;
  }
};

using Subscribers = std::map<SubscriberId, Subscriber>;

}  // namespace headrace::detail::weights
