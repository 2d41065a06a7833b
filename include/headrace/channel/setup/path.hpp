#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/engine/engine.hpp"
#include "headrace/channel/setup/admission.hpp"
#include "headrace/channel/setup/target.hpp"
#include "headrace/core/fifo.hpp"
#include "headrace/core/socket.hpp"
#include "headrace/schedule/backoff.hpp"

namespace headrace::detail {

/// The set-up socket to one address of the peer. It stays open and all but silent, so that the kernel's
/// verdict on it tells whether the peer is there.
class Path {
 public:
  enum class State : std::uint8_t { idle, connecting, greeting, open, ended };

  /// `service` is scheduled whenever there is news.
  Path(Engine& engine, Task& service, Target to)
      : target{std::move(to)}, engine_{engine}, service_{service} {}

  Target target;
  SocketAddress local;
  SocketAddress remote;
  /// The identity in the listener's welcome.
  Secret peer{};
  /// Why it ended.
  Failure failure;
  /// The session's marks: the peer's terms have come, and rails have been dialled here.
  bool has_terms = false;
  bool has_rails = false;
  Instant began;
  Backoff redial;
  /// The session has acted on its end.
  bool mourned = false;
  /// It has yet to outlive a `knock`.
  bool knocked = false;
  /// A roll call is unanswered; the last one was answered.
  bool called = false;
  bool present = false;

  [[nodiscard]] State state() const noexcept { return state_; }

  [[nodiscard]] bool lost_host() const noexcept {
    return state_ == State::ended && failure.code == Errc::host_lost;
  }

  /// For the first time, or again after it has ended.
  void dial(const Hello& hello) {
    in_.clear();
    out_.clear();
    held_.clear();
    out_.append(bytes_of(applicant_.emplace(engine_.options.key, hello).hello()));
    greeted_ = has_terms = mourned = knocked = called = present = false;
    next_route_ = 0;
    began = engine_.timers().now();
    state_ = State::connecting;
    try_next_route();
  }

  /// Takes a socket that the listener has admitted.
  void accept(Fd socket, const Hello& welcome) {
    socket_ = std::move(socket);
    out_.append(bytes_of(welcome));
    connected(State::open);
    target.name = remote.text();
  }

  void send(ControlMessage note, std::string_view text = {}) {
    if (state_ == State::ended) return;
    append_control_message(greeted_ ? out_ : held_, note, text);
    if (greeted_) write();
  }

  /// Notes that came before the end can still be taken after it.
  std::optional<ReceivedControlMessage> take() { return greeted_ ? take_control_message(in_) : std::nullopt; }

  /// Another path has been closed, as when the peer exits. If this one is cut, it must not keep the
  /// channel open for all of `host_timeout`.
  void knock() {
    if (state_ != State::open) return;
    knocked = true;
    set_option(socket_, IPPROTO_TCP, TCP_USER_TIMEOUT, 500);
    knock_over_.set_in(std::chrono::seconds{1});
    send({.type = ControlMessage::Type::knock});
  }

  void end(Failure why) {
    if (std::exchange(state_, State::ended) != State::ended) failure = std::move(why);
    watch_.stop();
    socket_.reset();
    engine_.schedule(service_);
  }

 private:
  static constexpr std::size_t read_size = 4 * kib;
  static constexpr std::size_t max_queued = 256 * kib;

  void on_knock_over() noexcept {
    if (state_ != State::open) return;
    knocked = false;
    watch_host(socket_, engine_.options.host_timeout);
  }

  void try_next_route() {
    watch_.stop();
    while (next_route_ < target.routes.size()) {
      const Target::Route& route = target.routes[next_route_++];
      try {
        socket_ = dial_tcp(remote = route.remote, route.local);
        return watch_.set(socket_.get(), EPOLLOUT);
      } catch (const Error& error) {
        failure = Failure{error};
      }
    }
    end(failure);
  }

  void connected(State state) {
    state_ = state;
    greeted_ = state == State::open;
    local = local_address(socket_);
    if (!remote) remote = remote_address(socket_);
    watch_host(socket_, engine_.options.host_timeout);
    write();
  }

  void on_events(std::uint32_t events) {
    engine_.schedule(service_);
    if (state_ == State::connecting) {
      const int number = pending_error(socket_);
      if (number == 0) return connected(State::greeting);
      failure = Failure{system_failure("cannot connect to " + remote.text(), number)};
      if (number == ECONNREFUSED) failure.reason += "; nothing listens there";
      return try_next_route();
    }
    if ((events & ~std::uint32_t{EPOLLOUT}) != 0) read();
    if (state_ != State::ended && (events & EPOLLOUT) != 0) write();
  }

  void read() {
    const ssize_t count = ::recv(socket_.get(), in_.reserve(read_size), read_size, MSG_DONTWAIT);
    if (count <= 0) {
      if (count == 0 || !would_block(errno)) broke(count == 0 ? 0 : errno);
      return;
    }
    in_.commit(static_cast<std::size_t>(count));
    // Nothing takes the notes that follow a `bye`.
    if (in_.size() > max_queued) return end({Errc::protocol_violation, "the peer floods its set-up socket"});
    try {
      while (state_ == State::greeting && hear_hello()) write();
    } catch (const Error& error) {
      end(Failure{error});
    }
  }

  /// False if there is no whole one. Throws to end the path.
  bool hear_hello() {
    if (const Failure wrong = check_hello(in_.content())) throw Error{wrong.code, wrong.reason};
    if (in_.size() < sizeof(Hello)) return false;
    const auto heard = load<Hello>(in_.content().data());
    in_.consume(sizeof heard);
    const Admission step = applicant_->hear(heard);
    if (step.failure) throw Error{step.failure.code, step.failure.reason};
    if (step.reply) out_.append(bytes_of(*step.reply));
    if (!step.admitted) return true;
    peer = heard.secret;
    greeted_ = true;
    state_ = State::open;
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
      out_.clear();  // reading finds the end, after the peer's last notes
    } else if (!would_block(errno)) {
      return broke(errno);
    }
    if (out_.size() > max_queued)
      return end({Errc::protocol_violation, "the peer does not read its set-up socket"});
    try {
      watch_.set(socket_.get(), EPOLLIN | (out_.empty() ? 0U : EPOLLOUT));
    } catch (const Error& error) {
      end(Failure{error});
    }
  }

  void broke(int number) {
    if (number == 0 || number == ECONNRESET || number == EPIPE)
      return end({Errc::peer_lost, "it closed the connection"});
    end({Errc::host_lost, "its host did not answer within " + format_duration(engine_.options.host_timeout) +
                              " (" + system_code(number).message() + ")"});
  }

  Engine& engine_;
  Task& service_;
  State state_ = State::idle;
  bool greeted_ = false;
  std::size_t next_route_ = 0;
  Fd socket_;
  Watch watch_{engine_.poller(), Callback<std::uint32_t>::to<&Path::on_events>(this)};
  Timer knock_over_{engine_.timers(), Callback<>::to<&Path::on_knock_over>(this)};
  ByteQueue in_;
  ByteQueue out_;
  /// Notes that wait until the listener is known to be one.
  ByteQueue held_;
  std::optional<Applicant> applicant_;
};

}  // namespace headrace::detail
