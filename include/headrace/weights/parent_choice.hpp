#pragma once

#include <cstddef>
#include <map>

#include "headrace/weights/subscriber.hpp"

namespace headrace::detail::weights {

/// A subscriber that cannot reach this many others probably reaches none, and each try may cost a timeout.
inline constexpr std::size_t max_unreachable = 2;

/// Whether `id` reads from `ancestor`, through any number of others.
inline bool descends_from(const Subscribers& subscribers, SubscriberId id, SubscriberId ancestor) {
  while (id != source && id != ancestor) {
    const auto& assignment = subscribers.at(id).assignment;
    id = assignment ? assignment->order.parent : source;
  }
  return id == ancestor;
}

/// Chooses the subscriber with the fewest children, and of those the one that has most. Subscribers that
/// start together therefore form a chain, in which each link carries one copy. The source is the last resort.
inline SubscriberId choose_parent(const Subscribers& subscribers, SubscriberId child_id) {
  const Subscriber& child = subscribers.at(child_id);
  if (child.unreachable.size() >= max_unreachable) return source;

  std::map<SubscriberId, std::size_t> children;
  for (const auto& [id, subscriber] : subscribers)
    if (subscriber.assignment) ++children[subscriber.assignment->order.parent];
  const bool has_children = children.contains(child_id);

  SubscriberId best = source;
  const auto is_better = [&](SubscriberId id, const Subscriber& candidate) {
    if (best == source) return true;
    if (children[id] != children[best]) return children[id] < children[best];
    return candidate.checked > subscribers.at(best).checked;
  };
  for (const auto& [id, candidate] : subscribers) {
    if (id == child_id || !candidate.serves(child.version) || child.unreachable.contains(id)) continue;
    // A lagging child may follow one that has less, which will soon pass it.
    if (candidate.checked < child.checked && child.service != Subscriber::Service::lagging) continue;
    // One that has yet to get a parent may be about to follow this child.
    if (candidate.is_fetching() && !candidate.assignment) continue;
    if (!is_better(id, candidate)) continue;
    if (has_children && descends_from(subscribers, id, child_id)) continue;
    best = id;
  }
  return best;
}

}  // namespace headrace::detail::weights
