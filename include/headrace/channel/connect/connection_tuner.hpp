#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/channel/connect/negotiation.hpp"
#include "headrace/channel/connect/rail_connector.hpp"
#include "headrace/schedule/connection_search.hpp"

namespace headrace::detail {

/// Says how many connections a channel should have to each address. Unless an option fixes that, it measures
/// what this end sends for a `ConnectionSearch`. The acceptor tells the dialler what it wants, and the
/// dialler opens the larger of the two numbers.
class ConnectionTuner {
 public:
  ConnectionTuner(NodeImpl& node, ChannelTasks& tasks, const RailSet& rails, const Negotiation& negotiation,
                  RailMessages& messages, Role role) noexcept
      : node_{node},
        tasks_{tasks},
        rails_{rails},
        negotiation_{negotiation},
        messages_{messages},
        role_{role} {}

  [[nodiscard]] std::uint32_t wanted() const noexcept {
    return negotiation_.fixed_connections().value_or(std::max(search_.wanted(), wanted_by_acceptor_));
  }

  /// Call this when the channel opens.
  void start() {
    const auto parallel = [](const auto* slot) { return slot->capabilities.parallel_connections; };
    if (rails_.shares_memory() || std::ranges::none_of(negotiation_.shared(), parallel)) return;
    const std::uint32_t own = node_.options.tcp.connections;
    // An earlier release is worth a word only if more connections would have been tried.
    searches_ = own == 0 && (!negotiation_.fixed_connections() || !negotiation_.peer_takes_connections());
    if (own > 1 && !negotiation_.peer_takes_connections()) why_not_more_ = earlier_release;
  }

  void add_fallback_to(std::vector<Fallback>& fallbacks) const {
    if (why_not_more_ != nullptr) fallbacks.push_back({"tcp connections", why_not_more_});
  }

  /// Call this when chunks may have been posted.
  void on_payload() {
    if (searches_ && !sample_timer_.running()) start_sampling();
  }

  /// Takes the peer's `connections` message. It gives false for an invalid one.
  bool on_message(const ControlMessage& message) noexcept {
    const std::uint64_t count = message.words[0];
    if (role_ != Role::dialler || count == 0 || count > negotiation_.most_connections()) return false;
    wanted_by_acceptor_ = static_cast<std::uint32_t>(count);
    return true;
  }

  /// The control pass calls this.
  void progress() {
    if (!searches_) return;
    const Instant now = node_.timers().now();
    if (search_.state() == ConnectionSearch::State::opening && open_connections() >= search_.wanted()) {
      if (link_is_full()) {
        search_.postpone_trial(now);
      } else {
        search_.on_opened(now);
      }
    }
    if (now >= search_.deadline()) search_.on_deadline(now, open_connections());
    deadline_timer_.stop();
    if (search_.deadline() != never) deadline_timer_.set(search_.deadline());
    if (search_.wanted() != announced_) announce();
  }

 private:
  static constexpr const char* earlier_release = "the peer is of an earlier release, which takes only one";
  /// Samples are about this many bytes apart at least, which bounds their cost on a node with many channels.
  static constexpr std::uint64_t sample_bytes = 256 * kib;
  static constexpr Duration shortest_interval = std::chrono::milliseconds{10};
  static constexpr Duration longest_interval = std::chrono::milliseconds{320};
  /// A node's channels start their trials this far apart.
  static constexpr Duration trial_spacing = std::chrono::milliseconds{10};

  /// Sums up the lanes since the last sample.
  struct Sample {
    std::uint64_t bytes_delivered = 0;
    /// These count the connections that carry payload over a network, and those that have a backlog.
    unsigned carrying = 0;
    unsigned backlogged = 0;
    bool receiver_full = false;
    Duration least_round_trip{};
  };

  /// Counts the connections of the address that has most.
  [[nodiscard]] std::uint32_t open_connections() const noexcept {
    std::uint32_t most = 1;
    std::uint32_t count = 1;
    for (const auto& lane : rails_.lanes()) {
      if (!lane->extra()) count = 1;
      if (lane->extra() && lane->healthy() && !lane->retiring()) ++count;
      most = std::max(most, count);
    }
    return most;
  }

  /// The kernel has timed the handshake of each new connection, which was made beside the busy ones.
  [[nodiscard]] bool link_is_full() const {
    bool any_shares = false;
    for (const auto& lane : rails_.lanes()) {
      if (!lane->extra() || lane->connection < search_.connections_before_trial()) continue;
      const std::optional<PathSample> busy = lane->first->sample_path();
      const std::optional<PathSample> fresh = lane->sample_path();
      if (!busy || !fresh) continue;
      if (!shares_queue(busy->least_round_trip, busy->round_trip, fresh->least_round_trip)) return false;
      any_shares = true;
    }
    return any_shares;
  }

  void announce() {
    announced_ = search_.wanted();
    tasks_.trace().instant("connections wanted", {{"count", announced_}});
    if (role_ == Role::acceptor)
      messages_.send({.type = ControlMessage::Type::connections, .words = {announced_}}, {});
  }

  void on_deadline() noexcept { tasks_.request_control("the search for connections is due"); }

  void start_sampling() {
    std::uint64_t posted = 0;
    for (const auto& lane : rails_.lanes()) posted += lane->bytes_posted();
    if (posted - posted_at_last_start_ < sample_bytes) return;
    posted_at_last_start_ = posted;
    const Instant now = node_.timers().now();
    search_.on_use(now);
    if (!search_.needs_intervals(now, open_connections()) || take_sample(now).carrying == 0) return;
    interval_ = shortest_interval;
    sample_timer_.set(now + interval_);
  }

  Sample take_sample(Instant now) {
    const double seconds = std::max(in_seconds(now - sampled_at_), 1e-6);
    sampled_at_ = now;
    Sample sample;
    for (const auto& lane : rails_.lanes()) {
      if (!lane->healthy()) continue;
      const std::optional<PathSample> path = lane->sample_path();
      const RailEstimate& estimate = lane->schedule.estimate;
      const std::uint64_t total = path ? path->bytes_delivered : estimate.sent() - estimate.in_flight();
      const std::uint64_t bytes = total - std::min(total, lane->delivered_at_last_sample);
      lane->delivered_at_last_sample = total;
      sample.bytes_delivered += bytes;
      if (!path || !rails_.scheduler().carries_bulk(lane->schedule)) continue;
      ++sample.carrying;
      // A sender that its own core holds up has less than this on a short path.
      const auto half_a_millisecond = static_cast<std::size_t>(static_cast<double>(bytes) / seconds / 2000);
      if (path->backlog >= std::max(RailEstimate::min_chunk, half_a_millisecond)) ++sample.backlogged;
      sample.receiver_full |= path->receiver_full;
      sample.least_round_trip = std::max(sample.least_round_trip, path->least_round_trip);
    }
    return sample;
  }

  void on_sample_timer() {
    const Instant now = node_.timers().now();
    const Duration length = now - sampled_at_;
    const Sample sample = take_sample(now);
    const bool backlogged = 2 * sample.backlogged >= sample.carrying;
    if (sample.carrying == 0 || !(backlogged || rails_.has_queued_payload())) return;
    const double goodput = static_cast<double>(sample.bytes_delivered) / in_seconds(length);
    const bool at_limit = rails_.rate_limited() && goodput > 0.8 * rails_.rate_limit();
    // Each connection has a queue of its own in the kernel, which would undo a weight or a priority.
    const bool holds_back = at_limit || rails_.scheduler().keeps_short_queue(now);
    const std::uint32_t connections = open_connections();
    const bool worth_a_trial =
        search_.on_interval(now, {.length = length,
                                  .bytes_delivered = sample.bytes_delivered,
                                  .path_bound = backlogged && !sample.receiver_full && !holds_back,
                                  .connections = connections,
                                  .least_round_trip = sample.least_round_trip});
    if (worth_a_trial) try_more(now);
    if (search_.wanted() != announced_) tasks_.request_control("another number of connections is wanted");
    if (!searches_ || !search_.needs_intervals(now, connections)) return;
    if (sample.bytes_delivered < sample_bytes / 2) interval_ = std::min(2 * interval_, longest_interval);
    if (sample.bytes_delivered > 2 * sample_bytes) interval_ = std::max(interval_ / 4, shortest_interval);
    sample_timer_.set(now + interval_);
  }

  void try_more(Instant now) {
    if (!negotiation_.peer_takes_connections()) {
      why_not_more_ = earlier_release;
      searches_ = false;
      return;
    }
    if (now < node_.next_connection_trial) return;
    node_.next_connection_trial = now + trial_spacing;
    if (has_spare_descriptors()) {
      why_not_more_ = nullptr;
      search_.start_trial(now);
    } else {
      why_not_more_ = few_descriptors;
      search_.postpone_trial(now);
    }
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  const RailSet& rails_;
  const Negotiation& negotiation_;
  RailMessages& messages_;
  const Role role_;
  /// The number of connections is left to the search, and the channel has a transport that can have several.
  bool searches_ = false;
  ConnectionSearch search_;
  /// The control pass has acted on this number of the search's.
  std::uint32_t announced_ = 1;
  std::uint32_t wanted_by_acceptor_ = 1;
  const char* why_not_more_ = nullptr;
  std::uint64_t posted_at_last_start_ = 0;
  Instant sampled_at_;
  Duration interval_{};
  Timer sample_timer_{node_.timers(), Callback<>::to<&ConnectionTuner::on_sample_timer>(this),
                      Timer::Kind::check};
  Timer deadline_timer_{node_.timers(), Callback<>::to<&ConnectionTuner::on_deadline>(this),
                        Timer::Kind::check};
};

}  // namespace headrace::detail
