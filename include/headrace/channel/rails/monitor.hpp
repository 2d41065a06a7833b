#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/channel/rails/bundle.hpp"

namespace headrace::detail {

/// Acknowledgements and probes: it tells the peer what each rail has delivered, learns the same from
/// the peer, and notices a rail that has gone silent. It is idle when nothing is unacknowledged.
class Monitor {
 public:
  /// `setup` is scheduled when a lane has failed.
  Monitor(Engine& engine, Bundle& bundle, Task& service, Task& setup) noexcept
      : engine_{engine},
        bundle_{bundle},
        service_{service},
        setup_{setup},
        own_cpu_{engine.cpu_rail_time()} {}

  /// The peer wants its chunks acknowledged. Some may have passed the frame that says so.
  void start_acknowledging() noexcept {
    acknowledges_ = true;
    report_news();
  }

  void on_chunk_placed(Lane& lane, std::size_t length) noexcept {
    ++lane.run.chunks_in;
    lane.run.bytes_in += length;
    if (acknowledges_) want_ack(lane);
  }

  void on_numbered_frame(Lane& lane, std::size_t body) noexcept {
    lane.run.bytes_in += sizeof(FrameHeader) + body;
    if (lane.run.bytes_in - lane.run.bytes_in_reported >= RailEstimate::least_chunk) want_ack(lane);
  }

  /// Every lane with news answers, since one on which this end is slow to read must not seem dead.
  void on_probe(Lane& probed) noexcept {
    probed.run.bytes_in += sizeof(FrameHeader);
    report_news();
  }

  /// False if it is invalid.
  bool on_ack(Lane& lane, FrameHeader head, const Acknowledgement& ack) {
    Lane::Run& run = lane.run;
    RailEstimate& estimate = lane.schedule.estimate;
    if (!bundle_.scheduled() || head.word > estimate.sent() || ack.chunks < run.acknowledged ||
        ack.chunks > run.settled + lane.posted.size()) {
      return false;
    }
    const Instant now = engine_.timers().now();
    Scheduler& scheduler = bundle_.scheduler();
    const std::uint64_t delivered =
        estimate.on_acked(now, head.word, scheduler.queue(now), scheduler.standing(lane.schedule, now));
    run.acknowledged = ack.chunks;
    lane.settle();
    if (delivered != 0) run.silence.on_answer();
    if (delivered != 0 && lane.healthy() && !std::exchange(lane.schedule.usable, true))
      bundle_.on_lanes_changed();
    if (scheduler.mode() == ScheduleMode::offload_first) count_cpu(ack.cpu_rail_time, now);
    if (bundle_.striped() && !tick_.running()) tick_.set(now + interval());
    return bundle_.on_acknowledged(sequence_of(head), delivered, now);
  }

  /// Sends the acknowledgements and probes that are due. They get a full rail's room before other frames.
  void send_due() {
    if (!std::exchange(any_due_, false)) return;
    for (const auto& lane : bundle_.lanes()) {
      if (lane->run.ack_due && lane->rail) send_ack(*lane);
      if (lane->run.probe_due && lane->rail) send_probe(*lane);
    }
  }

  /// Watches what has just been sent.
  void watch() {
    if (bundle_.striped() && !tick_.running() && bundle_.unsettled()) tick_.set_in(interval());
  }

  /// Asks the lanes that have come into service for an answer, which also times them.
  void probe_new_lanes() {
    for (const auto& lane : bundle_.lanes()) {
      if (!lane->healthy() || lane->schedule.estimate.sent() != 0) continue;
      lane->run.silence.doubt();
      probe(*lane);
    }
  }

 private:
  [[nodiscard]] Duration interval() const noexcept {
    return engine_.options.schedule.rail_timeout / Silence::ticks;
  }

  void report_news() noexcept {
    for (const auto& lane : bundle_.lanes()) {
      if (lane->run.bytes_in != lane->run.bytes_in_reported) want_ack(*lane);
    }
  }

  void want_ack(Lane& lane) noexcept {
    any_due_ = lane.run.ack_due = true;
    engine_.schedule(service_);
  }

  void send_ack(Lane& lane) {
    const Acknowledgement ack{lane.run.chunks_in,
                              static_cast<std::uint64_t>(engine_.cpu_rail_time().count())};
    const FrameHeader head =
        with_sequence(frame_header(FrameType::ack, lane.run.bytes_in), bundle_.frames_received());
    lane.run.ack_due = !lane.rail->post(head, bytes_of(ack));
    any_due_ |= lane.run.ack_due;
    if (!lane.run.ack_due) lane.run.bytes_in_reported = lane.run.bytes_in;
    engine_.note_posted();
  }

  /// Both counts are of the whole node, so its channels share the budget.
  void count_cpu(std::uint64_t peers_total, Instant now) noexcept {
    const Duration own = engine_.cpu_rail_time();
    bundle_.scheduler().on_cpu_used(false, own - std::exchange(own_cpu_, own), now);
    // Acknowledgements on different lanes come in any order.
    if (peers_cpu_ != 0 && peers_total > peers_cpu_) {
      const auto used =
          static_cast<std::int64_t>(std::min<std::uint64_t>(peers_total - peers_cpu_, 1'000'000'000));
      bundle_.scheduler().on_cpu_used(true, Duration{used}, now);
    }
    peers_cpu_ = std::max(peers_cpu_, peers_total);
  }

  void send_probe(Lane& lane) {
    lane.run.probe_due = !lane.rail->post(frame_header(FrameType::probe, 0), {});
    any_due_ |= lane.run.probe_due;
    if (!lane.run.probe_due)
      lane.schedule.estimate.on_sent(engine_.timers().now(), sizeof(FrameHeader), true);
    engine_.note_posted();
  }

  /// The silence counts from now even if the rail is too full to take the probe, as a dead one may be.
  void probe(Lane& lane) {
    send_probe(lane);
    lane.run.silence.on_probe();
    if (!tick_.running()) tick_.set_in(interval());
  }

  /// The ticks stop when every lane has a probe unanswered, and start again with the first answer.
  void on_tick() {
    const Lanes& lanes = bundle_.lanes();
    const auto answered = [](const auto& lane) { return lane->healthy() && lane->run.silence.answered(); };
    const bool any_answered = std::any_of(lanes.begin(), lanes.end(), answered);
    const Duration timeout = engine_.options.schedule.rail_timeout;
    const bool unsettled = bundle_.unsettled();
    bool watching = false;
    for (const auto& lane : lanes) {
      if (!lane->healthy()) continue;
      if (lane->run.silence.tick(any_answered, timeout, lane->schedule.estimate)) {
        lane->run.failure = {Errc::host_lost,
                             "it was silent for " + format_duration(timeout) + " while another answered"};
        engine_.schedule(setup_);
      }
      if (unsettled) lane->run.silence.doubt();
      watching |= lane->run.silence.doubted();
    }
    for (const auto& lane : lanes) {
      if (watching && lane->healthy() && !lane->run.silence.probed()) probe(*lane);
    }
  }

  Engine& engine_;
  Bundle& bundle_;
  Task& service_;
  Task& setup_;
  bool acknowledges_ = false;
  bool any_due_ = false;
  Duration own_cpu_;
  std::uint64_t peers_cpu_ = 0;
  Timer tick_{engine_.timers(), Callback<>::to<&Monitor::on_tick>(this)};
};

}  // namespace headrace::detail
