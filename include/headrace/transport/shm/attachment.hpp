#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "headrace/core/bytes.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/memory/mapping.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/letter.hpp"
#include "headrace/transport/shm/ring.hpp"

namespace headrace::detail::shm {

/// Each end owns a segment that the other can only read: a few words, then its outgoing ring. The words
/// are two lines apart, since processors fetch lines in pairs.
namespace segment {
/// How far the owner has read the other's ring.
inline constexpr std::size_t consumed = 0;
/// Changes whenever the owner goes to sleep. It is odd if the owner also waits for its ring to be read.
inline constexpr std::size_t sleeping = 128;
/// Nonzero once the owner's buffers may no longer hold what it sent.
inline constexpr std::size_t revoked = 256;
inline constexpr std::size_t ring = 64 * kib;  // a whole page on any system
inline constexpr std::size_t size = ring + ring_size;
}  // namespace segment

/// Swaps segments with the peer. Only success here proves that the two share memory.
class Attachment {
 public:
  /// `on_end` is called once, from a poll, when `failure` or the mappings are set.
  Attachment(Poller& poller, const Secret& secret, Callback<> on_end)
      : secret_{secret},
        on_end_{on_end},
        listener_watch_{poller, Callback<std::uint32_t>::to<&Attachment::on_caller>(this)},
        watch_{poller, Callback<std::uint32_t>::to<&Attachment::on_letter>(this)} {}

  std::string offer() {
    const Secret name = make_secret();
    listener_ = listen_locally(name);
    listener_watch_.set(listener_.get(), EPOLLIN);
    return {reinterpret_cast<const char*>(name.data()), sizeof name};
  }

  void dial(const std::string& offer) {
    socket = dial_locally(offer_as<Secret>(offer));
    greet();
    watch_.set(socket.get(), EPOLLIN);
  }

  Failure failure;
  Fd socket;
  Mapping own;
  Mapping peers;

 private:
  void greet() {
    SealedMemory memory = SealedMemory::create(segment::size);
    if (!memory) throw system_failure("cannot make a sealed memfd");
    if (!send_letter(socket, Letter{Letter::Kind::greeting, secret_}, memory.file.get())) {
      throw system_failure("cannot pass a memfd");
    }
    own = std::move(memory.mapping);
  }

  void on_caller(std::uint32_t /*events*/) {
    attempt([&] {
      // A newcomer takes the place of a caller that has not greeted.
      if (socket && hear()) return true;
      Fd caller = accept_socket(listener_);
      if (!caller && !would_block(errno)) throw system_failure("cannot accept on a Unix socket");
      if (!caller) return false;
      watch_.stop();
      socket = std::move(caller);
      watch_.set(socket.get(), EPOLLIN);
      return hear();
    });
  }

  void on_letter(std::uint32_t /*events*/) {
    attempt([&] { return hear(); });
  }

  template <class Step>
  void attempt(Step step) {
    try {
      if (!step()) return;
    } catch (const Error& error) {
      failure = Failure{error};
    }
    watch_.stop();
    listener_watch_.stop();
    listener_.reset();
    on_end_();
  }

  /// True once attached.
  bool hear() {
    const auto delivery = receive_letter<Letter>(socket);
    if (delivery.status == Post::nothing) return false;
    if (delivery.status == Post::ended || delivery.letter.kind != Letter::Kind::greeting ||
        !same_secret(delivery.letter.words, secret_)) {
      if (!listener_) throw Error{Errc::peer_lost, "the peer did not attach"};
      // Anyone on the host can find the name, and a stranger must not spoil the rail.
      watch_.stop();
      socket.reset();
      return false;
    }
    if (!delivery.file) throw system_failure("cannot take the peer's memfd", EMFILE);
    peers = SealedMemory::view(delivery.file);
    if (!peers) throw system_failure("cannot map the peer's memfd");
    if (peers.bytes().size() != segment::size)
      throw Error{Errc::protocol_violation, "the peer's memfd has the wrong size"};
    if (!own) greet();
    return true;
  }

  Secret secret_;
  Callback<> on_end_;
  Fd listener_;
  Watch listener_watch_;
  Watch watch_;
};

}  // namespace headrace::detail::shm
