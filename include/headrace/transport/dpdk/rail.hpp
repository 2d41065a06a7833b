#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/core/id_map.hpp"
#include "headrace/core/list.hpp"
#include "headrace/packet/connection.hpp"
#include "headrace/transport/dpdk/mbuf_refs.hpp"
#include "headrace/transport/dpdk/network_path.hpp"

namespace headrace::detail::dpdk {

struct InActiveList;
struct InMemifList;

/// A node's rails share this with its driver.
template <class Rail>
struct RailTable {
  const Options& options;
  Timers& timers;
  /// The key is the connection id that a rail's incoming packets carry.
  IdMap<Rail> by_id;
  /// These rails have something to do, now or by a deadline.
  List<Rail, InActiveList> active;
  List<Rail, InMemifList> on_memif;
};

/// One reliable connection on a network path. It exchanges hellos with the peer, and is then both the output
/// and the sink of a `packet::Connection`.
template <class Sink, packet::CongestionController Congestion>
class Rail : public Hook<InActiveList>, public Hook<InMemifList> {
 public:
  /// `offer` is null at the accepting end. It may throw.
  Rail(RailTable<Rail>& rails, Sink& sink, NetworkPath path, const Offer* offer)
      : rails_{rails}, sink_{sink}, path_{std::move(path)}, is_dialler_{offer != nullptr} {
    if (is_dialler_) {
      path_.set_destination(offer->ip, offer->udp_port);
      params_.peer_id = offer->connection;
    }
    rails_.by_id.insert(params_.local_id, this);
    if (path_.memif() != nullptr) rails_.on_memif.push_back(*this);
    schedule();
  }

  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;

  ~Rail() {
    Eal::register_thread();
    if (state_ == State::open) connection_->reset(rails_.timers.now(), *this);
    path_.tx_queue().flush();
    mbuf_refs_.drain(path_.tx_queue());
    rails_.by_id.erase(params_.local_id);
  }

  [[nodiscard]] Offer offer() const noexcept { return path_.offer(params_.local_id); }
  [[nodiscard]] NetworkPath& path() noexcept { return path_; }

  bool post(FrameHeader header, ConstBytes body) {
    HEADRACE_ASSERT(connection_ || is_down(), "nothing is posted before the rail has a connection");
    schedule();
    return !is_down() && connection_->post(header, body);
  }

  std::size_t post(ChunkHeader header, Piece source) {
    HEADRACE_ASSERT(connection_ || is_down(), "nothing is posted before the rail has a connection");
    chunk_refused_ |= mbuf_refs_.full();
    if (is_down() || mbuf_refs_.full()) return 0;
    const std::size_t taken = connection_->post(header, source);
    if (taken == 0) return 0;
    const char* const why_copied =
        driver_is_slow_ ? "the driver is slow to give buffers back" : path_.why_copied(source);
    if (why_copied != nullptr && why_staged_ != why_copied) why_staged_ = why_copied;
    mbuf_refs_.on_posted(why_copied == nullptr);
    schedule();
    return taken;
  }

  [[nodiscard]] RailReport report() const {
    RailReport report;
    path_.describe(report);
    if (!connection_) return report;
    report.detail += ", MTU " + std::to_string(params_.packet_size + packet::ip_size + packet::udp_size) +
                     ", " + Congestion::name + ", " + std::to_string(connection_->counters().packets_resent) +
                     " packets resent";
    const std::uint64_t placed = connection_->rx().bytes_placed();
    report.bytes_staged = bytes_staged_;
    report.bytes_copied = bytes_staged_ + placed + path_.driver_copies() * (bytes_sent_ + placed);
    if (bytes_staged_ != 0)
      report.fallbacks.push_back({"dpdk zero copy", "payload was copied into packets: " + why_staged_});
    return report;
  }

  /// Handles a datagram that has this rail's id. Returns true if it was more than an acknowledgement.
  [[gnu::always_inline]] bool on_datagram(Instant now, const packet::Datagram& datagram,
                                          Duration poll_delay) {
    if (is_down()) return false;
    schedule();
    if (datagram.payload.size() == sizeof(packet::Hello)) {
      on_hello(datagram);
      return true;
    }
    if (state_ != State::open || datagram.payload.size() < sizeof(packet::Header) ||
        !path_.comes_from_peer(datagram))
      return false;
    connection_->on_packet(now, datagram.payload, poll_delay);
    return load<packet::Kind>(&datagram.payload[offsetof(packet::Header, kind)]) <= packet::Kind::chunk;
  }

  /// The driver calls this when nothing more will come on the rail's memif link.
  void on_link_drained() {
    if (!connection_ || !connection_->rx().paused()) on_down(path_.memif()->failure());
  }

  /// Does what is due, and returns true if that moved data.
  bool progress(Instant now) {
    if (!scheduled_ && now < deadline_) return false;
    scheduled_ = false;
    if (!is_down() && (hello_due_ || state_ != State::open)) progress_handshake(now);
    bool worked = false;
    if (state_ == State::open) {
      connection_->deliver();
      worked = release_chunks(now);
      worked |= connection_->transmit(now, *this, packets_per_poll()) != 0;
      if (connection_->unanswered_since() != never) check_liveness(now);
      const bool must_poll = connection_->rx().paused() || mbuf_refs_.awaits_driver();
      deadline_ = must_poll ? now : connection_->deadline();
    }
    if (is_down() || (deadline_ == never && !scheduled_)) Hook<InActiveList>::unlink();
    return worked;
  }

  // The connection sends through these two functions.
  bool send(ConstBytes header, ConstBytes payload) {
    return path_.tx_queue().send(path_.route(), header, payload);
  }

  std::size_t send(const packet::PacketRun& run) {
    MbufRefCount* const refs = mbuf_refs_.count_of(run.chunk);
    const std::size_t count = path_.tx_queue().send(path_.route(), run, refs);
    bytes_sent_ += count * run.first_payload.size();
    if (refs == nullptr) bytes_staged_ += count * run.first_payload.size();
    return count;
  }

  // The connection delivers through the functions from here on.
  bool on_frame(FrameHeader header, ConstBytes body) { return sink_.on_frame(header, body); }
  ChunkTarget claim(ChunkHeader header, std::size_t length) { return sink_.claim(header, length); }
  void on_placed() { sink_.on_placed(); }
  void on_released() noexcept { mbuf_refs_.on_acked(); }
  void on_writable() { sink_.on_writable(); }

  void on_down(Failure why) {
    if (is_down()) return;
    enter(State::down);
    sink_.on_down(std::move(why));
  }

 private:
  enum class State : std::uint8_t {
    connecting,
    /// The peer's hello has come, so there is a connection. An acceptor has yet to send its answer.
    hello_received,
    open,
    down,
  };

  void enter(State next) noexcept {
    HEADRACE_ASSERT((state_ == State::connecting && next == State::hello_received) ||
                        (state_ == State::hello_received && next == State::open) ||
                        (state_ != State::down && next == State::down),
                    "a DPDK rail opens once, after the peer's hello, and goes down once");
    state_ = next;
  }

  [[nodiscard]] bool is_down() const noexcept { return state_ == State::down; }

  /// The limit keeps a round short, whatever the MTU.
  [[nodiscard]] std::size_t packets_per_poll() const noexcept {
    return params_.packet_size > 4 * kib ? 64 : 128;
  }

  /// Has `progress` run in the driver's next round, whatever the deadline.
  void schedule() noexcept {
    scheduled_ = true;
    if (!Hook<InActiveList>::linked()) rails_.active.push_back(*this);
  }

  [[gnu::noinline]] void on_hello(packet::Datagram datagram) {
    // An acceptor answers every hello, since its earlier answer may have been lost.
    hello_due_ = !is_dialler_;
    if (state_ != State::connecting) return;
    const auto hello = load<packet::Hello>(datagram.payload.data());
    if (hello.packet_size < packet::min_packet_size) return on_down(protocol_error("too small an MTU"));
    try {
      if (!is_dialler_) path_.set_destination(datagram.from_ip(), datagram.from_port());
    } catch (const Error& error) {
      return on_down(Failure{error});
    }
    params_.peer_id = hello.sender_id;
    params_.packet_size = std::min<std::uint64_t>(params_.packet_size, hello.packet_size);
    connection_.emplace(*this, params_);
    enter(State::hello_received);
  }

  /// The dialler sends hellos until it is answered, and the acceptor answers each of them.
  void progress_handshake(Instant now) {
    deadline_ = now;
    if (is_dialler_ ? state_ == State::connecting : hello_due_) send_hello(now);
    if (state_ == State::open) return;
    if (state_ == State::hello_received && !hello_due_) {
      enter(State::open);
      sink_.on_up();
    } else if (is_dialler_ && now - created_at_ > rails_.options.handshake_timeout / 4 * 3) {
      on_down({Errc::host_lost, path_.diagnose()});
    }
  }

  void send_hello(Instant now) {
    const bool retry = now >= retry_at_;
    if (retry) {
      retry_at_ = now + std::clamp<Duration>((now - created_at_) / 2, std::chrono::milliseconds{1},
                                             std::chrono::milliseconds{100});
      hello_due_ = true;
    }
    const bool resolved = path_.resolve(retry);
    if (!resolved || !hello_due_) return;
    const packet::Hello hello{params_.peer_id, params_.local_id, params_.packet_size};
    if (send(bytes_of(hello), {})) hello_due_ = false;
  }

  /// Returns whether it released any.
  bool release_chunks(Instant now) {
    bool released = false;
    while (mbuf_refs_.pop_released_chunk()) {
      sink_.on_released();
      released = true;
    }
    if (released && chunk_refused_) {
      chunk_refused_ = false;
      sink_.on_writable();
    }
    if (released || !mbuf_refs_.awaits_driver()) {
      released_at_ = now;
      reclaim_attempts_ = 0;
    }
    // Later chunks usually push a chunk out of the driver's ring, so this waits a little if there are any.
    if (mbuf_refs_.awaits_driver() &&
        (mbuf_refs_.all_acked() || now - released_at_ > std::chrono::microseconds{200})) {
      path_.tx_queue().reclaim();
      ++reclaim_attempts_;
      driver_is_slow_ |= reclaim_attempts_ > 256 && now - released_at_ > std::chrono::seconds{1};
    }
    return released;
  }

  /// A peer that does not poll is silent too, so only the time counts in which it was seen to poll.
  void check_liveness(Instant now) {
    // The first check only asks, so the last one falls after the timeout.
    constexpr int max_missed_checks = 11;
    const Instant since = connection_->unanswered_since();
    if (since > checked_at_) missed_checks_ = 0;
    if (now - std::max(since, checked_at_) < rails_.options.host_timeout / (max_missed_checks - 1)) return;
    checked_at_ = now;
    // The next hop may have another address by now.
    path_.resolve(true);
    if (!sink_.peer_has_polled()) return;
    ++missed_checks_;
    if (missed_checks_ == max_missed_checks)
      on_down({Errc::host_lost, "the peer polls, and yet: " + path_.diagnose()});
  }

  RailTable<Rail>& rails_;
  Sink& sink_;
  NetworkPath path_;
  packet::ConnectionParams params_{make_secret()[0], 0,
                                   path_.port().mtu - packet::ip_size - packet::udp_size};
  std::optional<packet::Connection<Rail, Congestion>> connection_;
  MbufRefs mbuf_refs_;
  const bool is_dialler_;
  State state_ = State::connecting;
  bool scheduled_ = false;
  bool hello_due_ = false;
  /// A chunk was refused because `mbuf_refs_` was full, so the sink is owed a call of `on_writable`.
  bool chunk_refused_ = false;
  /// The driver has kept external mbufs for too long, so payload is now copied.
  bool driver_is_slow_ = false;
  int missed_checks_ = 0;
  std::uint64_t reclaim_attempts_ = 0;
  Instant deadline_;
  const Instant created_at_ = rails_.timers.now();
  Instant retry_at_;
  Instant released_at_;
  Instant checked_at_;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t bytes_staged_ = 0;
  std::string why_staged_;
};

}  // namespace headrace::detail::dpdk
