#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/core/assert.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/cm_events.hpp"
#include "headrace/transport/rdma/port.hpp"

namespace headrace::detail::rdma {

/// Connects one queue pair through rdma_cm, which alone can make iWARP's TCP connection. The dialler's
/// private data is the rail's secret, and then its handshake.
class IwarpConnector {
 public:
  /// `on_connected` gets the peer's handshake. `on_ended` says why the connection failed or ended.
  IwarpConnector(CmEvents& events, const Options& options, const Port& port, ibv_qp& qp, const Secret& secret,
                 Callback<const Handshake&> on_connected, Callback<Failure> on_ended)
      : options_{options},
        qp_{qp},
        max_reads_{port.device->limits().max_qp_init_rd_atom},
        secret_{secret},
        on_connected_{on_connected},
        on_ended_{on_ended},
        id_{events.bind(port.ip, &on_event_)} {
    if (!id_) throw Error{Errc::no_transport, "no RDMA device has the address " + port.ip.host()};
    std::uint8_t service = options.rdma.traffic_class;
    if (service != 0 && ::rdma_set_option(id_.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &service, 1) != 0)
      throw system_failure("cannot set the traffic class");
  }

  /// Returns the TCP port.
  std::uint16_t listen(const Handshake& own) {
    own_ = own;
    if (::rdma_listen(id_.get(), 4) != 0) throw system_failure("rdma_cm cannot listen");
    enter(State::listening);
    return SocketAddress{::rdma_get_local_addr(id_.get())}.port();
  }

  void dial(const Handshake& own, const Handshake& peer, const SocketAddress& host) {
    own_ = own;
    peer_ = peer;
    const SocketAddress remote = host.with_port(peer.header.port.tcp_port);
    if (::rdma_resolve_addr(id_.get(), nullptr, const_cast<sockaddr*>(remote.get()), resolve_timeout_ms()) !=
        0) {
      const int error = errno;
      throw system_failure("no RDMA route to " + remote.host(), error);
    }
    enter(State::resolving);
  }

 private:
  /// An acceptor goes from `idle` through `listening` to `paired`. A dialler goes from `idle` through
  /// `resolving` and `requested` to `paired`.
  enum class State : std::uint8_t { idle, listening, resolving, requested, paired };

  void enter(State next) noexcept {
    HEADRACE_ASSERT((state_ == State::idle && (next == State::listening || next == State::resolving)) ||
                        (state_ == State::resolving && next == State::requested) ||
                        ((state_ == State::listening || state_ == State::requested) && next == State::paired),
                    "a connector either listens or dials, and takes one peer");
    state_ = next;
  }

  [[nodiscard]] int resolve_timeout_ms() const noexcept {
    const auto limit = std::chrono::duration_cast<std::chrono::milliseconds>(options_.handshake_timeout / 2);
    return static_cast<int>(std::clamp<std::int64_t>(limit.count(), 1, 5000));
  }

  void on_event(const CmEvent& event) {
    try {
      handle_event(event);
    } catch (const Error& error) {
      on_ended_(Failure{error});
    }
  }

  void handle_event(const CmEvent& event) {
    switch (event.type) {
      case RDMA_CM_EVENT_ADDR_RESOLVED:
        if (::rdma_resolve_route(id_.get(), resolve_timeout_ms()) != 0)
          throw system_failure("cannot resolve the RDMA route");
        return;
      case RDMA_CM_EVENT_ROUTE_RESOLVED: return connect();
      case RDMA_CM_EVENT_CONNECT_REQUEST: return accept(event);
      case RDMA_CM_EVENT_ESTABLISHED:
        if (state_ != State::requested) return;
        enter(State::paired);
        return on_connected_(peer_);
      case RDMA_CM_EVENT_DISCONNECTED: throw Error{Errc::peer_lost, "the connection was closed"};
      case RDMA_CM_EVENT_TIMEWAIT_EXIT:
      case RDMA_CM_EVENT_ADDR_CHANGE: return;
      default:
        throw Error{system_code(ENETUNREACH), std::string{"rdma_cm reports "} + ::rdma_event_str(event.type) +
                                                  " (status " + std::to_string(event.status) + ")"};
    }
  }

  [[nodiscard]] rdma_conn_param conn_param() const noexcept {
    rdma_conn_param params{};
    params.responder_resources = own_.header.reads;
    params.initiator_depth = static_cast<std::uint8_t>(std::min<int>(max_reads_, peer_.header.reads));
    params.qp_num = qp_.qp_num;
    return params;
  }

  void connect() {
    const std::string greeting =
        std::string{reinterpret_cast<const char*>(&secret_), sizeof secret_} + own_.encode();
    rdma_conn_param request = conn_param();
    request.private_data = greeting.data();
    request.private_data_len = static_cast<std::uint8_t>(greeting.size());
    if (::rdma_connect(id_.get(), &request) != 0) throw system_failure("rdma_cm cannot connect");
    enter(State::requested);
  }

  [[nodiscard]] bool shows_secret(const std::string& data) const noexcept {
    return data.size() >= sizeof(Secret) &&
           same_secret(load<Secret>(reinterpret_cast<const std::byte*>(data.data())), secret_);
  }

  /// The kernel moves the queue pair to its working state.
  void accept(const CmEvent& event) {
    CmId requester{event.id};
    if (state_ != State::listening || !shows_secret(event.private_data)) {
      ::rdma_reject(requester.get(), nullptr, 0);
      return;
    }
    enter(State::paired);
    id_ = std::move(requester);
    peer_ = Handshake::decode(std::string_view{event.private_data}.substr(sizeof(Secret)));
    rdma_conn_param reply = conn_param();
    if (::rdma_accept(id_.get(), &reply) != 0) throw system_failure("rdma_cm cannot accept");
    on_connected_(peer_);
  }

  const Options& options_;
  ibv_qp& qp_;
  int max_reads_;
  Secret secret_;
  Callback<const Handshake&> on_connected_;
  Callback<Failure> on_ended_;
  Callback<const CmEvent&> on_event_ = Callback<const CmEvent&>::to<&IwarpConnector::on_event>(this);
  Handshake own_;
  Handshake peer_;
  State state_ = State::idle;
  /// At the acceptor this is the listener, until the dialler has come.
  CmId id_;
};

}  // namespace headrace::detail::rdma
