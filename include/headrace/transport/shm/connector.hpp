#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/bytes.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/memory/mapping.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/ring.hpp"
#include "headrace/transport/shm/socket_message.hpp"

namespace headrace::detail::shm {

/// Each end owns a segment that the other can only read. It holds a few words, and then the owner's outgoing
/// ring. The words are two cache lines apart, since processors fetch lines in pairs.
namespace segment {
/// This word says how far the owner has read the other end's ring.
inline constexpr std::size_t consumed = 0;
/// This word changes whenever the owner goes to sleep. It is odd if the owner also waits for its ring to be
/// read.
inline constexpr std::size_t sleeping = 128;
/// This word is nonzero once the owner's buffers may no longer hold what it sent.
inline constexpr std::size_t revoked = 256;
/// The ring starts on a page boundary, whatever the system's page size.
inline constexpr std::size_t ring = 64 * kib;
inline constexpr std::size_t size = ring + ring_size;
}  // namespace segment

/// Exchanges segments with the peer, and then owns them and the socket. Only its success proves that the two
/// ends can share memory.
class Connector {
 public:
  /// `on_done` is called once, from a poll, when both segments are mapped or `failure` is set.
  Connector(Poller& poller, const Secret& secret, Callback<> on_done)
      : secret_{secret},
        on_done_{on_done},
        listener_watch_{poller, Callback<std::uint32_t>::to<&Connector::on_listener_readable>(this)},
        socket_watch_{poller, Callback<std::uint32_t>::to<&Connector::on_socket_readable>(this)} {}

  std::string offer() {
    enter(State::listening);
    const Secret name = make_secret();
    listener_ = listen_locally(name);
    listener_watch_.set(listener_.get(), EPOLLIN);
    return {reinterpret_cast<const char*>(name.data()), sizeof name};
  }

  void dial(const std::string& offer) {
    enter(State::dialling);
    socket_ = dial_locally(offer_as<Secret>(offer));
    send_hello();
    socket_watch_.set(socket_.get(), EPOLLIN);
  }

  [[nodiscard]] const Failure& failure() const noexcept { return failure_; }
  [[nodiscard]] const Fd& socket() const noexcept { return socket_; }
  [[nodiscard]] const Mapping& own_segment() const noexcept { return own_segment_; }
  [[nodiscard]] const Mapping& peer_segment() const noexcept { return peer_segment_; }

 private:
  enum class State : std::uint8_t { idle, listening, dialling, done };

  void enter(State next) noexcept {
    HEADRACE_ASSERT(
        state_ == State::idle ? next != State::done : state_ != State::done && next == State::done,
        "a connector either listens or dials, and then ends once");
    state_ = next;
  }

  void on_listener_readable(std::uint32_t /*events*/) { run_step(&Connector::accept); }
  void on_socket_readable(std::uint32_t /*events*/) { run_step(&Connector::receive_hello); }

  /// A step returns true once the peer's segment is mapped, and throws if that has become impossible.
  void run_step(bool (Connector::*step)()) {
    try {
      const bool mapped = (this->*step)();
      if (!mapped) return;
    } catch (const Error& error) {
      failure_ = Failure{error};
    }
    enter(State::done);
    socket_watch_.stop();
    listener_watch_.stop();
    listener_.reset();
    on_done_();
  }

  bool accept() {
    // A new connection replaces one that has sent no hello.
    if (socket_ && receive_hello()) return true;
    Fd accepted = accept_socket(listener_);
    if (!accepted && !would_block(errno)) throw system_failure("cannot accept on a Unix socket");
    if (!accepted) return false;
    socket_watch_.stop();
    socket_ = std::move(accepted);
    socket_watch_.set(socket_.get(), EPOLLIN);
    return receive_hello();
  }

  void send_hello() {
    SealedMemory memory = SealedMemory::create(segment::size);
    const int number = errno;
    if (!memory) throw mapping_failure("cannot make a sealed memfd", segment::size, number);
    if (!send_with_fd(socket_, SocketMessage{SocketMessage::Kind::hello, secret_}, memory.file.get()))
      throw system_failure("cannot pass a memfd");
    own_segment_ = std::move(memory.mapping);
  }

  bool receive_hello() {
    const auto hello = recv_with_fd<SocketMessage>(socket_);
    if (hello.status == RecvStatus::empty) return false;
    if (hello.status == RecvStatus::closed || hello.message.kind != SocketMessage::Kind::hello ||
        !same_secret(hello.message.words, secret_)) {
      if (state_ == State::dialling) throw Error{Errc::peer_lost, "the peer did not attach"};
      // Anyone on the host can find the socket's name, and a stranger must not spoil the rail.
      socket_watch_.stop();
      socket_.reset();
      return false;
    }
    if (!hello.file) throw system_failure("cannot take the peer's memfd", EMFILE);
    peer_segment_ = SealedMemory::view(hello.file);
    if (!peer_segment_) throw SealedMemory::view_failure("cannot map the peer's memfd", hello.file);
    if (peer_segment_.bytes().size() != segment::size)
      throw Error{Errc::protocol_violation, "the peer's memfd has the wrong size"};
    if (state_ == State::listening) send_hello();
    return true;
  }

  Failure failure_;
  Fd socket_;
  Mapping own_segment_;
  Mapping peer_segment_;
  Secret secret_;
  Callback<> on_done_;
  Fd listener_;
  Watch listener_watch_;
  Watch socket_watch_;
  State state_ = State::idle;
};

}  // namespace headrace::detail::shm
