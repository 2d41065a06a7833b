#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "headrace/channel/rails/rail_set.hpp"
#include "headrace/core/flow.hpp"

namespace headrace::detail {

inline constexpr const char* shaped_traffic_reason =
    "the channel has a weight or a rate limit, which a NIC cannot apply";

/// Applies a channel's `Flow`. What this end wants of the bytes that it receives, it asks of the peer,
/// since only a sender can pace.
class Pacer {
 public:
  Pacer(NodeImpl& node, RailSet& rails) noexcept : node_{node}, rails_{rails} {}

  /// Call this when the channel opens.
  void start() {
    node_.flows().add(member_);
    apply();
  }

  void stop() noexcept { member_.unlink(); }

  void set_flow(const Flow& flow) {
    flow_ = flow;
    member_.sent.weight = flow.weight;
    member_.received.weight = flow.weight;
    if (member_.linked()) apply();
  }

  /// Tells whether either end has asked for something that needs this end to pace each chunk.
  [[nodiscard]] bool shapes_traffic() const noexcept {
    return flow_.weight != 1 || flow_.max_receive_rate != 0 || rails_.rate_limited();
  }

  void on_sent(std::size_t bytes) { count(member_.sent, bytes); }
  void on_received(std::size_t bytes) { count(member_.received, bytes); }

  /// Takes the peer's limit, and its boost in thousandths. Either may be zero.
  void on_pace(std::uint64_t limit, std::uint64_t boost) {
    if (limit != peers_limit_) {
      peers_limit_ = limit;
      limit_sending();
    }
    if (boost != 0) use_boost(true, std::clamp(static_cast<double>(boost) / 1000, min_boost, max_boost));
  }

  /// Records that the peer schedules what it sends.
  void on_acks_requested() noexcept { peer_schedules_ = true; }

 private:
  void apply() {
    limit_sending();
    if (requested_limit_ == flow_.max_receive_rate) return;
    requested_limit_ = flow_.max_receive_rate;
    send_pace(0);
  }

  void limit_sending() {
    const std::uint64_t own = flow_.max_send_rate;
    rails_.limit_rate(own == 0 || peers_limit_ == 0 ? own + peers_limit_ : std::min(own, peers_limit_));
  }

  void send_pace(std::uint64_t boost) {
    rails_.post(frame_header(FrameType::pace, requested_limit_), bytes_of(boost));
  }

  void count(FlowUse& use, std::size_t bytes) {
    use.bytes += bytes;
    member_.scheduled = rails_.scheduled_for_good() || peer_schedules_ || flow_.weight != 1;
    if (member_.scheduled) node_.flows().on_activity();
  }

  /// A rival that was not scheduled would fill the bottleneck's queue, and squeeze out those that are.
  void use_boost(bool from_peer, double boost) {
    rails_.start_scheduling();
    rails_.scheduler().set_boost(from_peer, boost, node_.timers().now());
    rails_.avoid_needless_spin();
  }

  void on_boost(double sending, double receiving) {
    if (sending != 0) use_boost(false, sending);
    if (receiving != 0) send_pace(static_cast<std::uint64_t>(receiving * 1000));
  }

  NodeImpl& node_;
  RailSet& rails_;
  Flow flow_;
  std::uint64_t requested_limit_ = 0;
  std::uint64_t peers_limit_ = 0;
  bool peer_schedules_ = false;
  FlowBalancer::Member member_{Callback<double, double>::to<&Pacer::on_boost>(this)};
};

}  // namespace headrace::detail
