#pragma once

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/channel/connect/authentication.hpp"
#include "headrace/channel/connect/target.hpp"
#include "headrace/channel/engine/channel_tasks.hpp"
#include "headrace/channel/wire/control.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/core/socket.hpp"
#include "headrace/schedule/backoff.hpp"

namespace headrace::detail {

/// Runs the set-up socket to one address of the peer. The socket stays open and all but silent, so that the
/// kernel's keep-alive tells whether the peer is there. All news is left for the channel's control pass.
class ControlSocket {
 public:
  enum class State : std::uint8_t { idle, connecting, authenticating, open, ended };

  ControlSocket(Engine& engine, ChannelTasks& tasks, Target target)
      : engine_{engine}, tasks_{tasks}, target_{std::move(target)} {}

  /// `Dialler` spaces its attempts with this.
  Backoff redial;

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] const std::string& name() const noexcept { return target_.name; }
  [[nodiscard]] const SocketAddress& local() const noexcept { return local_; }
  [[nodiscard]] const SocketAddress& remote() const noexcept { return remote_; }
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

  // The control plane records here what it has seen of the present connection.

  [[nodiscard]] bool has_terms() const noexcept { return attempt_.has_terms; }
  void on_terms() noexcept { attempt_.has_terms = true; }
  [[nodiscard]] bool close_handled() const noexcept { return attempt_.close_handled; }
  void on_close_handled() noexcept { attempt_.close_handled = true; }

  /// Tells whether rails can be set up through it.
  [[nodiscard]] bool ready() const noexcept { return state_ == State::open && has_terms(); }

  /// Connects for the first time, or again after the socket has ended.
  void dial(const Hello& hello) {
    in_.clear();
    out_.clear();
    held_.clear();
    attempt_ = {};
    auth_.emplace(engine_.options.key, hello);
    out_.append(bytes_of(auth_->hello()));
    dialled_at_ = engine_.timers().now();
    enter(State::connecting);
    try_next_route();
  }

  /// Takes a socket that the listener has admitted.
  void accept(Fd socket, const Hello& welcome) {
    socket_ = std::move(socket);
    remote_ = remote_address(socket_);
    target_.name = remote_.text();
    out_.append(bytes_of(welcome));
    enter(State::open);
    on_connected();
  }

  void send(ControlMessage message, std::string_view text = {}) {
    if (state_ == State::ended) return;
    append_control_message(attempt_.authenticated ? out_ : held_, message, text);
    if (attempt_.authenticated) write();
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

  void end(Failure why) {
    if (state_ != State::ended) {
      failure_ = std::move(why);
      enter(State::ended);
    }
    watch_.stop();
    socket_.reset();
    tasks_.request_control("a set-up socket ended");
  }

 private:
  enum class Ping : std::uint8_t { none, outstanding, answered };

  /// Holds what is known of one connection, and is forgotten at the next dial.
  struct Attempt {
    std::size_t next_route = 0;
    /// The socket has been open, so what it has read is control messages.
    bool authenticated = false;
    bool has_terms = false;
    bool close_handled = false;
    /// The short timeout of `check_alive` is in force.
    bool checking = false;
    Ping ping = Ping::none;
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
    set_dead_peer_timeout(socket_, engine_.options.host_timeout);
  }

  void try_next_route() {
    watch_.stop();
    while (attempt_.next_route < target_.routes.size()) {
      const Target::Route& route = target_.routes[attempt_.next_route];
      ++attempt_.next_route;
      remote_ = route.remote;
      try {
        socket_ = dial_tcp(remote_, route.local);
        return watch_.set(socket_.get(), EPOLLOUT);
      } catch (const Error& error) {
        failure_ = Failure{error};
      }
    }
    end(failure_);
  }

  void on_connected() {
    local_ = local_address(socket_);
    set_dead_peer_timeout(socket_, engine_.options.host_timeout);
    write();
  }

  void on_connect_result() {
    const int number = pending_error(socket_);
    if (number == 0) {
      enter(State::authenticating);
      return on_connected();
    }
    failure_ = Failure{system_failure("cannot connect to " + remote_.text(), number)};
    if (number == ECONNREFUSED) failure_.reason += "; nothing listens there";
    try_next_route();
  }

  void on_events(std::uint32_t events) {
    tasks_.request_control("a set-up socket has news");
    if (state_ == State::connecting) return on_connect_result();
    if ((events & ~std::uint32_t{EPOLLOUT}) != 0) read();
    if (state_ != State::ended && (events & EPOLLOUT) != 0) write();
  }

  void read() {
    const ssize_t count = ::recv(socket_.get(), in_.reserve(read_size), read_size, MSG_DONTWAIT);
    if (count < 0 && would_block(errno)) return;
    if (count <= 0) return on_broken(count == 0 ? 0 : errno);
    in_.commit(static_cast<std::size_t>(count));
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
    } else if (errno == EPIPE || errno == ECONNRESET) {
      // Reading will find the end, after the peer's last messages.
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

  /// The error number is zero if the peer closed the socket in order.
  void on_broken(int number) {
    if (number == 0 || number == ECONNRESET || number == EPIPE)
      return end({Errc::peer_lost, "it closed the connection"});
    end({Errc::host_lost, "its host did not answer within " + format_duration(engine_.options.host_timeout) +
                              " (" + system_code(number).message() + ")"});
  }

  Engine& engine_;
  ChannelTasks& tasks_;
  Target target_;
  State state_ = State::idle;
  Attempt attempt_;
  SocketAddress local_;
  SocketAddress remote_;
  Secret peer_identity_{};
  Instant dialled_at_;
  Failure failure_;
  Fd socket_;
  Watch watch_{engine_.poller(), Callback<std::uint32_t>::to<&ControlSocket::on_events>(this)};
  Timer check_over_{engine_.timers(), Callback<>::to<&ControlSocket::on_check_over>(this)};
  ByteQueue in_;
  ByteQueue out_;
  /// This holds messages until the other end is known to be a listener of ours.
  ByteQueue held_;
  std::optional<DiallerAuth> auth_;
};

/// They are in the order of the dialler's list of addresses. The acceptor may lack some.
using ControlSockets = std::vector<std::unique_ptr<ControlSocket>>;

}  // namespace headrace::detail
