#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "headrace/core/assert.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/transport/dpdk/memif_port.hpp"

namespace headrace::detail::dpdk {

/// Links to a peer on this host by memif. The two memif drivers never talk directly, because a driver that
/// hears that its peer has gone unmaps the rings from another thread, even in the middle of a burst. So each
/// end relays their handshake and nothing after it, and the rings stay until this end has finished with them.
class MemifLink {
 public:
  struct Address {
    Secret socket{};
    MemifKey key;
  };

  /// Makes the accepting end. It may throw.
  MemifLink(Poller& poller, const Secret& secret, std::size_t mtu)
      : MemifLink{poller,
                  secret,
                  mtu,
                  {make_secret(), {make_secret()[0], make_secret()[0] | 1}},
                  MemifPort::Role::server} {
    listener_ = listen_locally(address_.socket);
    listener_watch_.set(listener_.get(), EPOLLIN);
  }

  /// Makes the dialling end. It may throw.
  MemifLink(Poller& poller, const Secret& secret, std::size_t mtu, const Address& offered)
      : MemifLink{poller, secret, mtu, offered, MemifPort::Role::client} {
    peer_ = dial_locally(address_.socket);
    if (!send_with_fd(peer_, Message{{secret[0], secret[1]}})) throw system_failure("cannot greet the peer");
    peer_watch_.set(peer_.get(), EPOLLIN);
    start_relay();
  }

  [[nodiscard]] const Address& address() const noexcept { return address_; }
  [[nodiscard]] TxQueue& tx_queue() noexcept { return port_.tx_queue(); }
  void flush_cache(unsigned lcore) noexcept { port_.flush_cache(lcore); }
  /// This is set once the peer has gone, in any state. What the peer sent can still be received.
  [[nodiscard]] const Failure& failure() const noexcept { return failure_; }

  /// Returns whether frames can be sent and received.
  bool poll_link() noexcept {
    if (state_ == State::awaiting_link && port_.port().link_is_up()) enter(State::up);
    return state_ == State::up;
  }

  /// Passes each datagram of one burst to `deliver`, and returns the size of the burst. A full one counts as
  /// `max_burst`.
  template <class Deliver>
  std::size_t receive(Deliver deliver) {
    if (!poll_link()) return 0;
    std::array<rte_mbuf*, max_burst> mbufs;
    const std::uint16_t count = ::rte_eth_rx_burst(port_.port().id, 0, mbufs.data(), burst_size_);
    for (rte_mbuf* const mbuf : std::span{mbufs}.first(count)) {
      if (const auto datagram = packet::read_datagram(frame_of(*mbuf))) deliver(*datagram);
    }
    if (count != 0) ::rte_pktmbuf_free_bulk(mbufs.data(), count);
    return count == burst_size_ ? max_burst : count;
  }

 private:
  enum class State : std::uint8_t {
    /// The acceptor waits for a dialler that has the rail's secret.
    authenticating,
    relaying,
    /// The peer's last message of the handshake has been relayed.
    awaiting_link,
    up,
  };

  /// Holds a message of memif's, whose type is its first 16 bits. Before those, the dialler sends one that
  /// holds the rail's secret.
  struct Message {
    std::array<std::uint64_t, 16> words{};
  };

  MemifLink(Poller& poller, const Secret& secret, std::size_t mtu, const Address& address,
            MemifPort::Role role)
      : secret_{secret},
        address_{address},
        // The driver copies a burst, and it should still be in the cache when it is copied again.
        burst_size_{mtu > 4 * kib ? std::uint16_t{4} : max_burst},
        port_{role, address.key, mtu},
        listener_watch_{poller, Callback<std::uint32_t>::to<&MemifLink::on_listener_readable>(this)},
        peer_watch_{poller, Callback<std::uint32_t>::to<&MemifLink::on_peer_readable>(this)},
        driver_watch_{poller, Callback<std::uint32_t>::to<&MemifLink::on_driver_readable>(this)} {}

  void enter(State next) noexcept {
    HEADRACE_ASSERT(static_cast<int>(next) == static_cast<int>(state_) + 1,
                    "a memif link takes its states in order");
    state_ = next;
  }

  void start_relay() {
    enter(State::relaying);
    driver_watch_.set(port_.control().get(), EPOLLIN);
  }

  template <class Step>
  void fail_on_throw(Step step) {
    try {
      step();
    } catch (const Error& error) {
      failure_ = Failure{error};
      for (Watch* const watch : {&listener_watch_, &peer_watch_, &driver_watch_}) watch->stop();
    }
  }

  /// Anyone on the host can find the socket, so a new connection replaces one that has sent no secret.
  void on_listener_readable(std::uint32_t /*events*/) {
    fail_on_throw([&] {
      if (peer_) receive_secret();
      if (state_ != State::authenticating) return;
      Fd accepted = accept_socket(listener_);
      if (!accepted && !would_block(errno)) throw system_failure("cannot accept on a Unix socket");
      if (!accepted) return;
      peer_watch_.stop();
      peer_ = std::move(accepted);
      peer_watch_.set(peer_.get(), EPOLLIN);
    });
  }

  void receive_secret() {
    const auto input = recv_with_fd<Message>(peer_);
    if (input.status == RecvStatus::empty) return;
    if (input.status == RecvStatus::closed ||
        !same_secret({input.message.words[0], input.message.words[1]}, secret_)) {
      peer_watch_.stop();
      peer_.reset();
      return;
    }
    listener_watch_.stop();
    listener_.reset();
    start_relay();
  }

  void on_peer_readable(std::uint32_t /*events*/) {
    fail_on_throw([&] {
      if (state_ == State::authenticating) return receive_secret();
      const auto input = recv_with_fd<Message>(peer_);
      if (input.status == RecvStatus::closed) throw Error{Errc::peer_lost, "the connection was closed"};
      if (input.status == RecvStatus::empty || state_ != State::relaying) return;
      constexpr std::uint16_t connect_type = 6;
      if ((input.message.words[0] & 0xffff) >= connect_type) enter(State::awaiting_link);
      if (!send_with_fd(port_.control(), input.message, input.file.get()))
        throw system_failure("cannot reach the memif driver");
    });
  }

  void on_driver_readable(std::uint32_t /*events*/) {
    fail_on_throw([&] {
      const auto input = recv_with_fd<Message>(port_.control());
      if (input.status == RecvStatus::closed) throw Eal::failure("the memif driver gave up", ECONNABORTED);
      // The result is not needed: if the peer has gone, its socket says so.
      if (input.status == RecvStatus::received) send_with_fd(peer_, input.message, input.file.get());
    });
  }

  Secret secret_;
  Address address_;
  std::uint16_t burst_size_;
  MemifPort port_;
  Fd listener_;
  Fd peer_;
  Watch listener_watch_;
  Watch peer_watch_;
  Watch driver_watch_;
  State state_ = State::authenticating;
  Failure failure_;
};

}  // namespace headrace::detail::dpdk
