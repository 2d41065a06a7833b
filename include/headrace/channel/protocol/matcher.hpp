#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "headrace/channel/progress/op.hpp"
#include "headrace/channel/progress/unexpected.hpp"
#include "headrace/core/id_map.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/object_pool.hpp"

namespace headrace::detail {

/// Holds receives that wait for a message and messages that wait for a receive. Every step is O(1),
/// and a run of one tag does not even hash.
class Matcher {
 public:
  /// Finds the earliest waiting receive that fits the tag. It stays until it is removed.
  Op* receive_for(std::uint64_t tag) noexcept {
    const Bucket* const bucket = find(tag);
    if (bucket == nullptr || bucket->receives.empty()) return any_receives_.front();
    Op* const exact = bucket->receives.front();
    return any_receives_.empty() || exact->sequence < any_receives_.front()->sequence ? exact
                                                                                      : any_receives_.front();
  }

  [[nodiscard]] bool has_unexpected() const noexcept { return !unexpected_.empty(); }

  /// Finds the earliest waiting message that the filter accepts. It stays until it is removed.
  UnexpectedMessage* unexpected_for(TagFilter filter) noexcept {
    if (unexpected_.empty() || filter.any) return unexpected_.front();
    const Bucket* const bucket = find(filter.tag);
    return bucket != nullptr ? bucket->messages.front() : nullptr;
  }

  /// The receive's `sequence` must be the highest so far.
  void add(Op& receive) { queue_of(receive).push_back(receive); }

  /// Puts a receive back in the place that it had.
  void restore(Op& receive) {
    List<Op, Queued>& queue = queue_of(receive);
    Op* later = queue.front();
    while (later != nullptr && later->sequence < receive.sequence) later = queue.next(*later);
    if (later == nullptr) return queue.push_back(receive);
    List<Op, Queued>::insert_before(*later, receive);
  }

  void remove(Op& receive) noexcept {
    receive.Hook<Queued>::unlink();
    if (!receive.filter.any && buckets_.size() > 1) release_if_empty(receive.filter.tag);
  }

  void add(UnexpectedMessage& message) {
    obtain(message.tag).messages.push_back(message);
    unexpected_.push_back(message);
  }

  void remove(UnexpectedMessage& message) noexcept {
    message.Hook<OfTag>::unlink();
    message.Hook<OfChannel>::unlink();
    release_if_empty(message.tag);
  }

  /// `visit` must remove the receive that it is given.
  template <class Visit>
  void drain_receives(Visit visit) {
    any_receives_.for_each(visit);
    buckets_.list_values(snapshot_);
    for (Bucket* const bucket : snapshot_) {
      while (Op* const receive = bucket->receives.front()) visit(*receive);
    }
  }

  /// `visit` may remove the message that it is given.
  template <class Visit>
  void for_each_unexpected(Visit visit) {
    unexpected_.for_each(visit);
  }

 private:
  struct Bucket {
    std::uint64_t tag = 0;
    List<Op, Queued> receives;
    List<UnexpectedMessage, OfTag> messages;
  };

  List<Op, Queued>& queue_of(const Op& receive) {
    return receive.filter.any ? any_receives_ : obtain(receive.filter.tag).receives;
  }

  Bucket* find(std::uint64_t tag) noexcept {
    if (recent_ != nullptr && recent_->tag == tag) return recent_;
    return buckets_.size() > 1 ? look_up(tag) : nullptr;
  }

  [[gnu::noinline]] Bucket* look_up(std::uint64_t tag) const noexcept { return buckets_.find(tag); }

  Bucket& obtain(std::uint64_t tag) {
    if (recent_ == nullptr || recent_->tag != tag) [[unlikely]] {
      make_recent(tag);
    }
    return *recent_;
  }

  [[gnu::noinline]] void make_recent(std::uint64_t tag) {
    Bucket* bucket = buckets_.find(tag);
    if (bucket == nullptr) {
      bucket = &spare_.acquire();
      bucket->tag = tag;
      buckets_.insert(tag, bucket);
    }
    const Bucket* const previous = recent_;
    recent_ = bucket;
    if (previous != nullptr) release_if_empty(previous->tag);
  }

  /// The recent bucket is kept even when it is empty.
  [[gnu::noinline]] void release_if_empty(std::uint64_t tag) noexcept {
    Bucket* const bucket = find(tag);
    if (bucket == nullptr || bucket == recent_ || !bucket->receives.empty() || !bucket->messages.empty())
      return;
    buckets_.erase(tag);
    spare_.release(*bucket);
  }

  /// This is the bucket of the last tag that was added, if there are any buckets.
  Bucket* recent_ = nullptr;
  List<Op, Queued> any_receives_;
  List<UnexpectedMessage, OfChannel> unexpected_;
  IdMap<Bucket> buckets_;
  ObjectPool<Bucket> spare_;
  std::vector<Bucket*> snapshot_;
};

}  // namespace headrace::detail
