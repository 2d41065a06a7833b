#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/packet/congestion.hpp"

namespace headrace::detail::packet {

/// Says what a packet of data holds, which is the same each time that the packet is sent.
struct Payload {
  /// This is the offset in the stream, or in the chunk.
  std::uint64_t position = 0;
  /// This is the packet's number among the stream's packets, or the number of its chunk.
  std::uint64_t number = 0;
  std::uint32_t length = 0;
  Kind kind = Kind::stream;
};

/// Tracks the packets that have been sent and not acknowledged, and finds which of them are lost. As in RACK
/// (RFC 8985), one is lost when a later transmission has arrived and a little more than a round trip has
/// passed.
class SentPackets {
 public:
  [[nodiscard]] bool empty() const noexcept { return acked_ == next_sequence_; }
  /// Returns for how many new packets the window has sequence numbers.
  [[nodiscard]] std::size_t room() const noexcept { return window_packets - 64 - (next_sequence_ - acked_); }
  [[nodiscard]] std::uint64_t next_sequence() const noexcept { return next_sequence_; }
  /// Returns the size of the payload that is believed to be on the path.
  [[nodiscard]] std::size_t bytes_in_flight() const noexcept { return bytes_in_flight_; }
  [[nodiscard]] const RttEstimator& rtt() const noexcept { return rtt_; }
  [[nodiscard]] const Payload& payload(std::uint64_t sequence) const noexcept {
    return records_[sequence % window_packets].payload;
  }
  /// Returns when `detect_losses` may next find a loss.
  [[nodiscard]] Instant loss_due() const noexcept { return loss_due_; }
  [[nodiscard]] std::uint32_t next_stamp() const noexcept {
    return static_cast<std::uint32_t>(last_stamp_ + 1);
  }

  /// Returns the oldest packet that is to be sent again.
  std::optional<std::uint64_t> next_lost() noexcept {
    while (!lost_.empty() && (lost_.front() < acked_ || record(lost_.front()).state != State::lost))
      lost_.pop();
    return lost_.empty() ? std::nullopt : std::optional{lost_.front()};
  }

  /// Moves that packet behind the other lost ones.
  void postpone_lost() { lost_.push(lost_.pop()); }
  [[nodiscard]] std::size_t lost_count() const noexcept { return lost_.size(); }

  /// Each transmission with `next_stamp` is followed by one of these three calls. This one is for a probe.
  void take_stamp(Instant now) noexcept {
    ++last_stamp_;
    stamp_times_[last_stamp_ % kept_stamps] = now;
  }

  /// Records a run of `count` new packets, each of which has taken a stamp.
  void on_first_send(Instant now, const Payload& first, std::size_t count) {
    for (std::size_t index = 0; index < count; ++index) {
      HEADRACE_ASSERT(room() != 0 && record(next_sequence_).state == State::acked,
                      "a new packet takes a free record");
      take_stamp(now);
      // The record is written whole and not read, since it has left the cache since its last use.
      record(next_sequence_) = {
          {first.position + index * first.length, first.number, first.length, first.kind},
          last_stamp_,
          now,
          State::in_flight};
      transmissions_.push({next_sequence_, last_stamp_});
      ++next_sequence_;
    }
    bytes_in_flight_ += count * first.length;
  }

  void on_resend(Instant now, std::uint64_t sequence) {
    Record& sent = record(sequence);

    take_stamp(now);
    enter(sent, State::in_flight);
    sent.stamp = last_stamp_;
    sent.time = now;

    transmissions_.push({sequence, last_stamp_});
  }

  /// Sums up the packets that were found to have arrived, or to be lost.
  struct Summary {
    std::size_t bytes = 0;
    Instant latest_sent = Instant::min();
    /// This is the length of the longest payload among them.
    std::size_t longest = 0;
  };

  [[nodiscard]] Duration latest_rtt() const noexcept { return latest_rtt_; }

  /// Takes what a packet says of this direction, and passes each payload to `on_acked` once it and all before
  /// it have arrived. Returns nothing if it acknowledges what was never sent. Up to `host_delay` of the round
  /// trip was spent at the two ends.
  template <class OnAcked>
  std::optional<Summary> on_ack(Instant now, const Header& header, ConstBytes bitmap, Duration host_delay,
                                OnAcked on_acked) {
    const std::int64_t acked = widen(header.acked, acked_);
    const std::int64_t echo = widen(header.echo, last_stamp_);
    if (acked > static_cast<std::int64_t>(next_sequence_) || echo > static_cast<std::int64_t>(last_stamp_))
      return std::nullopt;
    Summary summary;
    for (; static_cast<std::int64_t>(acked_) < acked; ++acked_) {
      mark_acked(record(acked_), summary);
      on_acked(record(acked_).payload);
    }
    for (std::size_t word = 0; acked >= 0 && word < bitmap.size() / 8; ++word) {
      const std::uint64_t base = static_cast<std::uint64_t>(acked) / 64 * 64 + 64 * word;
      for (auto bits = load<std::uint64_t>(&bitmap[8 * word]); bits != 0; bits &= bits - 1) {
        const std::uint64_t sequence = base + static_cast<std::uint64_t>(std::countr_zero(bits));
        if (sequence >= next_sequence_) return std::nullopt;
        if (sequence >= acked_) mark_acked(record(sequence), summary);
      }
    }
    if (echo > static_cast<std::int64_t>(sampled_stamp_) &&
        last_stamp_ - static_cast<std::uint64_t>(echo) < kept_stamps) {
      sampled_stamp_ = static_cast<std::uint64_t>(echo);
      const Duration elapsed = now - stamp_times_[sampled_stamp_ % kept_stamps];
      latest_rtt_ = elapsed - std::min<Duration>(std::chrono::microseconds{header.echo_age}, elapsed);
      // If an end went long without polling, the sample says nothing about the path.
      if (host_delay < std::max<Duration>(latest_rtt_ / 2, std::chrono::microseconds{200}))
        rtt_.add_sample(now, latest_rtt_);
    }
    // Only a bitmap tells of all that has arrived, and so of what has not.
    if (header.kind == Kind::ack && echo > static_cast<std::int64_t>(bitmap_stamp_))
      bitmap_stamp_ = static_cast<std::uint64_t>(echo);
    return summary;
  }

  Summary detect_losses(Instant now) {
    Summary summary;
    loss_due_ = never;
    const Duration limit = std::min(latest_rtt_, rtt_.timeout()) +
                           std::min(rtt_.minimum() * reorder_window_ / 4, 2 * rtt_.smoothed());
    for (; !transmissions_.empty(); transmissions_.pop()) {
      const auto [sequence, stamp] = transmissions_.front();
      Record& sent = record(sequence);
      if (sequence < acked_ || sent.state != State::in_flight || sent.stamp != stamp) continue;
      if (stamp > bitmap_stamp_) break;
      if (now < sent.time + limit) {
        loss_due_ = sent.time + limit;
        break;
      }
      enter(sent, State::lost);
      lost_.push(sequence);
      add_to_summary(sent, summary);
    }
    return summary;
  }

 private:
  static constexpr std::size_t kept_stamps = 2 * window_packets;

  enum class State : std::uint8_t { in_flight, lost, acked };

  struct Record {
    Payload payload;
    std::uint64_t stamp = 0;
    Instant time;
    State state = State::acked;
  };

  struct Transmission {
    std::uint64_t sequence = 0;
    std::uint64_t stamp = 0;
  };

  Record& record(std::uint64_t sequence) noexcept { return records_[sequence % window_packets]; }

  static void add_to_summary(const Record& sent, Summary& summary) noexcept {
    summary.bytes += sent.payload.length;
    summary.latest_sent = std::max(summary.latest_sent, sent.time);
    summary.longest = std::max<std::size_t>(summary.longest, sent.payload.length);
  }

  void enter(Record& sent, State next) noexcept {
    HEADRACE_ASSERT(next != sent.state && (next != State::lost || sent.state == State::in_flight),
                    "a packet is in flight once at a time, and can be lost only then");
    if (sent.state == State::in_flight) bytes_in_flight_ -= sent.payload.length;
    if (next == State::in_flight) bytes_in_flight_ += sent.payload.length;
    sent.state = next;
  }

  void mark_acked(Record& sent, Summary& summary) noexcept {
    if (sent.state == State::acked) return;

    // The packet was only late, so this path reorders.
    if (sent.state == State::lost) reorder_window_ = std::min(reorder_window_ + 1, 64);
    enter(sent, State::acked);
    add_to_summary(sent, summary);
  }

  std::vector<Record> records_ = std::vector<Record>(window_packets);
  std::uint64_t acked_ = 0;
  std::uint64_t next_sequence_ = 0;
  std::size_t bytes_in_flight_ = 0;
  /// These are in the order of their stamps. An entry is stale once its packet has arrived, or has been sent
  /// again.
  Fifo<Transmission> transmissions_;
  Fifo<std::uint64_t> lost_;
  /// This holds the time at which each recent stamp was sent.
  std::vector<Instant> stamp_times_ = std::vector<Instant>(kept_stamps);
  std::uint64_t last_stamp_ = 0;
  /// These are the latest stamp that has given a sample, and the latest that a bitmap has accounted for.
  std::uint64_t sampled_stamp_ = 0;
  std::uint64_t bitmap_stamp_ = 0;
  RttEstimator rtt_;
  Duration latest_rtt_{};
  /// A packet may be this many quarters of the minimum round trip late.
  int reorder_window_ = 1;
  Instant loss_due_ = never;
};

}  // namespace headrace::detail::packet
