#pragma once

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include "headrace/core/bytes.hpp"
#include "headrace/core/callback.hpp"
#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/core/socket.hpp"
#include "headrace/core/time.hpp"
#include "headrace/core/timer.hpp"

// The kernel sends no keep-alive while a socket has bytes to send, and TCP_USER_TIMEOUT takes a stopped
// peer's closed window for silence. So this file watches a socket's output through TCP_INFO.
namespace headrace::detail {

/// Any path carries a segment of this size.
inline constexpr std::size_t small_tcp_segment = 536;

/// Holds what the kernel knows of a connection's output at one moment.
struct TcpSample {
  /// These bytes are written and not acknowledged, whether or not they have been sent.
  std::size_t outstanding = 0;
  std::uint64_t acknowledged = 0;
  /// This changes with each retransmission and each probe of the window.
  std::uint32_t attempts = 0;
  std::uint32_t segments_received = 0;
  std::uint32_t path_mtu = 0;
  /// The peer has no room, so the kernel only probes.
  bool window_closed = false;
  /// Some segment or probe has had no answer yet.
  bool awaits_answer = false;
  /// Nothing was sent, and no acknowledgement came, for this long.
  Duration quiet{};
  Duration since_acknowledgement{};
  Duration round_trip{};
  /// It is zero if the kernel does not say.
  Duration least_round_trip{};
  /// The peer has room for less than a segment.
  bool window_small = false;
};

/// The result is empty where the kernel, or a sandbox in its place, does not say enough.
inline std::optional<TcpSample> sample_tcp(const Fd& socket) noexcept {
  // The C library's `tcp_info` ends before these fields, and the kernel's header clashes with it.
  constexpr std::size_t bytes_acked = 120;
  constexpr std::size_t segs_in = 140;
  constexpr std::size_t min_rtt = 148;
  constexpr std::size_t snd_wnd = 228;
  std::array<std::byte, 512> bytes{};
  socklen_t size = bytes.size();
  int outstanding = 0;
  if (::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, bytes.data(), &size) != 0 || size <= segs_in ||
      ::ioctl(socket.get(), SIOCOUTQ, &outstanding) != 0) {
    return {};
  }
  tcp_info info{};
  std::memcpy(&info, bytes.data(), sizeof info);
  return TcpSample{
      .outstanding = static_cast<std::size_t>(outstanding),
      .acknowledged = load<std::uint64_t>(&bytes[bytes_acked]),
      .attempts = info.tcpi_total_retrans + info.tcpi_retransmits + info.tcpi_probes,
      .segments_received = load<std::uint32_t>(&bytes[segs_in]),
      .path_mtu = info.tcpi_pmtu,
      .window_closed = size > snd_wnd ? load<std::uint32_t>(&bytes[snd_wnd]) == 0 : info.tcpi_unacked == 0,
      .awaits_answer = info.tcpi_unacked != 0 || info.tcpi_probes != 0,
      .quiet = std::chrono::milliseconds{std::min(info.tcpi_last_data_sent, info.tcpi_last_ack_recv)},
      .since_acknowledgement = std::chrono::milliseconds{info.tcpi_last_ack_recv},
      .round_trip = std::chrono::microseconds{info.tcpi_rtt},
      .least_round_trip =
          std::chrono::microseconds{std::min(load<std::uint32_t>(&bytes[min_rtt]), info.tcpi_rtt)},
      .window_small = size > snd_wnd && load<std::uint32_t>(&bytes[snd_wnd]) < info.tcpi_snd_mss};
}

/// Decides from samples when a connection's output has stalled for good. The kernel learns that a path has
/// healed only at its next attempt, so the verdict waits for one that is made after the timeout.
class TcpStallDetector {
 public:
  enum class State : std::uint8_t {
    /// Nothing is outstanding.
    idle,
    /// Output has moved within the timeout.
    moving,
    /// The peer has no room, and has answered the kernel's last probe.
    held_by_peer,
    /// The timeout has passed, and the kernel has yet to try again.
    overdue,
    /// The kernel has tried again, and the answer may be on its way.
    last_attempt,
    stalled,
  };

  explicit TcpStallDetector(Duration timeout) noexcept : timeout_{timeout} {}

  [[nodiscard]] State state() const noexcept { return state_; }

  /// Samples must come this often while output moves.
  [[nodiscard]] Duration interval() const noexcept {
    return std::min<Duration>(timeout_ / 8, std::chrono::seconds{1});
  }

  /// Returns when the next sample is due, which is never once the state is `idle` or `stalled`.
  Instant on_sample(const TcpSample& sample, Instant now) noexcept {
    if (sample.outstanding == 0) {
      state_ = State::idle;
    } else if (sample.window_closed && shows_life(sample, now)) {
      state_ = State::held_by_peer;
    } else if (state_ == State::held_by_peer) {
      // Probes are far apart, so an outage may have begun at any time up to the one that has gone unanswered.
      start_timeout(sample, now);
    } else if (state_ == State::idle || shows_life(sample, now)) {
      start_timeout(sample, now - std::min(sample.quiet, interval()));
    } else {
      advance(sample, now);
    }
    last_ = sample;
    last_time_ = now;
    if (state_ == State::idle || state_ == State::stalled) return never;
    if (state_ == State::held_by_peer) return now + interval();
    if (state_ == State::moving) return std::min(now + interval(), after(since_, timeout_));
    return now + (state_ == State::overdue ? interval() / 4 : answer_time + 2 * sample.round_trip);
  }

  /// Says why the connection is given up, once it has stalled.
  [[nodiscard]] Failure failure() const {
    std::string reason = "the other host has acknowledged nothing for " +
                         format_duration(last_time_ - since_) + ", with " +
                         std::to_string(last_.outstanding) + " bytes outstanding";
    if (!last_.window_closed && last_.outstanding > small_tcp_segment) {
      const bool heard = last_.segments_received != segments_at_start_;
      reason += heard ? "; its own packets arrive, so the path may drop large ones"
                      : "; if it is up, the path may drop large packets";
      reason += ": check that every hop has an MTU of at least " + std::to_string(last_.path_mtu);
    }
    return {Errc::host_lost, reason};
  }

 private:
  static constexpr Duration answer_time = std::chrono::milliseconds{100};

  [[nodiscard]] bool shows_life(const TcpSample& sample, Instant now) const noexcept {
    if (sample.acknowledged != last_.acknowledged) return true;
    return sample.window_closed && (!sample.awaits_answer || sample.since_acknowledgement < now - last_time_);
  }

  void start_timeout(const TcpSample& sample, Instant since) noexcept {
    state_ = State::moving;
    since_ = since;
    segments_at_start_ = sample.segments_received;
  }

  void advance(const TcpSample& sample, Instant now) noexcept {
    const Duration length = now - since_;
    // Back-off at most doubles the time, so by then a kernel that counts no attempt cannot make one.
    const bool cannot_try = !sample.window_closed && length / 2 > timeout_;
    if (state_ == State::last_attempt) {
      state_ = State::stalled;
    } else if (cannot_try || (state_ == State::overdue && sample.attempts != last_.attempts)) {
      state_ = State::last_attempt;
    } else if (length >= timeout_) {
      state_ = State::overdue;
    }
  }

  Duration timeout_;
  State state_ = State::idle;
  /// Output last moved at this time, or before it.
  Instant since_;
  std::uint32_t segments_at_start_ = 0;
  TcpSample last_;
  Instant last_time_;
};

/// Calls back when a connected socket's output has stalled for `timeout`. Its timer runs only while bytes are
/// outstanding, so it never wakes an idle node. The callback may destroy the watch.
class TcpProgressWatch {
 public:
  /// `socket` must outlive the watch. Give it `limit_back_off`, or the verdict may take twice the timeout.
  TcpProgressWatch(Timers& timers, const Fd& socket, Duration timeout, Callback<Failure> on_stall) noexcept
      : timers_{timers}, socket_{socket}, detector_{timeout}, on_stall_{on_stall} {}

  /// Call this after each write.
  void on_written() {
    if (!timer_.running()) [[unlikely]] {
      start();
    }
  }

  void stop() noexcept { timer_.stop(); }

 private:
  [[gnu::noinline]] void start() { timer_.set_in(detector_.interval()); }

  void on_timer() {
    const std::optional<TcpSample> sample = sample_tcp(socket_);
    if (!sample) return;
    const Instant next = detector_.on_sample(*sample, timers_.now());
    if (detector_.state() == TcpStallDetector::State::stalled) return on_stall_(detector_.failure());
    if (next != never) timer_.set(next);
  }

  Timers& timers_;
  const Fd& socket_;
  TcpStallDetector detector_;
  Callback<Failure> on_stall_;
  Timer timer_{timers_, Callback<>::to<&TcpProgressWatch::on_timer>(this), Timer::Kind::check};
};

}  // namespace headrace::detail
