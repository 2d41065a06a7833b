#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/channel/rails/rail_set.hpp"

namespace headrace::detail {

/// Sends and receives acknowledgements and probes. It tells the peer what each rail has delivered, learns the
/// same from the peer, and fails a rail that has gone silent. It is idle when nothing is unacknowledged.
class RailMonitor {
 public:
  RailMonitor(NodeImpl& node, ChannelTasks& tasks, RailSet& rails) noexcept
      : node_{node}, tasks_{tasks}, rails_{rails}, own_cpu_time_{node.cpu_rail_time()} {}

  /// Call this when the peer wants its chunks acknowledged. Some may have overtaken the frame that says so.
  /// Acknowledgements stop when `limit` chunks have come, except on extra connections.
  void start_acknowledging(std::uint64_t limit = Lane::all_chunks) noexcept {
    chunk_limit_ = limit;
    acknowledge_all_lanes();
  }

  void on_chunk_placed(Lane& lane, std::size_t length) noexcept {
    ++lane.acks.chunks_received;
    lane.acks.bytes_received += length;
    lane.acks.silence.on_chunk_received();
    if (acknowledges(lane)) request_ack(lane);
  }

  void on_numbered_frame(Lane& lane, std::size_t body_size) noexcept {
    RailAcks& acks = lane.acks;
    acks.bytes_received += sizeof(FrameHeader) + body_size;
    if (acks.bytes_received - acks.bytes_acknowledged >= RailEstimate::min_chunk) request_ack(lane);
  }

  /// Every lane with news answers, since one on which this end is slow to read must not seem dead.
  void on_probe(Lane& probed) noexcept {
    probed.acks.bytes_received += sizeof(FrameHeader);
    request_ack(probed);
    acknowledge_all_lanes();
  }

  /// It gives false if the acknowledgement is invalid.
  bool on_ack(Lane& lane, FrameHeader header, const Acknowledgement& ack) {
    RailEstimate& estimate = lane.schedule.estimate;
    if (!rails_.expects_acks(lane) || !lane.is_valid_ack(ack.chunks)) return false;
    if (!rails_.measures(lane)) {
      lane.on_acknowledged(ack.chunks);
      // It may answer a probe from before the rail went plain. The lane gets no other while that is open.
      lane.acks.silence.on_answer();
      rails_.on_unmeasured_acknowledged(header.word);
      return true;
    }
    if (header.word > estimate.sent()) return false;
    const Instant now = node_.timers().now();
    Scheduler& scheduler = rails_.scheduler();
    const std::uint64_t delivered = estimate.on_acked(now, header.word, scheduler.target_queue_delay(now),
                                                      scheduler.contention(lane.schedule, now));
    lane.on_acknowledged(ack.chunks);
    if (delivered != 0) lane.acks.silence.on_answer();
    if (delivered != 0 && lane.healthy() && !lane.schedule.usable && !lane.retiring()) {
      lane.schedule.usable = true;
      rails_.on_lanes_changed();
      // The dialler must learn that an outage is over, or it would add the next one to it.
      tasks_.request_control("a new rail has answered");
    }
    if (scheduler.mode() == ScheduleMode::offload_first) count_cpu_time(ack.cpu_rail_time, now);
    if (rails_.may_lose_rail() && !tick_.running()) tick_.set(now + tick_interval());
    return rails_.on_acknowledged(sequence_of(header), delivered, now);
  }

  /// Sends the acknowledgements and probes that are due. They get a full rail's room before other frames.
  void send_due() {
    if (!any_due_) return;
    any_due_ = false;
    for (const auto& lane : rails_.lanes()) {
      if (lane->acks.ack_due && lane->has_rail()) send_ack(*lane);
      if (lane->acks.probe_due && lane->has_rail()) send_probe(*lane);
    }
  }

  /// Starts to watch for silence, if what has just been sent needs that.
  void watch() {
    if (rails_.may_lose_rail() && !tick_.running() && rails_.has_unacknowledged())
      tick_.set_in(tick_interval());
    rails_.avoid_needless_spin();
  }

  /// Asks the lanes that have come into service for an answer, which also times them.
  void probe_new_lanes() {
    for (const auto& lane : rails_.lanes()) {
      if (!lane->healthy() || !is_dispensable(*lane) || lane->schedule.estimate.sent() != 0) continue;
      lane->acks.silence.mark_suspect();
      probe(*lane);
    }
  }

 private:
  /// While every rail is heard from, probes go no more often than they can pass through the queues. In an
  /// incast they would otherwise outnumber the chunks.
  [[nodiscard]] Duration tick_interval() const noexcept {
    const Duration shortest = node_.options.schedule.rail_timeout / SilenceDetector::ticks;
    return std::clamp(queue_while_heard_, shortest, 4 * shortest);
  }

  [[nodiscard]] bool acknowledges(const Lane& lane) const noexcept {
    return lane.acks.chunks_received < chunk_limit_ || lane.extra();
  }

  [[nodiscard]] bool is_dispensable(const Lane& lane) const noexcept {
    return rails_.striped() || lane.extra();
  }
  [[nodiscard]] bool is_watched(const Lane& lane) const noexcept {
    return lane.healthy() && rails_.measures(lane);
  }

  void acknowledge_all_lanes() noexcept {
    for (const auto& lane : rails_.lanes()) {
      if (acknowledges(*lane) && lane->acks.bytes_received != lane->acks.bytes_acknowledged)
        request_ack(*lane);
    }
  }

  void request_ack(Lane& lane) noexcept {
    lane.acks.ack_due = true;
    any_due_ = true;
    tasks_.request_transmit("an acknowledgement is due");
  }

  void send_ack(Lane& lane) {
    RailAcks& acks = lane.acks;
    const Acknowledgement ack{acks.chunks_received,
                              static_cast<std::uint64_t>(node_.cpu_rail_time().count())};
    const FrameHeader header =
        with_sequence(frame_header(FrameType::ack, acks.bytes_received), rails_.frames_received());
    const bool sent = lane.post_frame(header, bytes_of(ack));
    acks.ack_due = !sent;
    any_due_ |= !sent;
    if (sent) acks.bytes_acknowledged = acks.bytes_received;
    node_.on_posted();
  }

  void send_probe(Lane& lane) {
    const bool sent = lane.post_frame(frame_header(FrameType::probe, 0), {});
    lane.acks.probe_due = !sent;
    any_due_ |= !sent;
    if (sent) lane.count_probe();
    if (sent) lane.schedule.estimate.on_sent(node_.timers().now(), sizeof(FrameHeader), true);
    node_.on_posted();
  }

  /// Both counts are of the whole node, so its channels share the budget.
  void count_cpu_time(std::uint64_t peers_total, Instant now) noexcept {
    const Duration own_total = node_.cpu_rail_time();
    rails_.scheduler().on_cpu_used(false, own_total - own_cpu_time_, now);
    own_cpu_time_ = own_total;
    // Acknowledgements on different lanes come in any order.
    if (peers_cpu_time_ != 0 && peers_total > peers_cpu_time_) {
      const auto used =
          static_cast<std::int64_t>(std::min<std::uint64_t>(peers_total - peers_cpu_time_, 1'000'000'000));
      rails_.scheduler().on_cpu_used(true, Duration{used}, now);
    }
    peers_cpu_time_ = std::max(peers_cpu_time_, peers_total);
  }

  /// The silence counts from now even if the rail is too full to take the probe, as a dead one may be.
  void probe(Lane& lane) {
    send_probe(lane);
    lane.acks.silence.on_probe();
    if (!tick_.running()) tick_.set_in(tick_interval());
  }

  /// The ticks stop when every lane has a probe unanswered, and start again with the first answer.
  void on_tick() {
    const Lanes& lanes = rails_.lanes();
    // These are the first lanes of up to two rails of which some connection has answered.
    const Lane* answered = nullptr;
    const Lane* also_answered = nullptr;
    for (const auto& lane : lanes) {
      if (is_watched(*lane) && lane->acks.silence.answered() && lane->first != answered)
        also_answered = std::exchange(answered, lane->first);
    }
    const Duration timeout = node_.options.schedule.rail_timeout;
    const bool unacknowledged = rails_.has_unacknowledged();
    rails_.observe_progress(node_.timers().now());
    const Duration queue = rails_.scheduler().longest_queue();
    const auto unheard = [&](const auto& lane) { return is_watched(*lane) && !lane->acks.silence.heard(); };
    const bool all_heard = std::none_of(lanes.begin(), lanes.end(), unheard);
    queue_while_heard_ = all_heard && unacknowledged ? queue : Duration{};
    bool watching = false;
    for (const auto& lane : lanes) {
      if (!is_watched(*lane)) continue;
      // A rail's own extra connections do not count against it, since they cannot take its place.
      const bool another_answered = (answered == lane.get() ? also_answered : answered) != nullptr;
      const bool silent = lane->acks.silence.tick(another_answered, timeout, lane->schedule.estimate, queue);
      if (silent && is_dispensable(*lane))
        lane->fail(
            {Errc::host_lost, "it was silent for " + format_duration(timeout) + " while another answered"});
      if (unacknowledged) lane->acks.silence.mark_suspect();
      watching |= lane->acks.silence.suspect();
    }
    for (const auto& lane : lanes) {
      if (watching && is_watched(*lane) && !lane->acks.silence.probed()) probe(*lane);
    }
    rails_.avoid_needless_spin();
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  std::uint64_t chunk_limit_ = 0;
  /// Some lane has an acknowledgement or a probe due.
  bool any_due_ = false;
  /// This is the longest queue at the last tick, or zero if some rail had not been heard from.
  Duration queue_while_heard_{};
  Duration own_cpu_time_;
  std::uint64_t peers_cpu_time_ = 0;
  Timer tick_{node_.timers(), Callback<>::to<&RailMonitor::on_tick>(this)};
};

}  // namespace headrace::detail
