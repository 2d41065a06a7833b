#pragma once

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "headrace/core/assert.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/cm_events.hpp"
#include "headrace/transport/rdma/device.hpp"

namespace headrace::detail::rdma {

/// A rail gives this to its connector once it has made its queue pair.
struct LocalEnd {
  ibv_qp* qp = nullptr;
  PrivateData private_data;
};

/// Connects one rail's queue pair through rdma_cm, so that the route picks the device and the GID. It first
/// calls `Owner::create_queue_pair`, which also posts the receives. Then it calls `on_connected` or `fail`,
/// and in the end `on_disconnected`.
template <class Owner>
class Connector {
 public:
  Connector(Owner& owner, CmEvents& events, DeviceTable& devices, const Options& options,
            const Secret& secret)
      : owner_{owner}, events_{events}, devices_{devices}, options_{options}, secret_{secret} {}

  /// Listens where the set-up socket arrived, and returns the address.
  std::string offer(const SocketAddress& local) {
    listener_ = local.loopback() ? bind_any_address() : bind(local);
    if (!listener_) throw Error{Errc::no_transport, "no RDMA device has the address " + local.host()};
    set_traffic_class(*listener_);
    if (::rdma_listen(listener_.get(), 4) != 0) throw system_failure("rdma_cm cannot listen");
    enter(State::listening);
    return SocketAddress{::rdma_get_local_addr(listener_.get())}.text();
  }

  void dial(const RailParams& params) {
    Endpoint offered = parse_endpoint(params.offer);
    SocketAddress local = params.local;
    SocketAddress remote = params.remote.with_port(offered.port);
    if (params.remote.loopback()) {
      // The offer is followed only to an address of this very host, so it is made the source as well.
      if (!offered.numeric() || offered.host.find_first_not_of("0123456789abcdef.:") != std::string::npos)
        throw Error{Errc::bad_address};
      remote = resolve(offered).front();
      local = remote;
    }
    id_ = bind(local);
    if (!id_) throw Error{Errc::no_transport, "no RDMA device has the address " + local.host()};
    set_traffic_class(*id_);
    if (::rdma_resolve_addr(id_.get(), nullptr, const_cast<sockaddr*>(remote.get()), resolve_timeout_ms()) !=
        0) {
      const int error = errno;
      throw system_failure("no RDMA route to " + remote.host(), error);
    }
    enter(State::resolving);
  }

  /// Moves the queue pair to the state, with the path that rdma_cm found.
  void modify_qp(ibv_qp& qp, ibv_qp_state state, std::uint8_t initiator_depth = 0) const {
    ibv_qp_attr attributes{};
    attributes.qp_state = state;
    int mask = 0;
    if (::rdma_init_qp_attr(id_.get(), &attributes, &mask) != 0) throw system_failure("rdma_cm has no path");
    if (mask == 0) return;
    // A peer may read what is bound for it, and never write.
    if (!device_->iwarp()) attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    attributes.max_dest_rd_atomic = max_responder_resources();
    attributes.max_rd_atomic = initiator_depth;
    attributes.retry_cnt = options_.rdma.retries;
    // Credits see to it that a receive is always posted. Waiting for one would only hide a fault.
    attributes.rnr_retry = 0;
    // The device counts in powers of two of 4.096 microseconds.
    const auto units = static_cast<std::uint64_t>((options_.rdma.ack_timeout.count() - 1) / 4096);
    attributes.timeout = static_cast<std::uint8_t>(std::clamp(64 - std::countl_zero(units), 1, 31));
    if (const int error = ::ibv_modify_qp(&qp, &attributes, mask))
      throw system_failure("cannot set up the queue pair", error);
  }

  /// Tells rdma_cm that a packet has come, since the dialler's first may overtake the end of the handshake.
  void notify_established() noexcept { ::rdma_notify(id_.get(), IBV_EVENT_COMM_EST); }

  /// Describes the port and the GID that the route chose.
  [[nodiscard]] const std::string& route() const noexcept { return route_; }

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

  /// Returns null unless the address belongs to an RDMA device.
  CmId bind(const SocketAddress& local) {
    CmId id = events_.create_id(&on_event_);
    const SocketAddress address = local.with_port(0);
    if (::rdma_bind_addr(id.get(), const_cast<sockaddr*>(address.get())) != 0 || id->verbs == nullptr)
      return nullptr;
    device_ = devices_.device_for(*id);
    return id;
  }

  /// No RDMA device serves loopback. Two ends that met there are on one host, so any address will do.
  CmId bind_any_address() {
    ifaddrs* first = nullptr;
    if (::getifaddrs(&first) != 0) throw system_failure("cannot list this host's addresses");
    const std::unique_ptr<ifaddrs, Deleter<&::freeifaddrs>> list{first};
    std::string reason = "no RDMA device has an IP address";
    for (const ifaddrs* at = first; at != nullptr; at = at->ifa_next) {
      const SocketAddress address = at->ifa_addr != nullptr ? SocketAddress{at->ifa_addr} : SocketAddress{};
      if (!address || address.loopback() || (at->ifa_flags & IFF_UP) == 0) continue;
      // An address with a scope is link-local.
      if (address.host().find('%') != std::string::npos) continue;
      try {
        if (CmId id = bind(address)) return id;
      } catch (const Error& error) {
        reason = error.what();
      }
    }
    throw Error{Errc::no_transport, reason};
  }

  void set_traffic_class(rdma_cm_id& id) const {
    std::uint8_t value = options_.rdma.traffic_class;
    if (value != 0 && ::rdma_set_option(&id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &value, sizeof value) != 0) {
      throw system_failure("cannot set the traffic class");
    }
  }

  void on_event(const CmEvent& event) {
    try {
      handle_event(event);
    } catch (const Error& error) {
      owner_.fail(Failure{error});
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
      case RDMA_CM_EVENT_CONNECT_RESPONSE:
      case RDMA_CM_EVENT_ESTABLISHED:
        if (state_ == State::requested) on_reply(event);
        return;
      case RDMA_CM_EVENT_DISCONNECTED: return owner_.on_disconnected();
      case RDMA_CM_EVENT_TIMEWAIT_EXIT:
      case RDMA_CM_EVENT_ADDR_CHANGE: return;
      default:
        throw Error{system_code(ENETUNREACH), std::string{"rdma_cm reports "} + ::rdma_event_str(event.type) +
                                                  " (status " + std::to_string(event.status) + ")"};
    }
  }

  void create_queue_pair() {
    device_ = devices_.device_for(*id_);
    local_ = owner_.create_queue_pair(device_, device_->active_port(id_->port_num));
    local_.private_data.secret = secret_;
    std::array<char, INET6_ADDRSTRLEN> gid{};
    ::inet_ntop(AF_INET6, &id_->route.addr.addr.ibaddr.sgid, gid.data(), gid.size());
    route_ = device_->name() + " port " + std::to_string(id_->port_num) + ", GID " + gid.data();
  }

  [[nodiscard]] rdma_conn_param conn_param(std::uint8_t responder_resources,
                                           std::uint8_t initiator_depth) const noexcept {
    rdma_conn_param params{};
    params.private_data = &local_.private_data;
    params.private_data_len = sizeof(PrivateData);
    params.responder_resources = responder_resources;
    params.initiator_depth = initiator_depth;
    params.retry_count = options_.rdma.retries;
    params.qp_num = local_.qp->qp_num;
    return params;
  }

  [[nodiscard]] std::uint8_t max_responder_resources() const noexcept {
    return static_cast<std::uint8_t>(local_.private_data.reads);
  }

  [[nodiscard]] std::uint8_t initiator_depth_for(int peer_responder_resources) const noexcept {
    return static_cast<std::uint8_t>(
        std::min({device_->limits().max_qp_init_rd_atom, peer_responder_resources, 16}));
  }

  void connect() {
    create_queue_pair();
    rdma_conn_param request = conn_param(max_responder_resources(), initiator_depth_for(16));
    if (::rdma_connect(id_.get(), &request) != 0) throw system_failure("rdma_cm cannot connect");
    enter(State::requested);
  }

  [[nodiscard]] bool is_valid_peer(const std::optional<PrivateData>& private_data) const noexcept {
    return private_data && same_secret(private_data->secret, secret_) && private_data->reads > 0 &&
           private_data->receives >= 8 && private_data->max_message >= 8 * kib;
  }

  void accept(const CmEvent& event) {
    CmId requester{event.id};
    if (state_ != State::listening || !is_valid_peer(event.private_data)) {
      ::rdma_reject(requester.get(), nullptr, 0);
      return;
    }
    enter(State::paired);
    id_ = std::move(requester);
    listener_.reset();
    create_queue_pair();
    const std::uint8_t initiator_depth = initiator_depth_for(event.private_data->reads);
    move_to_rts(initiator_depth);
    rdma_conn_param reply =
        conn_param(std::min(max_responder_resources(), event.responder_resources), initiator_depth);
    if (::rdma_accept(id_.get(), &reply) != 0) throw system_failure("rdma_cm cannot accept");
    owner_.on_connected(*event.private_data, initiator_depth, false);
  }

  void on_reply(const CmEvent& event) {
    enter(State::paired);
    if (!is_valid_peer(event.private_data))
      throw Error{Errc::protocol_violation, "a stranger answered the RDMA connection"};
    const std::uint8_t initiator_depth = initiator_depth_for(event.private_data->reads);
    // iWARP's CM moves the queue pair itself.
    if (event.type == RDMA_CM_EVENT_CONNECT_RESPONSE) {
      move_to_rts(initiator_depth);
      if (::rdma_establish(id_.get()) != 0) throw system_failure("rdma_cm cannot establish the connection");
    }
    owner_.on_connected(*event.private_data, initiator_depth, true);
  }

  void move_to_rts(std::uint8_t initiator_depth) {
    // INIT is set again, since the partition may be known only now.
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS})
      modify_qp(*local_.qp, state, initiator_depth);
  }

  Owner& owner_;
  CmEvents& events_;
  DeviceTable& devices_;
  const Options& options_;
  Secret secret_;
  Callback<const CmEvent&> on_event_ = Callback<const CmEvent&>::template to<&Connector::on_event>(this);
  std::shared_ptr<Device> device_;
  LocalEnd local_;
  std::string route_;
  State state_ = State::idle;
  CmId listener_;
  CmId id_;
};

}  // namespace headrace::detail::rdma
