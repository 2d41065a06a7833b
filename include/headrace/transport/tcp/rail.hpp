#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/list.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/core/socket.hpp"
#include "headrace/core/tcp_progress.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/tcp/socket_op.hpp"
#include "headrace/transport/tcp/stream_reader.hpp"
#include "headrace/transport/tcp/stream_writer.hpp"
#include "headrace/transport/tcp/uring.hpp"
#include "headrace/transport/tcp/zero_copy_sends.hpp"
#include "headrace/transport/tcp/zero_copy_use.hpp"

namespace headrace::detail::tcp {

template <class Sink>
class Driver;

struct InReadList;
struct InWriteList;
struct InTurnList;

/// One TCP connection. It prepares reads and writes and handles their results. Its driver runs them, in
/// batches with those of other rails.
template <class Sink>
class Rail : public Hook<InReadList>, public Hook<InWriteList>, public Hook<InTurnList> {
 public:
  Rail(Driver<Sink>& driver, Sink& sink) : driver_{driver}, sink_{sink} {
    write_op_.rail_id = driver.add_rail(*this);
  }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    close_socket();
    driver_.remove_rail(write_op_.rail_id);
  }

  void close(Callback<> on_drained) noexcept {
    close_socket();
    // The reset has freed all but the packets that a queue or a device has.
    if (holds_sources()) driver_.reap_notifications();
    on_drained_ = on_drained;
  }

  [[nodiscard]] bool holds_sources() const noexcept { return zero_copy_sends_.any_pending(); }

  void dial(const RailParams& params) {
    socket_ = dial_tcp(params.remote, params.local);
    writer_.add_raw(std::as_bytes(std::span{params.preamble}));
    watch_.set(socket_.get(), EPOLLOUT);
  }

  void adopt_socket(Fd socket) {
    if (socket_) return;
    socket_ = std::move(socket);
    on_connected();
  }

  /// After this, closing resets the connection and leaves the kernel nothing to retransmit.
  void abandon() noexcept { reset_on_close(socket_); }

  bool post(FrameHeader header, ConstBytes body) {
    if (writer_.frame_bytes() >= StreamWriter::burst_bytes && !write_burst_early()) [[unlikely]] {
      post_refused_ = true;
      return false;
    }
    writer_.add(header, body);
    if (!Hook<InWriteList>::linked()) schedule_write();
    return true;
  }

  std::size_t post(ChunkHeader header, Piece source) {
    if (writer_.chunk_count() >= max_chunks || (crosses_network_ && unwritten_payload_ >= max_unwritten)) {
      post_refused_ = true;
      return 0;
    }
    source.size = std::min(source.size, max_chunk);
    writer_.add(header, source, zero_copy_.suits(source));
    unwritten_payload_ += source.size;
    schedule_write();
    return source.size;
  }

  /// A list's pieces share a chunk, which the receiver can then take in one read.
  std::size_t extend_chunk(const Piece& source) {
    const std::size_t added = writer_.extend(source, zero_copy_.suits(source));
    unwritten_payload_ += added;
    return added;
  }

  [[nodiscard]] std::optional<PathSample> sample_path() const {
    const std::optional<TcpSample> sample = crosses_network_ ? sample_tcp(socket_) : std::nullopt;
    if (!sample) return std::nullopt;
    return PathSample{.bytes_delivered = sample->acknowledged,
                      .backlog = sample->outstanding,
                      .receiver_full = sample->window_closed || sample->window_small,
                      .round_trip = sample->round_trip,
                      .least_round_trip = sample->least_round_trip};
  }

  [[nodiscard]] RailReport report() const {
    const std::uint64_t staged = reader_.staged_bytes();
    RailReport report{driver_.io_mode(), copied_bytes_ + reader_.payload_bytes() + staged, staged, {}};
    driver_.add_fallbacks(report.fallbacks);
    zero_copy_.add_to(report);
    return report;
  }

 private:
  friend Driver<Sink>;

  enum class State : std::uint8_t {
    /// The dialler waits for `connect` to finish, and the acceptor waits for `adopt_socket`.
    connecting,
    open,
    /// The peer has closed its end. Nothing more is written, but what the peer sent first is still read.
    write_failed,
    /// The rail has failed, or is being destroyed. It delivers nothing more.
    down,
  };

  /// A stream of chunks is read in steps of this size, which are still in the cache.
  static constexpr std::size_t bulk_step = 512 * kib;
  static constexpr std::size_t max_chunks = 32;
  /// Payload that a rail has taken cannot go by a connection that is opened later, so it takes only a little
  /// more than its socket does.
  static constexpr std::size_t max_unwritten = 2 * max_chunk;
  /// Even a rail that waits for its turn may write this many bytes of frames.
  static constexpr std::size_t max_out_of_turn = 4 * kib;

  void enter(State next) noexcept {
    HEADRACE_ASSERT((state_ == State::connecting && next == State::open) ||
                        (state_ == State::open && next == State::write_failed) ||
                        (state_ != State::down && next == State::down),
                    "a TCP rail opens once, fails a write only while it is open, and goes down once");
    state_ = next;
  }

  [[nodiscard]] bool is_down() const noexcept { return state_ == State::down; }

  void go_down() noexcept {
    enter(State::down);
    watch_.stop();
    progress_watch_.stop();
    set_send_blocked(false);
  }

  void fail(Failure failure) {
    if (is_down()) return;
    go_down();
    sink_.on_down(std::move(failure));
  }

  void on_stall(Failure failure) {
    abandon();
    fail(std::move(failure));
  }

  void close_socket() noexcept {
    if (!is_down()) go_down();
    if (!socket_) return;
    if (holds_sources()) {
      // Only a reset makes the kernel drop memory that it has yet to send from. Disconnecting resets even if
      // another process has a copy of the descriptor.
      abandon();
      const sockaddr nowhere{AF_UNSPEC, {}};
      [[maybe_unused]] const int result = ::connect(socket_.get(), &nowhere, sizeof nowhere);
    } else {
      // Closing with input unread would reset too, and lose what was sent last.
      ::recv(socket_.get(), nullptr, std::numeric_limits<int>::max(), MSG_DONTWAIT | MSG_TRUNC);
    }
    socket_.reset();
  }

  void on_connected() {
    const SocketAddress remote = remote_address(socket_);
    const bool same_host = remote.loopback() || remote.host() == local_address(socket_).host();
    crosses_network_ = !same_host;
    // Nothing is congested inside one host, and a pacing algorithm such as BBR halves the speed there.
    if (same_host) ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    // The network may drop this connection and spare the set-up socket.
    keep_alive(socket_, driver_.context_.options.host_timeout);
    limit_back_off(socket_, driver_.context_.options.host_timeout);
    const TcpZeroCopy wanted = driver_.options().zero_copy;
    if (wanted == TcpZeroCopy::always || (wanted == TcpZeroCopy::automatic && !same_host))
      zero_copy_.start(driver_.why_no_zero_copy());
    enter(State::open);
    update_watch();
    if (is_down()) return;
    schedule_write();
    sink_.on_up();
  }

  void on_events(std::uint32_t events) {
    if (state_ == State::connecting) {
      const int error = connect_error(socket_);
      if (error == 0) return on_connected();
      return fail({system_code(error), "cannot connect: " + system_code(error).message()});
    }
    if ((events & ~std::uint32_t{EPOLLOUT}) != 0) driver_.schedule_read(*this);
    if (send_blocked_ && (events & (EPOLLOUT | EPOLLERR | EPOLLHUP)) != 0) {
      set_send_blocked(false);
      update_watch();
      driver_.schedule_turn(*this);
    }
  }

  /// A rail that is read on every poll stays out of epoll, whose callback would slow each delivery. The rail
  /// goes down if epoll refuses it.
  void update_watch() {
    const std::uint32_t events = (busy_polled_ ? 0U : EPOLLIN) | (send_blocked_ ? EPOLLOUT : 0U);
    if (events == 0 || is_down()) return watch_.stop();
    try {
      watch_.set(socket_.get(), events);
    } catch (const Error& error) {
      fail(Failure{error});
    }
  }

  void set_busy_polled(bool busy_polled) {
    if (busy_polled_ == busy_polled) return;
    busy_polled_ = busy_polled;
    update_watch();
  }

  void set_send_blocked(bool blocked) noexcept {
    if (send_blocked_ == blocked) return;
    send_blocked_ = blocked;
    driver_.count_send_blocked(blocked);
  }

  [[nodiscard]] bool can_write() const noexcept { return state_ == State::open && !send_blocked_; }

  /// The last write was a header that the kernel holds back until its payload follows.
  [[nodiscard]] bool corked() const noexcept { return (write_op_.flags & MSG_MORE) != 0; }

  /// Chunks wait for their turn, and so does much that has piled up behind a full socket. Other frames do
  /// not, since their requests have ended and the caller may not poll again soon.
  [[nodiscard]] bool may_write_out_of_turn() const noexcept {
    if (corked()) return true;
    return writer_.frames_are_next() &&
           (writer_.frame_bytes() <= max_out_of_turn || !Hook<InTurnList>::linked());
  }

  void schedule_write() noexcept {
    if (!can_write() || writer_.empty()) return;
    if (writer_.chunk_count() != 0 && !corked()) driver_.schedule_turn(*this);
    if (!Hook<InWriteList>::linked()) driver_.schedule_write(*this);
  }

  /// Writes a long burst before the doorbell, so that the peer works on it while the rest is posted. Returns
  /// whether there is room for another frame.
  [[gnu::noinline]] bool write_burst_early() {
    if (can_write() && writer_.chunk_count() == 0) {
      prepare_write(max_chunk);
      write_op_.run_syscall();
      apply_write_result();
    }
    return writer_.frame_bytes() < 2 * StreamWriter::burst_bytes;
  }

  /// Lists about `limit` bytes. Returns how many it has listed, with a payload that must follow them.
  std::size_t prepare_write(std::size_t limit) {
    const bool zero_copy = zero_copy_.active() && !zero_copy_sends_.full();
    const StreamWriter::SendMode mode =
        writer_.gather(write_op_.vectors,
                       zero_copy ? ZeroCopyUse::min_size : std::numeric_limits<std::size_t>::max(), limit);
    const Piece* const source = mode.zero_copy_source;
    write_op_.prepare(source != nullptr ? SocketOp::Kind::send_zero_copy : SocketOp::Kind::send,
                      socket_.get(), mode.following != 0 ? MSG_MORE : 0);
    if (source != nullptr) prepare_zero_copy(*source);
    return write_op_.vectors.bytes + mode.following;
  }

  void prepare_zero_copy(const Piece& source) {
    write_op_.sequence = zero_copy_sends_.next_sequence();
    write_op_.fixed_buffer = driver_.prepare_zero_copy(source);
    zero_copy_.on_prepared(source, write_op_.fixed_buffer >= 0);
  }

  void apply_write_result() {
    const std::size_t count = write_op_.bytes_moved();
    const int error = write_op_.result < 0 ? static_cast<int>(-write_op_.result) : 0;
    if (write_op_.notification_follows) zero_copy_sends_.on_sent(count);
    const StreamWriter::Progress progress = writer_.advance(count);
    unwritten_payload_ -= progress.payload_bytes;
    if (!write_op_.notification_follows) {
      copied_bytes_ += progress.payload_bytes;
      zero_copy_.policy.on_plain_send(progress.payload_bytes);
    }
    for (std::size_t chunk = 0; chunk < progress.chunks; ++chunk) zero_copy_sends_.on_chunk_written();

    if (error == 0 || would_block(error)) {
      progress_watch_.on_written();
      if (count == write_op_.vectors.bytes) return;
      set_send_blocked(true);
      update_watch();
    } else if (error == EPIPE || is_reset(error)) {
      // What the peer sent last may still be unread. Reading finds the end of the stream after it.
      if (state_ == State::open) enter(State::write_failed);
      driver_.schedule_read(*this);
    } else if (gave_up_on_host(error)) {
      // The kernel reports this only to the first call, which might as well have been a read.
      fail({Errc::host_lost, system_code(error).message()});
    } else if (write_op_.kind == SocketOp::Kind::send_zero_copy) {
      zero_copy_.on_refused(error);
    } else {
      fail({system_code(error), "cannot send: " + system_code(error).message()});
    }
  }

  void complete_write() {
    apply_write_result();
    release_chunks();
    if (post_refused_) {
      post_refused_ = false;
      sink_.on_writable();
    }
    schedule_write();
  }

  void on_notification(const ZeroCopyNotification& notification) {
    const std::size_t bytes = zero_copy_sends_.on_notification(notification.sequence);
    if (notification.copied) copied_bytes_ += bytes;
    zero_copy_.policy.on_notification(
        bytes, notification.copied && driver_.options().zero_copy == TcpZeroCopy::automatic);
    release_chunks();
    if (on_drained_ && !holds_sources()) (*on_drained_)();
  }

  void release_chunks() {
    while (zero_copy_sends_.pop_released_chunk() && !is_down()) sink_.on_released();
  }

  /// Guesses how much the next read will move.
  [[nodiscard]] std::size_t expected_input() const noexcept {
    return std::max(reader_.chunk_left(), read_op_.bytes_moved());
  }

  void prepare_read() {
    reader_.gather(read_op_.vectors, sink_.expects_chunks());
    read_op_.prepare(SocketOp::Kind::recv, socket_.get());
  }

  /// Returns false if the socket had nothing to report.
  bool complete_read() {
    if (read_op_.result > 0) {
      reader_.advance(static_cast<std::size_t>(read_op_.result), sink_);
      deliver();
      return true;
    }
    const int error = static_cast<int>(-read_op_.result);
    if (would_block(error)) return false;
    fail({error == 0 || error == EPIPE || is_reset(error) ? Errc::peer_lost : Errc::host_lost,
          error == 0 ? "the connection was closed" : system_code(error).message()});
    return true;
  }

  [[nodiscard]] bool read_was_short() const noexcept {
    return read_op_.result < static_cast<long>(read_op_.vectors.bytes);
  }

  /// In a stream of large chunks, a reader that chases the sender packet by packet slows both by half. So
  /// this keeps the socket unready until a step of the chunk is there, and returns true if it does. The last
  /// chunk that is expected is still read as it comes, so that the two copies overlap.
  bool update_low_water_mark() noexcept {
    const bool streaming = read_was_short() && !is_down() && sink_.expects_next_chunk();
    const std::size_t mark = streaming ? std::min(reader_.bulk_left(), bulk_step) : 0;
    if (mark != low_water_mark_) {
      low_water_mark_ = mark;
      set_option(socket_, SOL_SOCKET, SO_RCVLOWAT, std::max(static_cast<int>(mark), 1));
    }
    return mark != 0;
  }

  void deliver() {
    const StreamReader::Status status = reader_.parse(sink_);
    delivery_paused_ = status == StreamReader::Status::paused;
    if (reader_.ack_due()) {
      // The kernel would hold the acknowledgement back for 40 ms, in the hope of a reply to carry it.
      set_option(socket_, IPPROTO_TCP, TCP_QUICKACK, 1);
      reader_.on_acknowledged();
    }
    if (status == StreamReader::Status::malformed) fail(protocol_error("a frame that is too long"));
  }

  Driver<Sink>& driver_;
  Sink& sink_;
  Fd socket_;
  Watch watch_{driver_.poller(), Callback<std::uint32_t>::to<&Rail::on_events>(this)};
  TcpProgressWatch progress_watch_{driver_.poller().timers(), socket_, driver_.context_.options.host_timeout,
                                   Callback<Failure>::to<&Rail::on_stall>(this)};
  StreamWriter writer_;
  StreamReader reader_;
  ZeroCopySends zero_copy_sends_;
  ZeroCopyUse zero_copy_;
  /// `close` sets this.
  std::optional<Callback<>> on_drained_;
  State state_ = State::connecting;
  bool crosses_network_ = false;
  /// The socket's send buffer is full, and epoll will say when it has room.
  bool send_blocked_ = false;
  /// The sink is owed a call of `on_writable`.
  bool post_refused_ = false;
  /// The sink has left a record, so the socket is not read until it takes that.
  bool delivery_paused_ = false;
  /// The driver reads the socket on every poll, and epoll does not watch it for input.
  bool busy_polled_ = false;
  /// The driver decides from these two counts whether the rail is worth busy polling.
  unsigned empty_reads_ = 0;
  unsigned useful_reads_ = 0;
  std::size_t low_water_mark_ = 0;
  std::size_t unwritten_payload_ = 0;
  std::uint64_t copied_bytes_ = 0;
  SocketOp read_op_;
  SocketOp write_op_;
};

}  // namespace headrace::detail::tcp
