#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "headrace/core/poller.hpp"
#include "headrace/transport/dpdk/memif_port.hpp"

namespace headrace::detail::dpdk {

/// A memif link to a peer on this host. The two drivers never talk directly: on hearing that its peer has
/// gone, a driver unmaps the rings from another thread, even in the middle of a burst. So each end passes on
/// the handshake and nothing after it, and the rings stay until this end has finished with them.
class Memif {
 public:
  struct Address {
    Secret socket{};
    MemifKey key;
  };

  /// The accepting end. Both throw.
  Memif(Poller& poller, const Secret& secret, std::size_t mtu)
      : Memif{poller,
              secret,
              mtu,
              {make_secret(), {make_secret()[0], make_secret()[0] | 1}},
              MemifPort::Role::server} {
    listener_ = listen_locally(address_.socket);
    listener_watch_.set(listener_.get(), EPOLLIN);
  }

  Memif(Poller& poller, const Secret& secret, std::size_t mtu, const Address& offered)
      : Memif{poller, secret, mtu, offered, MemifPort::Role::client} {
    peer_ = dial_locally(address_.socket);
    if (!send_letter(peer_, Message{{secret[0], secret[1]}})) throw system_failure("cannot greet the peer");
    peer_watch_.set(peer_.get(), EPOLLIN);
    driver_watch_.set(port_.control().get(), EPOLLIN);
  }

  [[nodiscard]] const Address& address() const noexcept { return address_; }
  [[nodiscard]] Transmitter& transmitter() noexcept { return port_.transmitter(); }
  /// Set once the peer has gone. What it sent can still be received.
  [[nodiscard]] const Failure& ending() const noexcept { return ending_; }

  bool connected() noexcept {
    return connected_ = connected_ || (handshake_over_ && port_.port().link_is_up());
  }

  /// Gives `take` each datagram of one burst, and tells how many there were.
  template <class Take>
  std::size_t receive(Take take) {
    if (!connected()) return 0;
    std::array<rte_mbuf*, burst> buffers;
    const std::uint16_t count = ::rte_eth_rx_burst(port_.port().id, 0, buffers.data(), burst_);
    for (const rte_mbuf* const buffer : std::span{buffers}.first(count)) {
      if (const auto datagram = packet::read_datagram(frame_of(*buffer))) take(*datagram);
    }
    if (count != 0) ::rte_pktmbuf_free_bulk(buffers.data(), count);
    return count == burst_ ? burst : count;
  }

 private:
  /// One of memif's, whose type is its first 16 bits. Before those, the dialler sends the rail's secret.
  struct Message {
    std::array<std::uint64_t, 16> words{};
  };

  Memif(Poller& poller, const Secret& secret, std::size_t mtu, const Address& address, MemifPort::Role role)
      : secret_{secret},
        address_{address},
        // The driver copies a burst, and it should still be in the cache when it is copied again.
        burst_{mtu > 4 * kib ? std::uint16_t{8} : burst},
        port_{role, address.key, mtu},
        listener_watch_{poller, Callback<std::uint32_t>::to<&Memif::on_caller>(this)},
        peer_watch_{poller, Callback<std::uint32_t>::to<&Memif::on_peer>(this)},
        driver_watch_{poller, Callback<std::uint32_t>::to<&Memif::on_driver>(this)} {}

  template <class Step>
  void attempt(Step step) {
    try {
      step();
    } catch (const Error& error) {
      ending_ = Failure{error};
      for (Watch* const watch : {&listener_watch_, &peer_watch_, &driver_watch_}) watch->stop();
    }
  }

  /// Anyone on the host can find the socket, so a newcomer takes the place of a caller that has not greeted.
  void on_caller(std::uint32_t /*events*/) {
    attempt([&] {
      if (peer_) hear_greeting();
      if (!listener_) return;
      Fd caller = accept_socket(listener_);
      if (!caller && !would_block(errno)) throw system_failure("cannot accept on a Unix socket");
      if (!caller) return;
      peer_watch_.stop();
      peer_ = std::move(caller);
      peer_watch_.set(peer_.get(), EPOLLIN);
    });
  }

  void hear_greeting() {
    const auto heard = receive_letter<Message>(peer_);
    if (heard.status == Post::nothing) return;
    if (heard.status == Post::ended ||
        !same_secret({heard.letter.words[0], heard.letter.words[1]}, secret_)) {
      peer_watch_.stop();
      return peer_.reset();
    }
    listener_watch_.stop();
    listener_.reset();
    driver_watch_.set(port_.control().get(), EPOLLIN);
  }

  void on_peer(std::uint32_t /*events*/) {
    attempt([&] {
      if (listener_) return hear_greeting();
      const auto heard = receive_letter<Message>(peer_);
      if (heard.status == Post::ended) throw Error{Errc::peer_lost, "the connection was closed"};
      if (heard.status == Post::nothing || handshake_over_) return;
      constexpr std::uint16_t connect = 6;
      handshake_over_ = (heard.letter.words[0] & 0xffff) >= connect;
      if (!send_letter(port_.control(), heard.letter, heard.file.get()))
        throw system_failure("cannot reach the memif driver");
    });
  }

  void on_driver(std::uint32_t /*events*/) {
    attempt([&] {
      const auto heard = receive_letter<Message>(port_.control());
      if (heard.status == Post::ended) throw Eal::failure("the memif driver gave up", ECONNABORTED);
      // If the peer has gone, its socket says so.
      if (heard.status == Post::letter) send_letter(peer_, heard.letter, heard.file.get());
    });
  }

  Secret secret_;
  Address address_;
  std::uint16_t burst_;
  MemifPort port_;
  Fd listener_;
  Fd peer_;
  Watch listener_watch_;
  Watch peer_watch_;
  Watch driver_watch_;
  bool handshake_over_ = false;
  bool connected_ = false;
  Failure ending_;
};

}  // namespace headrace::detail::dpdk
