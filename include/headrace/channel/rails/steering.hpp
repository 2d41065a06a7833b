#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/channel/progress/channel_tasks.hpp"
#include "headrace/schedule/scheduler.hpp"

namespace headrace::detail {

/// Tells the scheduler where each chunk's memory lies at both ends, so that it takes the nearest rails. The
/// end that asks for payload says where it will land, in a `destination` frame that holds until the next.
class Steering {
 public:
  /// Describes transfers that even their nearest rail stages.
  struct Staged {
    Affinity affinity;
    unsigned cost = 0;
  };

  Steering(NodeImpl& node, ChannelTasks& tasks) noexcept : node_{node}, tasks_{tasks} {}

  /// Call this if the channel is striped, and the peer takes `destination`.
  void start_describing() noexcept { describes_ = true; }

  /// Gives the costs that the peer must be told before it is asked to fill this memory, if they are new.
  std::optional<NicCosts> describe(const Segments& destination) {
    if (!describes_ || destination.size() == 0) return std::nullopt;
    const NicCosts costs = node_.nics.costs_to(destination.first());
    if (costs == described_) return std::nullopt;
    described_ = costs;
    return costs;
  }

  void on_destination(NicCosts costs) noexcept { peers_destination_ = costs; }
  [[nodiscard]] NicCosts peers_destination() const noexcept { return peers_destination_; }

  /// Says where the op's byte at this offset lies at both ends.
  Affinity affinity_of(const Op& op, std::uint64_t offset) {
    return {node_.nics.costs_to(op.memory.at(offset, 1)), op.peers_costs};
  }

  /// Prepares the scheduler for the op's chunk at this offset. It gives true if the affinity has changed.
  bool aim(Scheduler& scheduler, const Op& op, std::uint64_t offset) {
    const Affinity affinity = affinity_of(op, offset);
    if (scheduler.affinity() == affinity) return false;
    const unsigned cost = scheduler.set_affinity(affinity);
    if (cost >= Affinity::staging_cost) add_staged({affinity, cost});
    return true;
  }

  /// Gives each kind of staged transfer once.
  std::optional<Staged> take_staged() noexcept {
    if (taken_ == staged_.size()) return std::nullopt;
    return staged_[taken_++];
  }

 private:
  /// There is one for each pair of GPUs, unless the peer makes them up.
  static constexpr std::size_t max_staged = 512;

  void add_staged(const Staged& added) {
    const auto same = [&](const Staged& known) { return known.affinity == added.affinity; };
    if (staged_.size() == max_staged || std::ranges::any_of(staged_, same)) return;
    staged_.push_back(added);
    tasks_.request_control("no rail is near both ends of a transfer");
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  bool describes_ = false;
  NicCosts described_;
  NicCosts peers_destination_;
  std::vector<Staged> staged_;
  std::size_t taken_ = 0;
};

}  // namespace headrace::detail
