#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>

#include "headrace/channel/progress/op.hpp"

namespace headrace::detail {

/// Holds the ops of one priority that wait for a rail. Those of one affinity form a group, in the order that
/// they came, so that a backlog for one NIC does not hold up the ops for another.
class PayloadQueue {
 public:
  /// Says how a walk goes on after an op has had its turn.
  enum class Step : std::uint8_t {
    /// The op has more to send.
    again,
    /// All of the op is on its way.
    next,
    /// The op must wait, but a later one of its group may not have to.
    pass_over,
    /// The group's rails are full.
    leave_group,
    stop,
  };

  [[nodiscard]] bool empty() const noexcept {
    return std::ranges::all_of(groups_, [](const Group& group) { return group.ops.empty(); });
  }

  void push(Op& op, const Affinity& affinity) { group_for(affinity).ops.push_back(op); }

  /// Gives the ops their turns, and takes the oldest where groups compete. `take_turn` may unlink its op. The
  /// result is false if that stopped the walk.
  template <class TakeTurn>
  bool walk(TakeTurn take_turn) {
    for (Group& group : groups_) {
      group.next = group.ops.front();
      group.passed_over = 0;
    }
    while (Group* const group = oldest_group()) {
      Op* const following = group->ops.next(*group->next);
      const Step step = take_turn(*group->next);
      if (step == Step::stop) return false;
      if (step == Step::pass_over) ++group->passed_over;
      if (step != Step::again) group->next = following;
      if (step == Step::leave_group || group->passed_over == max_passed_over) group->next = nullptr;
    }
    return true;
  }

 private:
  /// These bound the time of a walk. There is a group for each pair of eight GPUs and the peer's eight.
  static constexpr int max_passed_over = 64;
  static constexpr std::size_t max_groups = 64;

  struct Group {
    Affinity affinity;
    List<Op, Queued> ops;
    // These two belong to the present walk.
    Op* next = nullptr;
    int passed_over = 0;
  };

  /// Past `max_groups`, an op shares the last group.
  Group& group_for(const Affinity& affinity) {
    Group* unused = nullptr;
    for (Group& group : groups_) {
      if (group.affinity == affinity) return group;
      if (group.ops.empty()) unused = &group;
    }
    if (unused == nullptr && groups_.size() == max_groups) return groups_.back();
    Group& group = unused != nullptr ? *unused : groups_.emplace_back();
    group.affinity = affinity;
    return group;
  }

  Group* oldest_group() noexcept {
    Group* oldest = nullptr;
    for (Group& group : groups_) {
      if (group.next == nullptr) continue;
      if (oldest == nullptr || group.next->sequence < oldest->next->sequence) oldest = &group;
    }
    return oldest;
  }

  /// Most channels need only the first, and so allocate nothing later.
  std::list<Group> groups_{1};
};

}  // namespace headrace::detail
