#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "headrace/core/list.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/core/socket.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/tcp/call.hpp"
#include "headrace/transport/tcp/inbox.hpp"
#include "headrace/transport/tcp/loans.hpp"
#include "headrace/transport/tcp/outbox.hpp"
#include "headrace/transport/tcp/ring.hpp"

namespace headrace::detail::tcp {

template <class Sink>
class Driver;

struct Reading;
struct Writing;

/// One TCP connection. It prepares calls and digests their results; its driver makes them, in batches.
template <class Sink>
class Rail : public Hook<Reading>, public Hook<Writing> {
 public:
  Rail(Driver<Sink>& driver, Sink& sink) : driver_{driver}, sink_{sink} { write_.rail = driver.enrol(*this); }
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    watch_.stop();
    if (loans_.any()) {
      // Only a reset makes the kernel drop memory that it has yet to send from.
      abandon();
    } else if (socket_) {
      // Closing with input unread would reset too, and lose what was sent last.
      ::recv(socket_.get(), nullptr, std::numeric_limits<int>::max(), MSG_DONTWAIT | MSG_TRUNC);
    }
    socket_.reset();
    down_ = true;
    set_blocked(false);
    driver_.dismiss(*this, write_.rail);
  }

  void dial(const RailParams& plan) {
    socket_ = dial_tcp(plan.remote, plan.local);
    outbox_.add_raw(std::as_bytes(std::span{plan.preamble}));
    watch_.set(socket_.get(), EPOLLOUT);
  }

  void adopt_socket(Fd socket) {
    if (socket_) return;
    socket_ = std::move(socket);
    start();
  }

  /// Closing then resets the connection, and leaves the kernel nothing to retransmit.
  void abandon() noexcept { set_option(socket_, SOL_SOCKET, SO_LINGER, linger{1, 0}); }

  bool post(FrameHeader head, ConstBytes body) {
    if (outbox_.frame_bytes() >= Outbox::burst_bytes && !make_room()) [[unlikely]] {
      refused_ = true;
      return false;
    }
    outbox_.add(head, body);
    want_write();
    return true;
  }

  std::size_t post(ChunkHeader place, Piece source) {
    if (outbox_.chunk_count() >= max_chunks) {
      refused_ = true;
      return 0;
    }
    source.size = std::min(source.size, max_chunk);
    outbox_.add(place, source, in_place_ && source.size >= least_in_place);
    want_write();
    return source.size;
  }

  /// A list's pieces share a chunk, which the receiver can then take in one read.
  std::size_t extend_chunk(const Piece& source) {
    return outbox_.extend(source, in_place_ && source.size >= least_in_place);
  }

  [[nodiscard]] RailReport report() const {
    RailReport report{driver_.mode(), copied_ + inbox_.payload() + inbox_.staged(), inbox_.staged(), {}};
    if (in_place_) report.detail += used_fixed_ ? ", SEND_ZC from registered buffers" : ", SEND_ZC";
    driver_.add_fallbacks(report.fallbacks);
    if (!not_in_place_.empty()) report.fallbacks.push_back({"tcp SEND_ZC", not_in_place_});
    if (missed_fixed_) {
      report.fallbacks.push_back({"tcp registered buffers",
                                  "the kernel did not register a pinned source: it takes 256 of up to 1 GiB "
                                  "each, within `ulimit -l`"});
    }
    return report;
  }

 private:
  friend Driver<Sink>;

  /// A stream of chunks is read in such steps, which are still in the cache.
  static constexpr std::size_t bulk_step = 512 * kib;
  static constexpr std::size_t max_chunks = 32;
  /// Below this, pinning and the release cost more than a copy.
  static constexpr std::size_t least_in_place = 32 * kib;

  void start() {
    const SocketAddress remote = remote_address(socket_);
    const bool local = remote.loopback() || remote.host() == local_address(socket_).host();
    // Nothing is congested inside one host, and a pacing algorithm such as BBR halves the speed there.
    if (local) ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    // The network may drop this connection and spare the set-up socket.
    keep_alive(socket_, driver_.context_.options.host_timeout);
    const TcpZeroCopy wish = driver_.options().zero_copy;
    if (wish == TcpZeroCopy::always || (wish == TcpZeroCopy::automatic && !local)) {
      not_in_place_ = driver_.why_not_in_place();
      in_place_ = not_in_place_.empty();
    }
    up_ = true;
    if (!watch()) return;
    want_write();
    sink_.on_up();
  }

  void on_events(std::uint32_t events) {
    if (!up_) {
      const int number = pending_error(socket_);
      return number == 0 ? start()
                         : fail({system_code(number), "cannot connect: " + system_code(number).message()});
    }
    if ((events & ~std::uint32_t{EPOLLOUT}) != 0) driver_.want_read(*this);
    if (blocked_ && (events & (EPOLLOUT | EPOLLERR | EPOLLHUP)) != 0) {
      set_blocked(false);
      if (watch()) want_write();
    }
  }

  /// A rail that is read on every poll stays out of epoll, whose callback would slow each delivery.
  bool watch() {
    const std::uint32_t events = (spinning_ ? 0U : EPOLLIN) | (blocked_ ? EPOLLOUT : 0U);
    try {
      events == 0 || down_ ? watch_.stop() : watch_.set(socket_.get(), events);
    } catch (const Error& error) {
      fail(Failure{error});
    }
    return !down_;
  }

  void set_spinning(bool spinning) {
    if (std::exchange(spinning_, spinning) != spinning) watch();
  }

  void set_blocked(bool blocked) noexcept {
    if (std::exchange(blocked_, blocked) != blocked) driver_.count_blocked(blocked);
  }

  void fail(Failure failure) {
    if (std::exchange(down_, true)) return;
    watch_.stop();
    set_blocked(false);
    sink_.on_down(std::move(failure));
  }

  [[nodiscard]] bool can_write() const noexcept { return up_ && !down_ && !blocked_ && !write_failed_; }

  void want_write() noexcept {
    if (!Hook<Writing>::linked() && can_write() && !outbox_.empty()) driver_.want_write(*this);
  }

  /// Writes a long burst early, so that the peer works on it while the rest is posted.
  [[gnu::noinline]] bool make_room() {
    if (can_write() && outbox_.chunk_count() == 0) {
      prepare_write();
      write_.run_plain();
      digest_write();
    }
    return outbox_.frame_bytes() < 2 * Outbox::burst_bytes;
  }

  void prepare_write() {
    const bool lend = in_place_ && !loans_.full();
    const Outbox::Step step = outbox_.gather(
        write_.vectors, lend ? least_in_place : std::numeric_limits<std::size_t>::max(), max_chunk);
    write_.prepare(step.in_place != nullptr ? Call::Kind::send_in_place : Call::Kind::send, socket_.get(),
                   step.more ? MSG_MORE : 0);
    if (step.in_place == nullptr) return;
    write_.serial = loans_.next_serial();
    write_.fixed_buffer = driver_.fixed_buffer(*step.in_place);
    used_fixed_ |= write_.fixed_buffer >= 0;
    const Region* const region = step.in_place->region();
    missed_fixed_ |= write_.fixed_buffer < 0 && region != nullptr && region->memory().is_pinned();
  }

  void digest_write() {
    const auto count = static_cast<std::size_t>(std::max(write_.result, 0L));
    const int number = write_.result < 0 ? static_cast<int>(-write_.result) : 0;
    if (write_.release_follows) loans_.lend(count);
    const Outbox::Progress progress = outbox_.advance(count);
    if (!write_.release_follows) copied_ += progress.payload;
    for (std::size_t chunk = 0; chunk < progress.chunks; ++chunk) loans_.chunk_written();

    if (number == 0 || would_block(number)) {
      if (count == write_.vectors.bytes) return;
      set_blocked(true);
      watch();
    } else if (gave_up_on_host(number)) {
      // The kernel tells only the first call, which might as well have been a read.
      fail({Errc::host_lost, system_code(number).message()});
    } else if (write_.kind == Call::Kind::send_in_place && number != EPIPE && number != ECONNRESET) {
      stop_lending(number == ENOMEM ? "the pages in flight pass the memlock limit; raise `ulimit -l`"
                                    : "the kernel refused it: " + system_code(number).message());
    } else if (number == EPIPE || number == ECONNRESET) {
      // The peer's last words may still be unread. Reading finds the end after them.
      write_failed_ = true;
      driver_.want_read(*this);
    } else {
      fail({system_code(number), "cannot send: " + system_code(number).message()});
    }
  }

  void finish_write() {
    digest_write();
    release_chunks();
    if (std::exchange(refused_, false)) sink_.on_writable();
    want_write();
  }

  void stop_lending(std::string reason) {
    in_place_ = false;
    not_in_place_ = std::move(reason);
  }

  void on_release(const Release& release) {
    const std::size_t bytes = loans_.give_back(release.serial);
    if (release.copied) {
      copied_ += bytes;
      if (in_place_ && driver_.options().zero_copy == TcpZeroCopy::automatic) {
        stop_lending("the kernel copied the payload anyway, as it does on a virtual device");
      }
    }
    release_chunks();
  }

  void release_chunks() {
    while (loans_.take_free_chunk() && !down_) sink_.on_released();
  }

  void prepare_read() {
    inbox_.gather(read_.vectors, sink_.expects_chunks());
    read_.prepare(Call::Kind::receive, socket_.get());
  }

  /// Tells whether anything came.
  bool finish_read() {
    if (read_.result > 0) {
      inbox_.advance(static_cast<std::size_t>(read_.result), sink_);
      parse();
      return true;
    }
    const int number = static_cast<int>(-read_.result);
    if (would_block(number)) return false;
    fail({number == 0 || number == ECONNRESET || number == EPIPE ? Errc::peer_lost : Errc::host_lost,
          number == 0 ? "the connection was closed" : system_code(number).message()});
    return true;
  }

  /// The last read got less than it asked for.
  [[nodiscard]] bool drained() const noexcept {
    return read_.result < static_cast<long>(read_.vectors.bytes);
  }

  /// In a stream of large chunks, a reader that chases the sender packet by packet slows both by half.
  /// This has the socket stay unready until a step of the chunk is there. The last chunk that is expected is
  /// still read as it comes, so that the two copies overlap.
  bool await_bulk() noexcept {
    const std::size_t left =
        drained() && !down_ && sink_.expects_more() ? std::min(inbox_.bulk_left(), bulk_step) : 0;
    if (std::exchange(low_water_, left) != left)
      set_option(socket_, SOL_SOCKET, SO_RCVLOWAT, std::max(static_cast<int>(left), 1));
    return left != 0;
  }

  void parse() {
    const Inbox::Status status = inbox_.parse(sink_);
    paused_ = status == Inbox::Status::paused;
    // The kernel would hold the acknowledgement back for 40 ms, hoping for a reply to carry it.
    if (inbox_.take_ack_due()) set_option(socket_, IPPROTO_TCP, TCP_QUICKACK, 1);
    if (status == Inbox::Status::malformed) fail(bad_record("a frame that is too long"));
  }

  Driver<Sink>& driver_;
  Sink& sink_;
  Fd socket_;
  Watch watch_{driver_.poller(), Callback<std::uint32_t>::to<&Rail::on_events>(this)};
  Outbox outbox_;
  Inbox inbox_;
  Loans loans_;
  bool up_ = false;
  bool down_ = false;
  bool blocked_ = false;  // the socket is full
  bool refused_ = false;  // a post was
  bool write_failed_ = false;
  bool paused_ = false;  // the sink left a frame
  bool spinning_ = false;
  bool in_place_ = false;
  bool used_fixed_ = false;
  bool missed_fixed_ = false;
  unsigned empty_reads_ = 0;
  unsigned good_reads_ = 0;
  std::size_t low_water_ = 0;
  std::uint64_t copied_ = 0;
  std::string not_in_place_;
  Call read_;
  Call write_;
};

}  // namespace headrace::detail::tcp
