#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "headrace/core/id_map.hpp"
#include "headrace/core/list.hpp"
#include "headrace/packet/connection.hpp"
#include "headrace/transport/dpdk/loans.hpp"
#include "headrace/transport/dpdk/wire.hpp"

namespace headrace::detail::dpdk {

struct Busy;
struct OnMemif;

/// What a node's rails share with its driver.
template <class Rail>
struct Rails {
  const Options& options;
  Timers& timers;
  /// By the number that their packets carry.
  IdMap<Rail> all;
  /// Those with something to do, now or by a deadline.
  List<Rail, Busy> busy;
  List<Rail, OnMemif> on_memif;
};

/// One reliable connection on a wire. It greets the peer, and is then both the port and the sink of a
/// `packet::Connection`.
template <class Sink, packet::Controller Control>
class Rail : public Hook<Busy>, public Hook<OnMemif> {
 public:
  /// The dialling end has the other's `offer`. Throws.
  Rail(Rails<Rail>& rails, Sink& sink, Wire wire, const Offer* offer)
      : rails_{rails}, sink_{sink}, wire_{std::move(wire)}, dials_{offer != nullptr} {
    if (dials_) {
      wire_.aim_at(offer->ip, offer->udp_port);
      terms_.peers = offer->connection;
    }
    rails_.all.insert(terms_.own, this);
    if (wire_.memif() != nullptr) rails_.on_memif.push_back(*this);
    stir();
  }

  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    Eal::enrol_thread();
    if (up_ && !down_) connection_->reset(rails_.timers.now(), *this);
    wire_.transmitter().flush();
    loans_.recall(wire_.transmitter());
    rails_.all.erase(terms_.own);
  }

  [[nodiscard]] Offer offer() const noexcept { return wire_.offer(terms_.own); }
  [[nodiscard]] Wire& wire() noexcept { return wire_; }

  bool post(FrameHeader head, ConstBytes body) {
    stir();
    return !down_ && connection_->post(head, body);
  }

  std::size_t post(ChunkHeader place, Piece source) {
    refused_ |= loans_.full();
    const std::size_t taken = down_ || loans_.full() ? 0 : connection_->post(place, source);
    if (taken == 0) return 0;
    const char* const why = sluggish_ ? "the driver is slow to give buffers back" : wire_.why_copied(source);
    if (why != nullptr && why_staged_ != why) why_staged_ = why;
    loans_.on_posted(why == nullptr);
    stir();
    return taken;
  }

  [[nodiscard]] RailReport report() const {
    RailReport report;
    wire_.describe(report);
    if (!connection_) return report;
    report.detail += ", MTU " + std::to_string(terms_.packet_size + packet::ip_size + packet::udp_size) +
                     ", " + Control::name + ", " + std::to_string(connection_->counts().packets_resent) +
                     " packets resent";
    const std::uint64_t placed = connection_->inbound().bytes_placed();
    report.bytes_staged = bytes_staged_;
    report.bytes_copied = bytes_staged_ + placed + wire_.driver_copies() * (bytes_sent_ + placed);
    if (bytes_staged_ != 0)
      report.fallbacks.push_back({"dpdk zero copy", "payload was copied into packets: " + why_staged_});
    return report;
  }

  /// A datagram with this rail's number. True if it was more than an acknowledgement.
  bool take(Instant now, const packet::Datagram& datagram, Duration away) {
    if (down_) return false;
    stir();
    if (datagram.payload.size() == sizeof(packet::Greeting)) {
      on_greeting(datagram);
      return true;
    }
    if (!up_ || datagram.payload.size() < sizeof(packet::Head) || !wire_.comes_from_peer(datagram.header))
      return false;
    connection_->on_packet(now, datagram.payload, away);
    return load<packet::Head>(datagram.payload.data()).kind <= packet::Kind::chunk;
  }

  /// Nothing more will come on its memif link.
  void on_link_drained() {
    if (!connection_ || !connection_->inbound().paused()) on_down(wire_.memif()->ending());
  }

  /// Does what is due. True if that moved data.
  bool work(Instant now) {
    if (!stirred_ && now < due_) return false;
    stirred_ = false;
    if (greeting_due_ || !up_) greet(now);
    bool worked = false;
    if (up_ && !down_) {
      connection_->deliver();
      worked = release_chunks(now);
      worked |= connection_->transmit(now, *this) != 0;
      if (connection_->unanswered_since() != never) watch_silence(now);
      const bool waiting = connection_->inbound().paused() || loans_.overdue();
      due_ = waiting ? now : connection_->deadline();
    }
    if (down_ || (due_ == never && !stirred_)) Hook<Busy>::unlink();
    return worked;
  }

  // The connection's port.
  bool send(ConstBytes head, ConstBytes payload) {
    return wire_.transmitter().send(wire_.route(), head, payload);
  }

  bool lend(ConstBytes head, ConstBytes payload, std::uint64_t chunk) {
    Loan* const loan = loans_.count_of(chunk);
    if (!wire_.transmitter().send(wire_.route(), head, payload, loan)) return false;
    bytes_sent_ += payload.size();
    if (loan == nullptr) bytes_staged_ += payload.size();
    return true;
  }

  // The connection's sink.
  bool on_frame(FrameHeader head, ConstBytes body) { return sink_.on_frame(head, body); }
  ChunkTarget claim(ChunkHeader place, std::size_t length) { return sink_.claim(place, length); }
  void on_placed() { sink_.on_placed(); }
  void on_released() noexcept { loans_.on_arrived(); }
  void on_writable() { sink_.on_writable(); }

  void on_down(Failure why) {
    if (!std::exchange(down_, true)) sink_.on_down(std::move(why));
  }

 private:
  void stir() noexcept {
    stirred_ = true;
    if (!Hook<Busy>::linked()) rails_.busy.push_back(*this);
  }

  void on_greeting(const packet::Datagram& datagram) {
    // The acceptor's answer may have been lost.
    greeting_due_ = !dials_;
    if (connection_) return;
    const auto greeting = load<packet::Greeting>(datagram.payload.data());
    if (greeting.packet_size < packet::least_packet) return on_down(bad_record("too small an MTU"));
    try {
      if (!dials_) wire_.aim_at(datagram.header.from_ip, datagram.header.from_port);
    } catch (const Error& error) {
      return on_down(Failure{error});
    }
    terms_.peers = greeting.own;
    terms_.packet_size = std::min<std::uint64_t>(terms_.packet_size, greeting.packet_size);
    connection_.emplace(*this, terms_);
  }

  /// The dialler greets until it is answered, and the acceptor answers each greeting.
  void greet(Instant now) {
    if (down_) return;
    due_ = now;
    if (dials_ ? !connection_ : greeting_due_) {
      const bool again = now >= retry_at_;
      if (again)
        retry_at_ = now + std::clamp<Duration>((now - began_) / 2, std::chrono::milliseconds{1},
                                               std::chrono::milliseconds{100});
      greeting_due_ |= again;
      if (wire_.resolve(again) && greeting_due_)
        greeting_due_ = !send(bytes_of(packet::Greeting{terms_.peers, terms_.own, terms_.packet_size}), {});
    } else if (dials_) {
      greeting_due_ = false;
    }
    if (up_) return;
    if (connection_ && !greeting_due_) {
      up_ = true;
      sink_.on_up();
    } else if (dials_ && now - began_ > rails_.options.handshake_timeout / 4 * 3) {
      on_down({Errc::host_lost, wire_.diagnose()});
    }
  }

  bool release_chunks(Instant now) {
    bool any = false;
    for (; loans_.release(); any = true) sink_.on_released();
    if (any && std::exchange(refused_, false)) sink_.on_writable();
    if (any || !loans_.overdue()) {
      released_at_ = now;
      reclaims_ = 0;
    }
    // Later chunks usually push it out of the driver's ring.
    if (loans_.overdue() && (loans_.all_arrived() || now - released_at_ > std::chrono::microseconds{200})) {
      wire_.transmitter().reclaim();
      sluggish_ |= ++reclaims_ > 256 && now - released_at_ > std::chrono::seconds{1};
    }
    return any;
  }

  /// A peer that is away from its poll is silent too, so only the time counts in which it was seen to poll.
  void watch_silence(Instant now) {
    constexpr int rounds = 8;
    const Instant since = connection_->unanswered_since();
    if (since > looked_at_) missed_ = 0;
    if (now - std::max(since, looked_at_) < rails_.options.host_timeout / (rounds + 2)) return;
    looked_at_ = now;
    // The next hop may have another address by now.
    wire_.resolve(true);
    if (sink_.peer_has_polled() && ++missed_ == rounds)
      on_down({Errc::host_lost, "the peer polls, and yet: " + wire_.diagnose()});
  }

  Rails<Rail>& rails_;
  Sink& sink_;
  Wire wire_;
  packet::Terms terms_{make_secret()[0], 0, wire_.port().mtu - packet::ip_size - packet::udp_size};
  std::optional<packet::Connection<Rail, Control>> connection_;
  Loans loans_;
  const bool dials_;
  bool up_ = false;
  bool down_ = false;
  bool stirred_ = false;
  bool greeting_due_ = false;
  bool refused_ = false;  // a chunk was, for want of a loan
  bool sluggish_ = false;
  int missed_ = 0;
  std::uint64_t reclaims_ = 0;
  Instant due_;
  const Instant began_ = rails_.timers.now();
  Instant retry_at_;
  Instant released_at_;
  Instant looked_at_;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t bytes_staged_ = 0;
  std::string why_staged_;
};

}  // namespace headrace::detail::dpdk
