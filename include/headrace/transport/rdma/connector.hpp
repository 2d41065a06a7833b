#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "headrace/core/assert.hpp"
#include "headrace/transport/rdma/iwarp_connector.hpp"
#include "headrace/transport/rdma/next_hop.hpp"

namespace headrace::detail::rdma {

/// Names a queue pair that a rail wants joined to one of the peer's.
struct QpEnd {
  ibv_qp* qp = nullptr;
  QpRole role = QpRole::control;
  QpRole peer_role = QpRole::control;
  /// These `ibv_access_flags` say what the peer may do through it.
  unsigned remote_access = 0;
};

/// Holds what the two ends of a rail have agreed.
struct Agreement {
  std::size_t peer_receives = 0;
  /// A queue pair has at most this many READs on the wire.
  std::size_t max_reads = 0;
  std::size_t max_message = 0;
  /// These are ready to send. The peer had no partner for the others.
  std::vector<const ibv_qp*> joined;
  /// This end sends the first packet, since the peer was ready before it.
  bool sends_first = false;

  [[nodiscard]] bool has_joined(const ibv_qp* qp) const noexcept {
    return std::ranges::find(joined, qp) != joined.end();
  }
};

/// Joins a rail's queue pairs to the peer's. The acceptor's offer and the dialler's answer carry all that it
/// needs. On iWARP, rdma_cm joins the first queue pair, and there are no others. Every call may throw.
class Connector {
 public:
  /// Moves the queue pairs to INIT, so that the rail can post its `receives`. The first is the control queue
  /// pair. `on_connected` may be called from within `dial` or `take_answer`. `on_ended` gets the faults that
  /// come after those have returned.
  Connector(Poller& poller, CmEvents& cm_events, const Options& options, Port port, std::vector<QpEnd> ends,
            std::size_t receives, const Secret& secret, Callback<const Agreement&> on_connected,
            Callback<Failure> on_ended)
      : options_{options.rdma},
        port_{std::move(port)},
        ends_{std::move(ends)},
        on_connected_{on_connected},
        on_ended_{on_ended},
        next_hop_{poller, Callback<bool>::to<&Connector::on_lookup_over>(this)} {
    own_.header.port = port_.address;
    own_.header.max_message = port_.attributes.max_msg_sz;
    own_.header.receives = static_cast<std::uint16_t>(receives);
    own_.header.reads = static_cast<std::uint8_t>(std::min(port_.device->limits().max_qp_rd_atom, 16));
    for (const QpEnd& end : ends_) {
      move_to_init(end);
      const auto first_psn = static_cast<std::uint32_t>(make_secret()[0] & psn_mask);
      own_.queue_pairs.push_back({end.qp->qp_num, first_psn, 0, end.role, end.peer_role});
    }
    if (!port_.device->iwarp()) return;
    HEADRACE_ASSERT(ends_.size() == 1, "a rail on iWARP has one queue pair");
    iwarp_ =
        std::make_unique<IwarpConnector>(cm_events, options, port_, *ends_[0].qp, secret,
                                         Callback<const Handshake&>::to<&Connector::finish>(this), on_ended);
  }
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;

  std::string offer() {
    // On iWARP the dialler must send first. Elsewhere the acceptor is the last to be ready.
    sends_first_ = !iwarp_;
    if (iwarp_) {
      own_.header.port.tcp_port = iwarp_->listen(own_);
    } else {
      query_ece();
    }
    return own_.encode();
  }

  void dial(const Handshake& offer, const RailParams& params) {
    sends_first_ = iwarp_ != nullptr;
    // An offer leads a TCP connection only to the set-up socket's peer, or to this very host.
    if (iwarp_) return iwarp_->dial(own_, offer, params.remote.loopback() ? port_.ip : params.remote);
    query_ece();
    connect(offer);
  }

  /// It is empty until the queue pairs are joined, since the acceptor sends as soon as it has this.
  [[nodiscard]] const std::string& answer() const noexcept { return answer_; }

  void take_answer(const std::string& text) {
    const Handshake answer = Handshake::decode(text);
    if (iwarp_ || answer.header.port.protocol != port_.address.protocol)
      throw Error{Errc::protocol_violation, "the peer's answer does not fit the offer"};
    connect(answer);
  }

 private:
  static constexpr std::uint32_t psn_mask = 0xffffff;

  static void modify(ibv_qp& qp, ibv_qp_attr& attributes, int mask, const std::string& doing) {
    if (const int error = ::ibv_modify_qp(&qp, &attributes, IBV_QP_STATE | mask))
      throw system_failure(doing, error);
  }

  [[nodiscard]] std::uint8_t max_reads(const Handshake& peer) const noexcept {
    return static_cast<std::uint8_t>(
        std::min<int>(port_.device->limits().max_qp_init_rd_atom, peer.header.reads));
  }

  /// Most devices have no enhanced connection establishment, and connect without it.
  void query_ece() noexcept {
    for (std::size_t index = 0; index < ends_.size(); ++index) {
      ibv_ece ece{};
      if (::ibv_query_ece(ends_[index].qp, &ece) != 0) return;
      own_.header.ece_vendor = ece.vendor_id;
      own_.queue_pairs[index].ece_options = ece.options;
    }
  }

  void set_ece(ibv_qp& qp, const Handshake& peer, const QpDescription& partner) const {
    if (own_.header.ece_vendor == 0 || own_.header.ece_vendor != peer.header.ece_vendor) return;
    ibv_ece ece{peer.header.ece_vendor, partner.ece_options, 0};
    const int error = ::ibv_set_ece(&qp, &ece);
    if (error != 0 && error != EOPNOTSUPP) throw system_failure("cannot set the peer's ECE options", error);
  }

  [[nodiscard]] std::string no_route() const {
    return "no RDMA route from " + port_.name() + " to " + describe(peer_.header.port);
  }

  void connect(const Handshake& peer) {
    peer_ = peer;
    if (!next_hop_.start(port_, peer_.header.port.gid)) join();
  }

  void on_lookup_over(bool answered) {
    if (!answered) {
      return on_ended_({system_code(EHOSTUNREACH),
                        no_route() + ": the next hop does not answer ARP or neighbour discovery"});
    }
    try {
      join();
    } catch (const Error& error) {
      on_ended_(Failure{error});
    }
  }

  void join() {
    for (std::size_t index = 0; index < ends_.size(); ++index) {
      const QpDescription* const partner = peer_.partner_of(own_, index);
      if (partner == nullptr) continue;
      ibv_qp& qp = *ends_[index].qp;
      set_ece(qp, peer_, *partner);
      move_to_rtr(qp, peer_.header.port, *partner);
      move_to_rts(qp, own_.queue_pairs[index], max_reads(peer_));
    }
    if (!sends_first_) {
      // The device has now cut the options down to those that both ends have.
      query_ece();
      answer_ = own_.encode();
    }
    finish(peer_);
  }

  /// The rail may then destroy the queue pairs that were not joined.
  void finish(const Handshake& peer) {
    Agreement agreement{peer.header.receives,
                        max_reads(peer),
                        std::min(own_.header.max_message, peer.header.max_message),
                        {},
                        sends_first_};
    for (std::size_t index = 0; index < ends_.size(); ++index) {
      if (peer.partner_of(own_, index) != nullptr) agreement.joined.push_back(ends_[index].qp);
    }
    on_connected_(agreement);
  }

  void move_to_init(const QpEnd& end) const {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_INIT;
    attributes.pkey_index = port_.pkey_index;
    attributes.port_num = port_.number;
    attributes.qp_access_flags = end.remote_access;
    const int partition = port_.device->iwarp() ? 0 : IBV_QP_PKEY_INDEX;
    modify(*end.qp, attributes, partition | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "cannot set up a queue pair");
  }

  [[nodiscard]] ibv_ah_attr path_to(const PortAddress& peer) const noexcept {
    ibv_ah_attr path{};
    path.port_num = port_.number;
    const bool infiniband = port_.address.protocol == Protocol::infiniband;
    path.dlid = infiniband ? peer.lid : 0;
    // On Ethernet the service level is the priority, which switches take from the top bits of the DSCP.
    path.sl =
        static_cast<std::uint8_t>(infiniband ? options_.traffic_class & 15 : options_.traffic_class >> 5);
    path.is_global = port_.address.needs_grh != 0 || peer.needs_grh != 0;
    std::ranges::copy(peer.gid, path.grh.dgid.raw);
    path.grh.sgid_index = port_.gid_index;
    path.grh.hop_limit = 64;
    path.grh.traffic_class = infiniband ? 0 : options_.traffic_class;
    return path;
  }

  /// On RoCE this blocks until the kernel knows the next hop.
  void move_to_rtr(ibv_qp& qp, const PortAddress& peer, const QpDescription& partner) const {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_RTR;
    attributes.ah_attr = path_to(peer);
    attributes.path_mtu = static_cast<ibv_mtu>(std::min(port_.address.mtu, peer.mtu));
    attributes.dest_qp_num = partner.number & psn_mask;
    attributes.rq_psn = partner.first_psn & psn_mask;
    attributes.max_dest_rd_atomic = own_.header.reads;
    attributes.min_rnr_timer = 12;
    modify(qp, attributes,
           IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
               IBV_QP_MIN_RNR_TIMER,
           no_route());
  }

  void move_to_rts(ibv_qp& qp, const QpDescription& own, std::uint8_t reads) const {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_RTS;
    attributes.sq_psn = own.first_psn;
    attributes.max_rd_atomic = reads;
    attributes.retry_cnt = options_.retries;
    // Credits see to it that a receive is always posted. Waiting for one would only hide a fault.
    attributes.rnr_retry = 0;
    // The device counts in powers of two of 4.096 microseconds.
    const auto units = static_cast<std::uint64_t>((options_.ack_timeout.count() - 1) / 4096);
    attributes.timeout = static_cast<std::uint8_t>(std::clamp(64 - std::countl_zero(units), 1, 31));
    modify(qp, attributes,
           IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
           "cannot start a queue pair");
  }

  const RdmaOptions& options_;
  Port port_;
  std::vector<QpEnd> ends_;
  Callback<const Agreement&> on_connected_;
  Callback<Failure> on_ended_;
  NextHopLookup next_hop_;
  Handshake own_;
  Handshake peer_;
  std::string answer_;
  bool sends_first_ = false;
  std::unique_ptr<IwarpConnector> iwarp_;
};

}  // namespace headrace::detail::rdma
