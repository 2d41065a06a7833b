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

#include "headrace/core/assert.hpp"
#include "headrace/packet/depacketizer.hpp"
#include "headrace/packet/packetizer.hpp"

namespace headrace::detail::packet {

/// The two ends have agreed on these by other means.
struct ConnectionParams {
  /// The packets to this end carry `local_id`, and those to the peer carry `peer_id`.
  std::uint64_t local_id = 0;
  std::uint64_t peer_id = 0;
  /// A packet holds at most this much, with its header. It is at least `min_packet_size`.
  std::size_t packet_size = 0;
  /// The connection fails if for this long the path passes small packets and loses large ones.
  Duration black_hole_timeout = std::chrono::seconds{2};
};

struct Counters {
  std::uint64_t packets_sent = 0;
  std::uint64_t packets_resent = 0;
  std::uint64_t probes = 0;
};

/// One end of a reliable rail. It does no I/O and reads no clock. Its owner gives it packets and the time,
/// calls `deliver` and `transmit` after each burst and each post, and calls them again by `deadline`. A peer
/// that does not answer is probed for ever, since it may only have stopped polling for a while.
template <class Sink, CongestionController Congestion>
class Connection {
 public:
  Connection(Sink& sink, const ConnectionParams& params)
      : sink_{sink}, params_{params}, tx_{params.packet_size}, rx_{sink} {
    HEADRACE_ASSERT(params.packet_size > sizeof(Header) + sizeof(ChunkFragment), "a packet can hold payload");
  }

  [[nodiscard]] const Counters& counters() const noexcept { return counters_; }
  [[nodiscard]] const Depacketizer<Sink>& rx() const noexcept { return rx_; }
  /// Returns when the peer was first sent something that it has yet to answer, or `never`.
  [[nodiscard]] Instant unanswered_since() const noexcept { return unanswered_since_; }

  bool post(FrameHeader header, ConstBytes body) noexcept {
    const bool taken = tx_.add(header, body);
    post_refused_ |= !taken;
    return taken;
  }

  std::size_t post(ChunkHeader header, const Piece& source) {
    const std::size_t taken = tx_.add(header, source);
    post_refused_ |= taken == 0;
    return taken;
  }

  /// Ignores what is not a packet of this connection. The packet may have waited for this poll for as long as
  /// `poll_delay`.
  [[gnu::always_inline]] void on_packet(Instant now, ConstBytes packet, Duration poll_delay = {}) {
    if (is_down() || packet.size() < sizeof(Header)) return;
    if (load<std::uint64_t>(packet.data()) != params_.local_id) return;
    poll_delay_ = poll_delay;
    if (!continue_run(now, packet)) on_any_packet(now, packet);
  }

  /// Passes on the frames that have arrived.
  void deliver() {
    if (is_down()) return;
    const std::uint8_t blocked_before = rx_.blocked_chunk();
    if (!rx_.deliver()) return fail(protocol_error("a frame that is too long"));
    if (blocked_before != rx_.blocked_chunk() || rx_.consumed() - reported_consumed_ >= stream_window / 4)
      ack_due_ = Instant::min();
    if (state_ == State::reset_received && !rx_.paused())
      return fail({Errc::peer_lost, "the connection was closed"});
    if (!room_freed_) return;
    room_freed_ = false;
    if (!post_refused_) return;
    post_refused_ = false;
    sink_.on_writable();
  }

  /// Sends what is due, with up to `budget` packets of data, and returns how many of those it sent.
  template <PacketOutput Output>
  std::size_t transmit(Instant now, Output& output, std::size_t budget = 64) {
    if (is_down()) return 0;
    if (now >= sent_.loss_due()) detect_losses(now);
    std::size_t count = 0;
    resume_at_ = never;
    while (count < budget) {
      const std::size_t sent = send_data(now, output, budget - count);
      if (sent == 0) break;
      count += sent;
    }
    if (count == budget) resume_at_ = now;
    if (now >= probe_due()) send_probe(now, output);
    if (now >= ack_due_) send_ack(now, output);
    return count;
  }

  /// Returns when `transmit` will next have work, if no packet comes first.
  [[nodiscard]] Instant deadline() const noexcept {
    return is_down() ? never : std::min({sent_.loss_due(), probe_due(), ack_due_, resume_at_});
  }

  /// Sends the frames that are left, and tells the peer that this end is going. None of that is sent twice.
  template <PacketOutput Output>
  void reset(Instant now, Output& output) {
    if (is_down()) return;
    enter(State::down);
    for (auto next = tx_.peek(); next && next->kind == Kind::stream && sent_.room() != 0; next = tx_.peek()) {
      if (tx_.send(output, make_header(now, sent_.next_sequence()), *next, 1) == 0) break;
      tx_.advance(*next, 1);
      sent_.on_first_send(now, *next, 1);
    }
    send_control(now, output, Kind::reset);
  }

 private:
  enum class State : std::uint8_t {
    open,
    /// The peer has closed. The connection goes down once the frames that came before are delivered.
    reset_received,
    down,
  };

  /// Counts the large packets that have been lost with none as large arriving since.
  struct BlackHole {
    std::size_t min_length = ~std::size_t{0} >> 1;
    std::size_t losses = 0;
    Instant since;
  };

  /// An acknowledgement waits this long for data to carry it.
  static constexpr Duration max_ack_delay = std::chrono::microseconds{20};
  static constexpr Duration max_probe_interval = std::chrono::milliseconds{100};

  void enter(State next) noexcept {
    HEADRACE_ASSERT(next > state_, "a connection is reset at most once, and goes down once");
    state_ = next;
  }

  [[nodiscard]] bool is_down() const noexcept { return state_ == State::down; }

  void fail(Failure why) {
    if (is_down()) return;
    enter(State::down);
    sink_.on_down(std::move(why));
  }

  [[nodiscard]] double in_packets(std::size_t bytes) const noexcept {
    return static_cast<double>(bytes) / static_cast<double>(tx_.max_chunk_payload());
  }

  /// This is header prediction. It takes a packet that says the same of this end's packets as the last one
  /// did, and holds the next bytes of a chunk. It returns false for any other, and has then changed nothing.
  [[gnu::always_inline]] bool continue_run(Instant now, ConstBytes packet) noexcept {
    const auto count_at = [&](std::size_t offset) { return load<std::uint32_t>(&packet[offset]); };
    if (load<Kind>(&packet[offsetof(Header, kind)]) != Kind::chunk ||
        packet[offsetof(Header, blocked_chunk)] != std::byte{0} || last_header_.blocked_chunk != 0 ||
        count_at(offsetof(Header, acked)) != last_header_.acked ||
        count_at(offsetof(Header, echo)) != last_header_.echo ||
        count_at(offsetof(Header, consumed)) != last_header_.consumed ||
        !rx_.try_append(count_at(offsetof(Header, sequence)), packet.subspan(sizeof(Header))))
      return false;
    on_answered();
    on_eliciting_received(now, count_at(offsetof(Header, stamp)), true);
    return true;
  }

  [[gnu::noinline]] void on_any_packet(Instant now, ConstBytes packet) {
    last_header_ = load<Header>(packet.data());
    if (!process_packet(now, last_header_, packet.subspan(sizeof(Header))))
      fail(protocol_error("an invalid packet"));
  }

  /// Returns false if the packet breaks the protocol.
  bool process_packet(Instant now, const Header& header, ConstBytes body) {
    if (header.kind < Kind::stream || header.kind > Kind::reset) return false;
    const std::uint64_t consumed_before = tx_.consumed();
    if (!tx_.on_consumed(header.consumed)) return false;
    room_freed_ |= tx_.consumed() != consumed_before;
    if (!process_ack(now, header, header.kind == Kind::ack ? body : ConstBytes{})) return false;
    if (header.kind == Kind::reset && state_ == State::open) enter(State::reset_received);
    if (header.kind == Kind::ack || header.kind == Kind::reset) return true;

    using Result = typename Depacketizer<Sink>::Result;
    const Result result = header.kind == Kind::probe ? Result::ack_now : rx_.on_data(header, body);
    on_eliciting_received(now, header.stamp, result == Result::in_order);
    needs_bitmap_ |= result == Result::dropped || header.kind == Kind::probe;
    return result != Result::invalid;
  }

  /// Records a packet that this end must acknowledge.
  void on_eliciting_received(Instant now, std::uint32_t stamp, bool in_order) noexcept {
    if (static_cast<std::int32_t>(stamp - echo_) > 0) {
      echo_ = stamp;
      echo_received_at_ = now;
      echo_poll_delay_ = poll_delay_;
    }
    if (in_order) ++packets_to_ack_;
    const bool ack_now = !in_order || packets_to_ack_ >= 8;
    ack_due_ = std::min(ack_due_, ack_now ? now : now + max_ack_delay);
  }

  void on_answered() noexcept {
    unanswered_since_ = never;
    unanswered_probes_ = 0;
  }

  /// Handles what any packet says about this end's own packets. Returns false if that is impossible.
  bool process_ack(Instant now, const Header& header, ConstBytes bitmap) {
    const int power = std::min(header.host_delay & ~clock_bit, 30);
    const Duration host_delay = poll_delay_ + std::chrono::microseconds{power != 0 ? 1LL << power : 0};
    const auto acked = sent_.on_ack(now, header, bitmap, host_delay, [&](const Payload& payload) {
      const bool ends_chunk = tx_.on_acked(payload);
      if (!ends_chunk) return;
      room_freed_ = true;
      sink_.on_released();
    });
    if (!acked) return false;
    on_answered();
    if (header.blocked_chunk != 0) peer_blocked_at_ = now;
    tx_.on_blocked_chunk(header.blocked_chunk);
    if (acked->bytes != 0) {
      congestion_.on_ack({.now = now,
                          .packets = in_packets(acked->bytes),
                          .sent = acked->latest_sent,
                          .delay = std::max(sent_.latest_rtt() - host_delay, Duration{}),
                          .window_limited = now - window_limited_at_ < 2 * sent_.rtt().timeout(),
                          .peer_clock = (header.host_delay & clock_bit) != 0},
                         sent_.rtt());
      if (acked->longest >= black_hole_.min_length) black_hole_ = {};
    }
    if (acked->bytes != 0 || header.kind == Kind::ack) detect_losses(now);
    return true;
  }

  void detect_losses(Instant now) {
    const SentPackets::Summary lost = sent_.detect_losses(now);
    // What a blocked receiver dropped says nothing about the path.
    if (lost.bytes == 0 || lost.latest_sent <= peer_blocked_at_) return;
    congestion_.on_loss({now, in_packets(lost.bytes), lost.latest_sent, sent_.latest_rtt(), true},
                        sent_.rtt());
    if (lost.longest <= min_packet_size) return;
    if (black_hole_.losses == 0) black_hole_.since = now;
    ++black_hole_.losses;
    black_hole_.min_length = std::min(black_hole_.min_length, lost.longest);
    if (black_hole_.losses >= 16 && now - black_hole_.since >= params_.black_hole_timeout) {
      fail({std::make_error_code(std::errc::message_size),
            "the path passes small packets and loses those with " + std::to_string(black_hole_.min_length) +
                " bytes of payload or more; check the MTU of every link and switch on it"});
    }
  }

  /// A probe finds a lost tail, a lost acknowledgement, or room that the peer has made and this end has not
  /// heard of.
  [[nodiscard]] Instant probe_due() const noexcept {
    if (sent_.bytes_in_flight() == 0 && !tx_.stream_blocked() && !tx_.chunks_blocked() &&
        (sent_.empty() || sent_.lost_count() != 0))
      return never;
    const Duration timeout = sent_.rtt().timeout();
    const Duration interval = (timeout + 2 * max_ack_delay) * (1 << std::min(unanswered_probes_, 16));
    return last_eliciting_at_ + std::min(interval, std::max(max_probe_interval, timeout));
  }

  /// Records a packet that the peer must acknowledge.
  void on_eliciting_sent(Instant now) noexcept {
    last_eliciting_at_ = now;
    unanswered_since_ = std::min(unanswered_since_, now);
  }

  /// Returns a lost packet that may go now. It passes over those that a blocked peer would drop.
  std::optional<std::uint64_t> next_retransmission() {
    for (std::size_t tries = sent_.lost_count(); tries != 0; --tries) {
      const auto lost = sent_.next_lost();
      if (!lost || tx_.peer_accepts(sent_.payload(*lost))) return lost;
      sent_.postpone_lost();
    }
    return std::nullopt;
  }

  /// Returns how many packets like this one congestion control lets go now.
  std::size_t allowance(Instant now, const Payload& payload) noexcept {
    const double window = congestion_.window();
    const std::size_t in_flight = sent_.bytes_in_flight();
    // A few frames go at once, since their sender may not poll again soon.
    const bool few_frames =
        payload.kind == Kind::stream && window >= 1 && in_packets(in_flight) < initial_window;
    const bool paced = now < pacer_.due() && !few_frames;
    const double unused = window - in_packets(in_flight + payload.length / 2);
    if (paced || (in_flight != 0 && unused < 0)) {
      window_limited_at_ = now;
      if (paced) resume_at_ = pacer_.due();
      return 0;
    }
    if (payload.length != tx_.max_chunk_payload()) return 1;
    const double by_pace = pacer_.allowance(now, window * congestion_.pacing_gain(), sent_.rtt().smoothed());
    return static_cast<std::size_t>(std::max(std::min(1 + unused, by_pace), 1.0));
  }

  /// Sends a lost packet, or a run of up to `limit` new ones. Returns how many it sent.
  template <PacketOutput Output>
  std::size_t send_data(Instant now, Output& output, std::size_t limit) {
    const std::optional<std::uint64_t> lost = next_retransmission();
    if (!lost && sent_.room() == 0) return 0;
    const std::optional<Payload> payload = lost ? sent_.payload(*lost) : tx_.peek();
    if (!payload) return 0;
    const std::size_t ready = lost ? 1 : std::min({limit, sent_.room(), tx_.longest_run(*payload)});
    const std::size_t allowed = std::min(ready, allowance(now, *payload));
    if (allowed == 0) return 0;
    const std::size_t count =
        tx_.send(output, make_header(now, lost.value_or(sent_.next_sequence())), *payload, allowed);
    if (count == 0) {
      resume_at_ = now + max_ack_delay;
      return 0;
    }
    if (lost) {
      sent_.on_resend(now, *lost);
      ++counters_.packets_resent;
    } else {
      tx_.advance(*payload, count);
      sent_.on_first_send(now, *payload, count);
    }
    counters_.packets_sent += count;
    pacer_.on_sent(now, in_packets(count * payload->length), congestion_.window() * congestion_.pacing_gain(),
                   sent_.rtt().smoothed());
    on_eliciting_sent(now);
    if (!rx_.has_gaps() && !needs_bitmap_) on_ack_sent();
    return count;
  }

  /// A probe that the output refuses backs off too. Otherwise a full output would keep its owner spinning.
  template <PacketOutput Output>
  void send_probe(Instant now, Output& output) {
    if (send_control(now, output, Kind::probe)) {
      sent_.take_stamp(now);
      ++counters_.probes;
    }
    on_eliciting_sent(now);
    ++unanswered_probes_;
  }

  template <PacketOutput Output>
  void send_ack(Instant now, Output& output) {
    std::array<std::uint64_t, window_packets / 64> words;
    if (send_control(now, output, Kind::ack, rx_.write_bitmap(words))) {
      on_ack_sent();
    } else {
      ack_due_ = now + max_ack_delay;
    }
  }

  template <PacketOutput Output>
  bool send_control(Instant now, Output& output, Kind kind, ConstBytes body = {}) {
    Header header = make_header(now, 0);
    header.kind = kind;
    return output.send(bytes_of(header), body);
  }

  /// The caller sets the kind.
  [[nodiscard]] Header make_header(Instant now, std::uint64_t sequence) const noexcept {
    const auto age_us = static_cast<std::uint64_t>((now - std::min(now, echo_received_at_)).count()) / 1000;
    const std::uint64_t reported_age_us = std::min<std::uint64_t>(age_us, 0xff);
    const std::uint64_t host_delay_us =
        static_cast<std::uint64_t>(echo_poll_delay_.count()) / 1000 + age_us - reported_age_us;
    return {.connection = params_.peer_id,
            .sequence = static_cast<std::uint32_t>(sequence),
            .stamp = sent_.next_stamp(),
            .acked = static_cast<std::uint32_t>(rx_.acked()),
            .echo = echo_,
            .consumed = static_cast<std::uint32_t>(rx_.consumed()),
            .echo_age = static_cast<std::uint8_t>(reported_age_us),
            .host_delay = static_cast<std::uint8_t>((64 - std::countl_zero(host_delay_us)) |
                                                    (now.time_since_epoch().count() >> 16 & clock_bit)),
            .kind = Kind::ack,
            .blocked_chunk = rx_.blocked_chunk()};
  }

  void on_ack_sent() noexcept {
    ack_due_ = never;
    packets_to_ack_ = 0;
    needs_bitmap_ = false;
    reported_consumed_ = rx_.consumed();
  }

  Sink& sink_;
  const ConnectionParams params_;
  Counters counters_;
  State state_ = State::open;

  // These members serve the sending direction.
  Packetizer tx_;
  SentPackets sent_;
  Congestion congestion_;
  Pacer pacer_;
  /// The sink is owed a call of `on_writable` when both of these are set.
  bool post_refused_ = false;
  bool room_freed_ = false;
  Instant peer_blocked_at_ = Instant::min();
  /// Congestion control last held a packet back at this time.
  Instant window_limited_at_;
  Instant resume_at_ = never;
  Instant last_eliciting_at_;
  Instant unanswered_since_ = never;
  int unanswered_probes_ = 0;
  BlackHole black_hole_;

  // These members serve the receiving direction.
  Depacketizer<Sink> rx_;
  /// This is the last packet that was processed in full.
  Header last_header_;
  std::uint32_t echo_ = 0;
  Instant echo_received_at_ = never;
  Duration echo_poll_delay_{};
  Duration poll_delay_{};
  Instant ack_due_ = never;
  unsigned packets_to_ack_ = 0;
  bool needs_bitmap_ = false;
  std::uint64_t reported_consumed_ = 0;
};

}  // namespace headrace::detail::packet
