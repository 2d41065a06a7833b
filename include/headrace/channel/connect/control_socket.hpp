#pragma once

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/connect/authentication.hpp"
#include "headrace/channel/connect/connect_race.hpp"
#include "headrace/channel/connect/rejoin.hpp"
#include "headrace/channel/progress/channel_tasks.hpp"
#include "headrace/channel/wire/control.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/core/socket.hpp"
#include "headrace/core/tcp_progress.hpp"
#include "headrace/schedule/backoff.hpp"

namespace headrace::detail {

/// Runs the set-up socket to one address of the peer. The socket stays open and all but silent, so that the
/// kernel's keep-alive tells whether the peer is there. All news is left for the channel's control pass.
class ControlSocket {
 public:
  enum class State : std::uint8_t { idle, connecting, authenticating, open, ended };

  ControlSocket(NodeImpl& node, ChannelTasks& tasks, Target target)
      : node_{node}, tasks_{tasks}, target_{std::move(target)} {}

  /// `Dialler` spaces its attempts with this.
  Backoff redial;
  Rejoin rejoin;

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] const std::string& name() const noexcept { return target_.name; }
  [[nodiscard]] const SocketAddress& local() const noexcept { return local_; }
  [[nodiscard]] const SocketAddress& remote() const noexcept { return remote_; }
  /// Tells whether the present connection has been admitted, whatever has happened since.
  [[nodiscard]] bool was_welcomed() const noexcept { return attempt_.authenticated; }
  /// Gives the identity in the listener's welcome.
  [[nodiscard]] const Secret& peer_identity() const noexcept { return peer_identity_; }
  [[nodiscard]] Instant dialled_at() const noexcept { return dialled_at_; }
  /// Gives the latest failure, which stays while the socket is dialled again.
  [[nodiscard]] const Failure& failure() const noexcept { return failure_; }

  [[nodiscard]] bool lost_host() const noexcept {
    return state_ == State::ended && failure_.code == Errc::host_lost;
  }

  /// Tells whether the socket ended because its `check_alive` went unanswered.
  [[nodiscard]] bool failed_check() const noexcept { return attempt_.checking && lost_host(); }

  /// Tells whether the last dial may have reached another process than the peer, and the next may not.
  [[nodiscard]] bool redials_at_once() const noexcept { return attempt_.rejected && !rejoin.turned_away(); }

  /// Names the addresses that are being dialled.
  [[nodiscard]] std::string describe_dialling() const { return race_.describe(); }

  // The control plane records here what it has seen of the present connection.

  [[nodiscard]] bool has_terms() const noexcept { return attempt_.has_terms; }
  void on_terms() noexcept {
    attempt_.has_terms = true;
    rejoin.on_peer_found();
    if (state_ == State::open) rejoin.on_replaced();
    // The connection may have ended behind the terms, before they were taken.
    if (state_ == State::ended) record_ending();
  }

  /// Holds the number from a `copy`, until the message that follows it.
  std::optional<std::uint64_t>& announced_copy() noexcept { return attempt_.announced_copy; }
  /// The copies below this number need not be sent again.
  [[nodiscard]] std::uint64_t copies_sent() const noexcept { return attempt_.copies_sent; }

  /// Tells whether rails can be set up through it.
  [[nodiscard]] bool ready() const noexcept { return state_ == State::open && has_terms(); }

  /// Connects for the first time, or again after the socket has ended.
  void dial(const Hello& hello) {
    in_.clear();
    out_.clear();
    held_.clear();
    attempt_ = {};
    auth_.emplace(node_.options.key, hello);
    out_.append(bytes_of(auth_->hello()));
    dialled_at_ = node_.timers().now();
    enter(State::connecting);
    // The name's other addresses may be other nodes, and their refusals would be taken for the peer's.
    race_.start(std::span{target_.routes}.first(rejoin.was_reset() ? 1 : target_.routes.size()));
  }

  /// Takes a socket that the listener has admitted.
  void accept(Fd socket, const Hello& welcome) {
    attempt_.accepted = true;
    socket_ = std::move(socket);
    remote_ = remote_address(socket_);
    target_.name = remote_.text();
    out_.append(bytes_of(welcome));
    enter(State::open);
    start_io();
  }

  void send(ControlMessage message, std::string_view text = {}) {
    if (state_ == State::ended) return;
    append_control_message(attempt_.authenticated ? out_ : held_, message, text);
    if (attempt_.authenticated) write();
  }

  void send_copy(std::uint64_t number, std::uint64_t received, const ControlMessage& message,
                 std::string_view text) {
    append_control_message(out_, {.type = ControlMessage::Type::copy, .words = {number, received}}, {});
    send(message, text);
    attempt_.copies_sent = number + 1;
  }

  /// Messages that came before the end can still be taken after it.
  std::optional<ReceivedControlMessage> take() {
    return attempt_.authenticated ? take_control_message(in_) : std::nullopt;
  }

  /// Finds out quickly whether the peer's host still answers here. Call it when the peer has closed another
  /// socket, as when it exits. If this one is cut, it must not keep the channel open for all of
  /// `host_timeout`.
  void check_alive() {
    if (state_ != State::open) return;
    attempt_.checking = true;
    set_option(socket_, IPPROTO_TCP, TCP_USER_TIMEOUT, 500);
    check_over_.set_in(std::chrono::seconds{1});
    send({.type = ControlMessage::Type::keepalive});
  }

  /// Tells whether the peer has answered the last ping, and sends another unless one is outstanding.
  bool ping() {
    if (attempt_.ping == Ping::outstanding) return false;
    const bool answered = attempt_.ping == Ping::answered;
    attempt_.ping = state_ == State::open ? Ping::outstanding : Ping::none;
    if (state_ == State::open) send({.type = ControlMessage::Type::ping});
    return answered;
  }

  void on_pong() noexcept {
    attempt_.ping = attempt_.ping == Ping::outstanding ? Ping::answered : Ping::none;
  }

  /// Ends a connection that a stranger has welcomed, and drops what it sent.
  void refuse(Failure why) {
    end(std::move(why));
    attempt_ = {};
    rejoin.on_refused();
  }

  void end(Failure why) {
    if (state_ != State::ended) {
      failure_ = std::move(why);
      enter(State::ended);
    }
    race_.stop();
    outage_over_.stop();
    watch_.stop();
    socket_.reset();
    tasks_.request_control("a set-up socket ended");
  }

 private:
  enum class Ping : std::uint8_t { none, outstanding, answered };

  enum class Ending : std::uint8_t { other, closed, reset };

  /// Holds what is known of one connection, and is forgotten at the next dial.
  struct Attempt {
    /// The socket has been open, so what it has read is control messages.
    bool authenticated = false;
    bool has_terms = false;
    /// It came to the listener with the channel's secret, so it is the peer's even before its terms.
    bool accepted = false;
    /// A listener hung up without a welcome, as it does for a channel that it does not know.
    bool rejected = false;
    /// The short timeout of `check_alive` is in force.
    bool checking = false;
    Ping ping = Ping::none;
    Ending ending = Ending::other;
    std::optional<std::uint64_t> announced_copy;
    std::uint64_t copies_sent = 0;
    /// This much has been written since anything was read.
    std::size_t unanswered_bytes = 0;
  };

  static constexpr std::size_t read_size = 4 * kib;
  static constexpr std::size_t max_queued = 256 * kib;

  [[nodiscard]] bool is_legal(State next) const noexcept {
    switch (next) {
      case State::idle: return false;
      case State::connecting: return state_ == State::idle || state_ == State::ended;
      case State::authenticating: return state_ == State::connecting;
      case State::open: return state_ == State::idle || state_ == State::authenticating;
      case State::ended: return state_ != State::ended;
    }
    return false;
  }

  void enter(State next) noexcept {
    HEADRACE_ASSERT(is_legal(next), "a set-up socket makes only legal transitions");
    state_ = next;
    attempt_.authenticated |= next == State::open;
    constexpr std::array names{"idle", "connecting", "authenticating", "open", "ended"};
    tasks_.trace().instant("set-up socket",
                           {{"address", target_.name},
                            {"state", names[static_cast<std::size_t>(next)]},
                            {"reason", next == State::ended ? failure_.reason.c_str() : ""}});
  }

  void on_check_over() noexcept {
    if (state_ != State::open) return;
    attempt_.checking = false;
    set_dead_peer_timeout(socket_, node_.options.host_timeout);
  }

  void start_io() {
    local_ = local_address(socket_);
    set_dead_peer_timeout(socket_, node_.options.host_timeout);
    write();
  }

  /// The route that worked is tried first from now on.
  void on_connected(Fd socket, std::size_t route) {
    const auto winner = target_.routes.begin() + static_cast<std::ptrdiff_t>(route);
    remote_ = winner->remote;
    std::rotate(target_.routes.begin(), winner, winner + 1);
    socket_ = std::move(socket);
    enter(State::authenticating);
    tasks_.request_control("a set-up socket connected");
    start_io();
  }

  void on_connect_failed(Failure why) {
    if (why.code == std::errc::connection_refused) rejoin.on_refused();
    end(std::move(why));
  }

  void record_ending() noexcept {
    if (attempt_.ending == Ending::reset) rejoin.on_reset(node_.timers().now());
    if (attempt_.ending == Ending::closed) rejoin.on_closed();
  }

  void on_events(std::uint32_t events) {
    tasks_.request_control("a set-up socket has news");
    if ((events & ~std::uint32_t{EPOLLOUT}) != 0) read();
    if (state_ != State::ended && (events & EPOLLOUT) != 0) write();
  }

  void read() {
    const ssize_t count = ::recv(socket_.get(), in_.reserve(read_size), read_size, MSG_DONTWAIT);
    if (count < 0 && would_block(errno)) return;
    if (count <= 0) return on_broken(count == 0 ? 0 : errno);
    in_.commit(static_cast<std::size_t>(count));
    attempt_.unanswered_bytes = 0;
    // Nothing takes the messages that follow a `bye`.
    if (in_.size() > max_queued) return end({Errc::protocol_violation, "the peer floods its set-up socket"});
    try {
      while (state_ == State::authenticating && take_hello()) write();
    } catch (const Error& error) {
      end(Failure{error});
    }
  }

  /// It gives false if no whole hello has come, and throws to end the socket.
  bool take_hello() {
    if (const Failure wrong = check_hello(in_.content())) throw Error{wrong.code, wrong.reason};
    if (in_.size() < sizeof(Hello)) return false;
    const auto hello = load<Hello>(in_.content().data());
    in_.consume(sizeof hello);
    const AuthStep step = auth_->on_hello(hello);
    if (step.failure) throw Error{step.failure.code, step.failure.reason};
    if (step.reply) out_.append(bytes_of(*step.reply));
    if (!step.admitted) return true;
    peer_identity_ = hello.secret;
    enter(State::open);
    out_.append(held_.content());
    return true;
  }

  void write() {
    const ssize_t count =
        out_.empty() ? 0
                     : ::send(socket_.get(), out_.content().data(), out_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0) {
      out_.consume(static_cast<std::size_t>(count));
      attempt_.unanswered_bytes += static_cast<std::size_t>(count);
      if (count > 0) watch_outage();
    } else if (errno == EPIPE || errno == ECONNRESET) {
      // Reading will find the end, after the peer's last messages. The kernel reports a reset only once, and
      // gives the other code for one that follows an orderly close.
      if (errno == ECONNRESET) attempt_.ending = Ending::reset;
      out_.clear();
    } else if (!would_block(errno)) {
      return on_broken(errno);
    }
    if (out_.size() > max_queued)
      return end({Errc::protocol_violation, "the peer does not read its set-up socket"});
    try {
      watch_.set(socket_.get(), EPOLLIN | (out_.empty() ? 0U : EPOLLOUT));
    } catch (const Error& error) {
      end(Failure{error});
    }
  }

  /// The kernel starts its timeout afresh with a write, so this end times an outage that had begun before it.
  void watch_outage() {
    const std::optional<TcpSample> sample = sample_tcp(socket_);
    const Duration limit = outage_limit(node_.options.host_timeout);
    // A silence up to this long is only the pause between two keep-alives.
    const Duration pause = (limit - std::min(limit, node_.options.host_timeout)) * 5 / 8;
    if (sample && sample->since_acknowledgement > pause)
      outage_over_.set_in(limit - sample->since_acknowledgement);
  }

  void on_outage_over() {
    const std::optional<TcpSample> sample = sample_tcp(socket_);
    if (sample && sample->since_acknowledgement > node_.options.host_timeout) end(timeout_failure(ETIMEDOUT));
  }

  /// The error number is zero if the peer closed the socket in order.
  void on_broken(int number) {
    const bool reset = is_reset(number);
    if (!reset && number != 0 && number != EPIPE) return end(timeout_failure(number));
    if (reset) attempt_.ending = Ending::reset;
    // A process that exits with a ping unread resets its socket too.
    if (attempt_.ending == Ending::other || attempt_.ping == Ping::outstanding)
      attempt_.ending = Ending::closed;
    if (attempt_.has_terms || attempt_.accepted) record_ending();
    attempt_.rejected = rejoin.was_reset() && state_ == State::authenticating && number == 0;
    if (attempt_.rejected) rejoin.on_rejected();
    end({Errc::peer_lost, "it closed the connection"});
  }

  [[nodiscard]] Failure timeout_failure(int number) const {
    std::string reason = "its host did not answer within " + format_duration(node_.options.host_timeout) +
                         " (" + system_code(number).message() + ")";
    if (attempt_.unanswered_bytes > small_tcp_segment)
      reason += "; if it is up, the path may drop large packets: check the MTU of every hop";
    return {Errc::host_lost, reason};
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  Target target_;
  State state_ = State::idle;
  Attempt attempt_;
  SocketAddress local_;
  SocketAddress remote_;
  Secret peer_identity_{};
  Instant dialled_at_;
  Failure failure_;
  ConnectRace race_{node_.poller(), Callback<Fd, std::size_t>::to<&ControlSocket::on_connected>(this),
                    Callback<Failure>::to<&ControlSocket::on_connect_failed>(this)};
  Fd socket_;
  Watch watch_{node_.poller(), Callback<std::uint32_t>::to<&ControlSocket::on_events>(this)};
  Timer check_over_{node_.timers(), Callback<>::to<&ControlSocket::on_check_over>(this)};
  Timer outage_over_{node_.timers(), Callback<>::to<&ControlSocket::on_outage_over>(this),
                     Timer::Kind::check};
  ByteQueue in_;
  ByteQueue out_;
  /// This holds messages until the other end is known to be a listener of ours.
  ByteQueue held_;
  std::optional<DiallerAuth> auth_;
};

/// They are in the order of the dialler's list of addresses. The acceptor may lack some.
using ControlSockets = std::vector<std::unique_ptr<ControlSocket>>;

template <class Test>
bool any_socket(const ControlSockets& sockets, Test test) {
  return std::ranges::any_of(sockets, [&](const auto& socket) { return socket && test(*socket); });
}

}  // namespace headrace::detail
