#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/time.hpp"
#include "headrace/weights/parent_choice.hpp"
#include "headrace/weights/subscriber.hpp"

namespace headrace::detail::weights {

/// Counts the times that a subscriber was taken from its parent, by what was wrong with the parent.
struct Repairs {
  /// It closed, died, gave up its fetch, or went on to another.
  std::uint64_t left = 0;
  std::uint64_t silent = 0;
  std::uint64_t lagging = 0;
  std::uint64_t unreachable = 0;
  /// Its bytes did not match the publisher's digests.
  std::uint64_t altered = 0;
};

/// The publisher's policy: which version each subscriber fetches, from whom, and how far it may read. It does
/// no I/O and reads no clock. The caller reports events, then calls `plan`, and also calls that a few times
/// in each `peer_timeout`.
///
/// Only speed depends on it. Subscribers check each chunk against the publisher's digest, so an order that is
/// out of date when it arrives cannot give them a wrong byte.
class Distribution {
 public:
  /// One snapshot is of the newest version. The other lets fetches of an older one finish, however often
  /// versions come.
  static constexpr std::size_t snapshots = 2;

  explicit Distribution(Duration peer_timeout) noexcept : peer_timeout_{peer_timeout} {}

  /// Gives the snapshot that the next version is to overwrite. Fetches of what it held wait for that version.
  std::size_t withdraw_snapshot() {
    const std::size_t other = 1 - newest_;
    if (is_being_fetched(newest_) && !is_being_fetched(other)) newest_ = other;
    for (auto& [id, subscriber] : subscribers_) {
      if (!holds_part_of(subscriber, newest_)) continue;
      subscriber.holding = Holding::nothing;
      subscriber.assignment.reset();
    }
    snapshots_[newest_].reset();
    return newest_;
  }

  /// The snapshot that was withdrawn now holds this version, which is above all earlier ones.
  void on_published(Version version, std::uint64_t chunks) {
    HEADRACE_ASSERT(!snapshots_[newest_], "a snapshot is withdrawn before it is overwritten");
    snapshots_[newest_] = {version, chunks};
  }

  void on_joined(SubscriberId id, bool listens, Instant now) {
    HEADRACE_ASSERT(id != source && !subscribers_.contains(id), "each subscriber has an id of its own");
    Subscriber& subscriber = subscribers_[id];
    subscriber.service = listens ? Service::serving : Service::not_listening;
    subscriber.last_heard = now;
  }

  void on_left(SubscriberId id) {
    repairs_.left += release_children(id);
    forget_unreachable(id);
    subscribers_.erase(id);
  }

  /// Any message has come from it.
  void on_heard(SubscriberId id, Instant now) {
    Subscriber& subscriber = subscribers_.at(id);
    subscriber.liveness = Liveness::heard;
    subscriber.last_heard = now;
  }

  /// It goes on serving what it holds until there is a version for it.
  void on_fetch_began(SubscriberId id, Version oldest) {
    on_fetch_ended(id);
    subscribers_.at(id).wanted = oldest;
  }

  void on_fetch_ended(SubscriberId id) {
    Subscriber& subscriber = subscribers_.at(id);
    subscriber.wanted.reset();
    if (subscriber.holding != Holding::part) return;
    subscriber.holding = Holding::nothing;
    subscriber.assignment.reset();
    repairs_.left += release_children(id);
  }

  void on_progress(SubscriberId id, Version version, std::uint64_t checked, Instant now) {
    Subscriber& subscriber = subscribers_.at(id);
    if (subscriber.holding != Holding::part || subscriber.version != version) return;
    if (checked > subscriber.checked && subscriber.assignment) subscriber.assignment->stuck_since = now;
    subscriber.checked = std::clamp(checked, subscriber.checked, subscriber.chunks);
    if (subscriber.checked < subscriber.chunks) return;
    subscriber.holding = Holding::whole;
    subscriber.wanted.reset();
    subscriber.assignment.reset();
  }

  /// It could not connect to its parent, or a read failed.
  void on_unreachable(SubscriberId id, std::uint64_t assignment, Instant now) {
    Subscriber& subscriber = subscribers_.at(id);
    if (is_current(subscriber, assignment)) give_up_parent(subscriber, now);
  }

  /// A chunk from its parent did not match the digest.
  void on_altered(SubscriberId id, std::uint64_t assignment) {
    Subscriber& subscriber = subscribers_.at(id);
    if (!is_current(subscriber, assignment)) return;
    const SubscriberId parent = subscriber.assignment->order.parent;
    if (parent == source) {
      subscriber.assignment.reset();
      return;
    }
    subscribers_.at(parent).service = Service::altered;
    repairs_.altered += release_children(parent);
  }

  /// Gives the subscribers that have a new order.
  std::vector<SubscriberId> plan(Instant now) {
    for (auto& [id, subscriber] : subscribers_) check_liveness(id, subscriber, now);
    for (auto& [id, subscriber] : subscribers_) check_pace(id, subscriber, now);
    for (auto& [id, subscriber] : subscribers_) start_if_wanted(id, subscriber);
    std::vector<SubscriberId> changed;
    for (auto& [id, subscriber] : subscribers_)
      if (raise_limit(subscriber, now)) changed.push_back(id);
    for (const SubscriberId id : without_parent()) {
      assign(id, now);
      changed.push_back(id);
    }
    return changed;
  }

  [[nodiscard]] std::optional<Order> order_of(SubscriberId id) const {
    const auto& assignment = subscribers_.at(id).assignment;
    return assignment ? std::optional{assignment->order} : std::nullopt;
  }

  [[nodiscard]] const Repairs& repairs() const noexcept { return repairs_; }

 private:
  using Holding = Subscriber::Holding;
  using Liveness = Subscriber::Liveness;
  using Service = Subscriber::Service;

  struct Snapshot {
    Version version = 0;
    std::uint64_t chunks = 0;
  };

  static constexpr Duration unreachable_for = std::chrono::minutes{10};
  /// Several reads are in flight at once, so a backlog varies by about this many chunks.
  static constexpr std::uint64_t least_lag = 16;

  static bool is_current(const Subscriber& subscriber, std::uint64_t assignment) noexcept {
    return subscriber.assignment && subscriber.assignment->order.assignment == assignment;
  }

  [[nodiscard]] bool holds_part_of(const Subscriber& subscriber, std::size_t snapshot) const noexcept {
    return subscriber.holding == Holding::part && snapshots_[snapshot] &&
           snapshots_[snapshot]->version == subscriber.version;
  }

  [[nodiscard]] bool is_being_fetched(std::size_t snapshot) const {
    return std::ranges::any_of(subscribers_, [&](const auto& entry) {
      return entry.second.is_fetching() && holds_part_of(entry.second, snapshot);
    });
  }

  /// Gives how many it had. The next plan finds them other parents.
  std::uint64_t release_children(SubscriberId parent) {
    std::uint64_t count = 0;
    for (auto& [id, subscriber] : subscribers_) {
      if (!subscriber.reads_from(parent)) continue;
      subscriber.assignment.reset();
      ++count;
    }
    return count;
  }

  /// Its death or silence explains why others could not read from it, so their paths are not to blame.
  void forget_unreachable(SubscriberId parent) {
    for (auto& [id, subscriber] : subscribers_) subscriber.unreachable.erase(parent);
  }

  void give_up_parent(Subscriber& subscriber, Instant now) {
    const SubscriberId parent = subscriber.assignment->order.parent;
    subscriber.assignment.reset();
    if (parent == source) return;
    subscriber.unreachable[parent] = after(now, unreachable_for);
    ++repairs_.unreachable;
  }

  void check_liveness(SubscriberId id, Subscriber& subscriber, Instant now) {
    if (subscriber.liveness == Liveness::silent || now - subscriber.last_heard < peer_timeout_) return;
    subscriber.liveness = Liveness::silent;
    subscriber.assignment.reset();
    // If it was stopped, it may have been blamed for reading nothing just before its silence showed.
    subscriber.unreachable.clear();
    repairs_.silent += release_children(id);
    forget_unreachable(id);
  }

  /// A subscriber that reads from the source has nothing to be compared with, and no better parent.
  void check_pace(SubscriberId id, Subscriber& subscriber, Instant now) {
    if (subscriber.backlog() == 0 || subscriber.reads_from(source)) return;
    if (now - subscriber.assignment->stuck_since >= peer_timeout_) {
      give_up_parent(subscriber, now);
    } else if (subscriber.service == Service::serving && is_lagging(subscriber, now)) {
      subscriber.service = Service::lagging;
      ++subscriber.times_lagging;
      subscriber.assignment.reset();
      repairs_.lagging += release_children(id);
    }
  }

  /// One that joined late also trails its parent, but not by more and more.
  [[nodiscard]] bool is_lagging(const Subscriber& subscriber, Instant now) const noexcept {
    const std::uint64_t allowed = std::max(subscriber.chunks / 4, least_lag);
    return now - subscriber.assignment->made >= peer_timeout_ / 2 &&
           subscriber.backlog() > subscriber.assignment->least_backlog + allowed;
  }

  void start_if_wanted(SubscriberId id, Subscriber& subscriber) {
    const std::optional<Snapshot>& newest = snapshots_[newest_];
    if (!subscriber.wanted || subscriber.holding == Holding::part) return;
    if (subscriber.liveness == Liveness::silent || !newest || newest->version < *subscriber.wanted) return;
    repairs_.left += release_children(id);
    subscriber.holding = Holding::part;
    subscriber.version = newest->version;
    subscriber.chunks = newest->chunks;
    subscriber.checked = 0;
    if (subscriber.service != Service::not_listening) subscriber.service = Service::serving;
  }

  /// Those that serve and have most come first, so that the others can follow them. Equals take turns at
  /// being first, since a slow subscriber is found out only in another place.
  [[nodiscard]] std::vector<SubscriberId> without_parent() const {
    std::vector<SubscriberId> found;
    for (const auto& [id, subscriber] : subscribers_)
      if (subscriber.is_fetching() && !subscriber.assignment) found.push_back(id);
    std::ranges::sort(found, std::greater{}, [&](SubscriberId id) {
      const Subscriber& subscriber = subscribers_.at(id);
      return std::tuple{subscriber.service == Service::serving, subscriber.checked, -subscriber.times_lagging,
                        -subscriber.times_first, id};
    });
    return found;
  }

  [[nodiscard]] std::uint64_t limit_of(const Subscriber& subscriber, SubscriberId parent) const {
    return parent == source ? subscriber.chunks : subscribers_.at(parent).checked;
  }

  void assign(SubscriberId id, Instant now) {
    Subscriber& subscriber = subscribers_.at(id);
    std::erase_if(subscriber.unreachable, [&](const auto& entry) { return entry.second <= now; });
    const SubscriberId parent = choose_parent(subscribers_, id);
    if (parent == source) ++subscriber.times_first;
    const Order order{subscriber.version, ++assignments_, parent, limit_of(subscriber, parent)};
    subscriber.assignment = Subscriber::Assignment{order, now, now, 0};
    subscriber.assignment->least_backlog = subscriber.backlog();
  }

  /// Gives whether the parent has more than the order said.
  bool raise_limit(Subscriber& subscriber, Instant now) const {
    if (!subscriber.assignment) return false;
    Subscriber::Assignment& assignment = *subscriber.assignment;
    if (subscriber.backlog() == 0) assignment.stuck_since = now;
    assignment.least_backlog = std::min(assignment.least_backlog, subscriber.backlog());
    const std::uint64_t limit = limit_of(subscriber, assignment.order.parent);
    if (limit == assignment.order.limit) return false;
    assignment.order.limit = limit;
    return true;
  }

  Duration peer_timeout_;
  Subscribers subscribers_;
  std::array<std::optional<Snapshot>, snapshots> snapshots_;
  /// The snapshot that holds the newest version, or is being overwritten with it.
  std::size_t newest_ = 0;
  std::uint64_t assignments_ = 0;
  Repairs repairs_;
};

}  // namespace headrace::detail::weights
