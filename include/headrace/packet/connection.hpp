#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "headrace/packet/inbound.hpp"
#include "headrace/packet/outbound.hpp"

namespace headrace::detail::packet {

/// What the two ends have agreed by other means.
struct Terms {
  /// The number that each end's incoming packets carry.
  std::uint64_t own = 0;
  std::uint64_t peers = 0;
  /// The most that a packet holds, with its head. At least `least_packet`.
  std::size_t packet_size = 0;
  /// How long a path may pass small packets and lose large ones.
  Duration black_hole_timeout = std::chrono::seconds{2};
};

struct Counts {
  std::uint64_t packets_sent = 0;
  std::uint64_t packets_resent = 0;
  std::uint64_t probes = 0;
};

/// One end of a reliable rail. It does no I/O and reads no clock: its owner gives it packets and the time,
/// calls `deliver` and `transmit` after each burst and each post, and calls them again by `deadline`. A peer
/// that does not answer is asked for ever, since it may only be away from its poll.
template <class Sink, Controller Control>
class Connection {
 public:
  Connection(Sink& sink, const Terms& terms)
      : sink_{sink}, terms_{terms}, out_{terms.packet_size}, in_{sink} {}

  [[nodiscard]] const Counts& counts() const noexcept { return counts_; }
  [[nodiscard]] const Inbound<Sink>& inbound() const noexcept { return in_; }
  /// When the peer was first asked something that it has yet to answer, or `never`.
  [[nodiscard]] Instant unanswered_since() const noexcept { return unanswered_since_; }

  bool post(FrameHeader head, ConstBytes body) noexcept {
    const bool taken = out_.add(head, body);
    refused_ |= !taken;
    return taken;
  }

  std::size_t post(ChunkHeader place, const Piece& source) {
    const std::size_t taken = out_.add(place, source);
    refused_ |= taken == 0;
    return taken;
  }

  /// Ignores what is not a packet of this connection. It may have waited for this poll for as long as `away`.
  void on_packet(Instant now, ConstBytes packet, Duration away = {}) {
    if (down_ || packet.size() < sizeof(Head)) return;
    const auto head = load<Head>(packet.data());
    if (head.connection != terms_.own) return;
    away_ = away;
    if (!take(now, head, packet.subspan(sizeof head))) fail(bad_record("an invalid packet"));
  }

  /// Passes on the frames that have arrived.
  void deliver() {
    if (down_) return;
    const std::uint8_t was_full = in_.full_mark();
    if (!in_.deliver()) return fail(bad_record("a frame that is too long"));
    if (was_full != in_.full_mark() || in_.consumed() - told_consumed_ >= stream_window / 4)
      ack_due_ = Instant::min();
    if (reset_ && !in_.paused()) return fail({Errc::peer_lost, "the connection was closed"});
    if (std::exchange(room_, false) && std::exchange(refused_, false)) sink_.on_writable();
  }

  /// Sends what is due, up to `budget` packets of data. Gives how many that was.
  template <Port P>
  std::size_t transmit(Instant now, P& port, std::size_t budget = 64) {
    if (down_) return 0;
    if (now >= flight_.loss_due()) find_losses(now);
    std::size_t sent = 0;
    resume_ = never;
    while (sent < budget && send_data(now, port)) ++sent;
    if (sent == budget) resume_ = now;
    if (now >= probe_due() && send_bare(now, port, Kind::probe)) {
      flight_.on_probe(now);
      note_question(now);
      ++counts_.probes;
      ++unanswered_probes_;
    }
    if (now >= ack_due_) send_bare(now, port, Kind::ack);
    return sent;
  }

  /// When `transmit` will next have work, if no packet comes first.
  [[nodiscard]] Instant deadline() const noexcept {
    return down_ ? never : std::min({flight_.loss_due(), probe_due(), ack_due_, resume_});
  }

  /// Sends the frames that are left, and tells the peer that this end is going. None of that is sent twice.
  template <Port P>
  void reset(Instant now, P& port) {
    if (std::exchange(down_, true)) return;
    for (auto last = out_.peek(); last && last->kind == Kind::stream && flight_.has_numbers();
         last = out_.peek()) {
      if (!out_.send(port, head_for(now, flight_.next_sequence()), *last)) break;
      out_.advance(*last);
      flight_.on_new(now, *last);
    }
    send_bare(now, port, Kind::reset);
  }

 private:
  /// An acknowledgement waits this long for data to ride on.
  static constexpr Duration ack_delay = std::chrono::microseconds{20};
  static constexpr Duration longest_probe_interval = std::chrono::milliseconds{100};

  void fail(Failure why) {
    if (!std::exchange(down_, true)) sink_.on_down(std::move(why));
  }

  [[nodiscard]] double in_packets(std::size_t bytes) const noexcept {
    return static_cast<double>(bytes) / static_cast<double>(out_.full_payload());
  }

  bool take(Instant now, const Head& head, ConstBytes body) {
    const std::uint64_t consumed = out_.consumed();
    if (head.kind < Kind::stream || head.kind > Kind::reset || !out_.on_consumed(head.consumed)) return false;
    room_ |= out_.consumed() != consumed;
    if (!take_ack(now, head, head.kind == Kind::ack ? body : ConstBytes{})) return false;
    reset_ |= head.kind == Kind::reset;
    if (head.kind == Kind::ack || head.kind == Kind::reset) return true;

    using Verdict = typename Inbound<Sink>::Verdict;
    const Verdict verdict = head.kind == Kind::probe ? Verdict::notable : in_.on_data(head, body);
    if (static_cast<std::int32_t>(head.stamp - echo_) > 0) {
      echo_ = head.stamp;
      echo_time_ = now;
      echo_away_ = away_;
    }
    const bool hurry = verdict != Verdict::in_order || ++unacknowledged_ >= 8;
    ack_due_ = std::min(ack_due_, hurry ? now : now + ack_delay);
    needs_bitmap_ |= verdict == Verdict::dropped || head.kind == Kind::probe;
    return verdict != Verdict::invalid;
  }

  bool take_ack(Instant now, const Head& head, ConstBytes bitmap) {
    const int power = std::min(head.away & ~beat, 30);
    const Duration waited = away_ + std::chrono::microseconds{power != 0 ? 1LL << power : 0};
    const auto news = flight_.on_ack(now, head, bitmap, waited, [&](const Content& content) {
      if (!out_.on_arrived(content)) return;
      room_ = true;
      sink_.on_released();
    });
    if (!news) return false;
    unanswered_since_ = never;
    unanswered_probes_ = 0;
    if (head.full != 0) peer_was_full_ = now;
    out_.on_full(head.full);
    if (news->bytes != 0) {
      control_.on_ack(
          {now, in_packets(news->bytes), news->sent, std::max(flight_.latest_delay() - waited, Duration{}),
           now - limited_ < 2 * flight_.trip().patience(), (head.away & beat) != 0},
          flight_.trip());
      if (news->longest >= suspect_.length) suspect_ = {};
    }
    if (news->bytes != 0 || head.kind == Kind::ack) find_losses(now);
    return true;
  }

  void find_losses(Instant now) {
    const Flight::News lost = flight_.find_losses(now);
    // What a full receiver dropped says nothing about the path.
    if (lost.bytes == 0 || lost.sent <= peer_was_full_) return;
    control_.on_loss({now, in_packets(lost.bytes), lost.sent, flight_.latest_delay(), true}, flight_.trip());
    if (lost.longest <= least_packet) return;
    if (suspect_.losses++ == 0) suspect_.since = now;
    suspect_.length = std::min(suspect_.length, lost.longest);
    if (suspect_.losses >= 16 && now - suspect_.since >= terms_.black_hole_timeout) {
      fail({std::make_error_code(std::errc::message_size),
            "the path passes small packets and loses those with " + std::to_string(suspect_.length) +
                " bytes of payload or more; check the MTU of every link and switch on it"});
    }
  }

  /// The probe that finds a lost tail, a lost acknowledgement, or room that the peer has made unheard.
  [[nodiscard]] Instant probe_due() const noexcept {
    if (flight_.bytes() == 0 && !out_.stream_blocked() && !out_.peer_full() &&
        (flight_.empty() || flight_.lost_count() != 0))
      return never;
    const Duration interval =
        (flight_.trip().patience() + 2 * ack_delay) * (1 << std::min(unanswered_probes_, 16));
    return last_question_ + std::min(interval, std::max(longest_probe_interval, flight_.trip().patience()));
  }

  void note_question(Instant now) noexcept {
    last_question_ = now;
    unanswered_since_ = std::min(unanswered_since_, now);
  }

  /// A lost packet that may go now. Others must pass those that a full peer would drop.
  std::optional<std::uint64_t> next_lost() {
    for (std::size_t tries = flight_.lost_count(); tries != 0; --tries) {
      const auto lost = flight_.next_lost();
      if (!lost || out_.has_place(flight_.content(*lost))) return lost;
      flight_.postpone_lost();
    }
    return std::nullopt;
  }

  template <Port P>
  bool send_data(Instant now, P& port) {
    const std::optional<std::uint64_t> lost = next_lost();
    const std::optional<Content> content = lost                    ? flight_.content(*lost)
                                           : flight_.has_numbers() ? out_.peek()
                                                                   : std::nullopt;
    if (!content) return false;
    const double window = control_.window();
    // A few frames go at once, since their sender may not poll again soon.
    const bool few_frames =
        content->kind == Kind::stream && window >= 1 && in_packets(flight_.bytes()) < first_window;
    const bool paced = now < pacer_.due() && !few_frames;
    if (paced || (flight_.bytes() != 0 && in_packets(flight_.bytes() + content->length / 2) > window)) {
      limited_ = now;
      if (paced) resume_ = pacer_.due();
      return false;
    }
    if (!out_.send(port, head_for(now, lost.value_or(flight_.next_sequence())), *content)) {
      resume_ = now + ack_delay;
      return false;
    }
    if (lost) {
      flight_.on_again(now, *lost);
      ++counts_.packets_resent;
    } else {
      out_.advance(*content);
      flight_.on_new(now, *content);
    }
    ++counts_.packets_sent;
    pacer_.on_sent(now, in_packets(content->length), window * control_.pacing_gain(),
                   flight_.trip().smoothed());
    note_question(now);
    if (!in_.has_gaps() && !needs_bitmap_) on_ack_sent();
    return true;
  }

  template <Port P>
  bool send_bare(Instant now, P& port, Kind kind) {
    Head head = head_for(now, 0);
    head.kind = kind;
    std::array<std::uint64_t, window_packets / 64> words;
    const ConstBytes bitmap = kind == Kind::ack ? in_.bitmap(words) : ConstBytes{};
    const bool sent = port.send(bytes_of(head), bitmap);
    if (kind == Kind::ack && sent) on_ack_sent();
    // Otherwise a port that stays full would keep its owner spinning.
    if (kind == Kind::ack && !sent) ack_due_ = now + ack_delay;
    if (kind == Kind::probe && !sent) {
      note_question(now);
      ++unanswered_probes_;
    }
    return sent;
  }

  [[nodiscard]] Head head_for(Instant now, std::uint64_t sequence) const noexcept {
    const auto age = static_cast<std::uint64_t>((now - std::min(now, echo_time_)).count()) / 1000;
    const std::uint64_t told = std::min<std::uint64_t>(age, 0xff);
    const std::uint64_t away = static_cast<std::uint64_t>(echo_away_.count()) / 1000 + age - told;
    return {terms_.peers,
            static_cast<std::uint32_t>(sequence),
            flight_.next_stamp(),
            static_cast<std::uint32_t>(in_.acked()),
            echo_,
            static_cast<std::uint32_t>(in_.consumed()),
            static_cast<std::uint8_t>(told),
            static_cast<std::uint8_t>((64 - std::countl_zero(away)) |
                                      (now.time_since_epoch().count() >> 16 & beat)),
            Kind::ack,
            in_.full_mark()};
  }

  void on_ack_sent() noexcept {
    ack_due_ = never;
    unacknowledged_ = 0;
    needs_bitmap_ = false;
    told_consumed_ = in_.consumed();
  }

  /// Large packets that have been lost, with none as large arriving since.
  struct Suspect {
    std::size_t length = ~std::size_t{0} >> 1;
    std::size_t losses = 0;
    Instant since;
  };

  Sink& sink_;
  const Terms terms_;
  Counts counts_;
  bool down_ = false;
  bool reset_ = false;

  Outbound out_;
  Flight flight_;
  Control control_;
  Pacer pacer_;
  bool refused_ = false;  // a post was
  bool room_ = false;
  Instant peer_was_full_ = Instant::min();
  /// When congestion control last held a packet back.
  Instant limited_;
  Instant resume_ = never;
  Instant last_question_;
  Instant unanswered_since_ = never;
  int unanswered_probes_ = 0;
  Suspect suspect_;

  Inbound<Sink> in_;
  std::uint32_t echo_ = 0;
  Instant echo_time_ = never;
  Duration echo_away_{};
  Duration away_{};
  Instant ack_due_ = never;
  unsigned unacknowledged_ = 0;
  bool needs_bitmap_ = false;
  std::uint64_t told_consumed_ = 0;
};

}  // namespace headrace::detail::packet
