#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/core/fifo.hpp"
#include "headrace/packet/congestion.hpp"

namespace headrace::detail::packet {

/// What a packet of data holds. It is the same each time that the packet is sent.
struct Content {
  /// In the stream; or in its chunk.
  std::uint64_t position = 0;
  /// Among the stream's packets; or its chunk's.
  std::uint64_t number = 0;
  std::uint32_t length = 0;
  Kind kind = Kind::stream;
};

/// The packets that have been sent and not acknowledged, and which of them are lost. As in RACK (RFC 8985),
/// one is lost when a later transmission has arrived and a little more than a round trip has passed.
class Flight {
 public:
  [[nodiscard]] bool empty() const noexcept { return acked_ == next_; }
  [[nodiscard]] bool has_numbers() const noexcept { return next_ - acked_ < window_packets - 64; }
  [[nodiscard]] std::uint64_t next_sequence() const noexcept { return next_; }
  /// Payload that is believed to be on the path.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] const RoundTrip& trip() const noexcept { return trip_; }
  [[nodiscard]] const Content& content(std::uint64_t sequence) const noexcept {
    return records_[sequence % window_packets].content;
  }
  /// When `find_losses` may next find one.
  [[nodiscard]] Instant loss_due() const noexcept { return loss_due_; }
  [[nodiscard]] std::uint32_t next_stamp() const noexcept { return static_cast<std::uint32_t>(stamps_ + 1); }

  /// The oldest packet that is to be sent again.
  std::optional<std::uint64_t> next_lost() noexcept {
    while (!lost_.empty() && (lost_.front() < acked_ || record(lost_.front()).state != State::lost))
      lost_.pop();
    return lost_.empty() ? std::nullopt : std::optional{lost_.front()};
  }

  /// Gives up its place in line to the other lost packets.
  void postpone_lost() { lost_.push(lost_.pop()); }
  [[nodiscard]] std::size_t lost_count() const noexcept { return lost_.size(); }

  /// These three follow a transmission with `next_stamp`.
  void on_probe(Instant now) noexcept { times_[++stamps_ % times_.size()] = now; }

  void on_new(Instant now, const Content& content) {
    record(next_).content = content;
    on_again(now, next_++);
  }

  void on_again(Instant now, std::uint64_t sequence) {
    on_probe(now);
    Record& sent = record(sequence);
    sent.state = State::flying;
    sent.stamp = stamps_;
    sent.time = now;
    bytes_ += sent.content.length;
    order_.push({sequence, stamps_});
  }

  struct News {
    std::size_t bytes = 0;
    Instant sent = Instant::min();
    /// The longest packet among them.
    std::size_t longest = 0;
  };

  [[nodiscard]] Duration latest_delay() const noexcept { return delay_; }

  /// Takes what a packet says of this direction, and passes each content to `done` once it and all before it
  /// have arrived. Nothing if it acknowledges what was never sent. Up to `waited` of the round trip was spent
  /// at the ends.
  template <class Done>
  std::optional<News> on_ack(Instant now, const Head& head, ConstBytes bitmap, Duration waited, Done done) {
    const std::int64_t acked = widen(head.acked, acked_);
    const std::int64_t echo = widen(head.echo, stamps_);
    if (acked > static_cast<std::int64_t>(next_) || echo > static_cast<std::int64_t>(stamps_))
      return std::nullopt;
    News news;
    for (; static_cast<std::int64_t>(acked_) < acked; ++acked_) {
      arrive(record(acked_), news);
      done(record(acked_).content);
    }
    for (std::size_t word = 0; acked >= 0 && word < bitmap.size() / 8; ++word) {
      const std::uint64_t base = static_cast<std::uint64_t>(acked) / 64 * 64 + 64 * word;
      for (auto bits = load<std::uint64_t>(&bitmap[8 * word]); bits != 0; bits &= bits - 1) {
        const std::uint64_t sequence = base + static_cast<std::uint64_t>(std::countr_zero(bits));
        if (sequence >= next_) return std::nullopt;
        if (sequence >= acked_) arrive(record(sequence), news);
      }
    }
    if (echo > static_cast<std::int64_t>(timed_) &&
        stamps_ - static_cast<std::uint64_t>(echo) < times_.size()) {
      timed_ = static_cast<std::uint64_t>(echo);
      const Duration answer = now - times_[timed_ % times_.size()];
      delay_ = answer - std::min<Duration>(std::chrono::microseconds{head.echo_age}, answer);
      // An end that was long away from its poll says nothing about the path.
      if (waited < std::max<Duration>(delay_ / 2, std::chrono::microseconds{200})) trip_.add(now, delay_);
    }
    // Only a bitmap tells of all that has arrived, and so of what has not.
    if (head.kind == Kind::ack && echo > static_cast<std::int64_t>(overtaken_))
      overtaken_ = static_cast<std::uint64_t>(echo);
    return news;
  }

  News find_losses(Instant now) {
    News news;
    loss_due_ = never;
    const Duration limit =
        std::min(delay_, trip_.patience()) + std::min(trip_.least() * reordering_ / 4, 2 * trip_.smoothed());
    for (; !order_.empty(); order_.pop()) {
      const auto [sequence, stamp] = order_.front();
      Record& sent = record(sequence);
      if (sequence < acked_ || sent.state != State::flying || sent.stamp != stamp) continue;
      if (stamp > overtaken_) break;
      if (now < sent.time + limit) {
        loss_due_ = sent.time + limit;
        break;
      }
      sent.state = State::lost;
      bytes_ -= sent.content.length;
      lost_.push(sequence);
      add(sent, news);
    }
    return news;
  }

 private:
  enum class State : std::uint8_t { flying, lost, arrived };

  struct Record {
    Content content;
    std::uint64_t stamp = 0;
    Instant time;
    State state = State::arrived;
  };

  struct Transmission {
    std::uint64_t sequence = 0;
    std::uint64_t stamp = 0;
  };

  Record& record(std::uint64_t sequence) noexcept { return records_[sequence % window_packets]; }

  static void add(const Record& sent, News& news) noexcept {
    news.bytes += sent.content.length;
    news.sent = std::max(news.sent, sent.time);
    news.longest = std::max<std::size_t>(news.longest, sent.content.length);
  }

  void arrive(Record& sent, News& news) noexcept {
    if (sent.state == State::arrived) return;
    if (sent.state == State::flying) bytes_ -= sent.content.length;
    // It was only late: this path reorders.
    if (sent.state == State::lost) reordering_ = std::min(reordering_ + 1, 64);
    sent.state = State::arrived;
    add(sent, news);
  }

  std::vector<Record> records_ = std::vector<Record>(window_packets);
  std::uint64_t acked_ = 0;
  std::uint64_t next_ = 0;
  std::size_t bytes_ = 0;
  /// By stamp. An entry is stale once its packet has arrived, or has been sent again.
  Fifo<Transmission> order_;
  Fifo<std::uint64_t> lost_;
  /// When each recent stamp was sent.
  std::vector<Instant> times_ = std::vector<Instant>(2 * window_packets);
  std::uint64_t stamps_ = 0;
  /// The latest stamp that has given a round trip, and the latest that a bitmap has accounted for.
  std::uint64_t timed_ = 0;
  std::uint64_t overtaken_ = 0;
  RoundTrip trip_;
  Duration delay_{};
  /// How late a packet may be, in quarters of the least round trip.
  int reordering_ = 1;
  Instant loss_due_ = never;
};

}  // namespace headrace::detail::packet
