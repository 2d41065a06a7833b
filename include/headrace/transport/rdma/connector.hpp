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

#include "headrace/seam/rail.hpp"
#include "headrace/transport/rdma/device.hpp"
#include "headrace/transport/rdma/events.hpp"

namespace headrace::detail::rdma {

/// Connects one rail's queue pair through rdma_cm, so that the route picks the device and the GID.
/// `Owner::prepare(device, port)` creates the queue pair and posts its receives; then `on_connected` or
/// `fail` follows, and in the end `on_disconnected`.
template <class Owner>
class Connector {
 public:
  struct Prepared {
    ibv_qp* qp = nullptr;
    Greeting greeting;
  };

  Connector(Owner& owner, Events& events, Devices& devices, const Options& options, const Secret& secret)
      : owner_{owner}, events_{events}, devices_{devices}, options_{options}, secret_{secret} {}

  /// Listens where the set-up socket arrived, and gives the address.
  std::string offer(const SocketAddress& local) {
    listener_ = local.loopback() ? bind_anywhere() : bind(local);
    if (!listener_) throw Error{Errc::no_transport, "no RDMA device has the address " + local.host()};
    set_traffic_class(*listener_);
    if (::rdma_listen(listener_.get(), 4) != 0) throw system_failure("rdma_cm cannot listen");
    return SocketAddress{::rdma_get_local_addr(listener_.get())}.text();
  }

  void dial(const RailParams& plan) {
    Endpoint offered = parse_endpoint(plan.offer);
    SocketAddress local = plan.local;
    SocketAddress remote = plan.remote.with_port(offered.port);
    if (plan.remote.loopback()) {
      // The offer is followed only to an address of this very host: it is the source as well.
      if (!offered.numeric() || offered.host.find_first_not_of("0123456789abcdef.:") != std::string::npos)
        throw Error{Errc::bad_address};
      local = remote = resolve(offered).front();
    }
    id_ = bind(local);
    if (!id_) throw Error{Errc::no_transport, "no RDMA device has the address " + local.host()};
    set_traffic_class(*id_);
    if (::rdma_resolve_addr(id_.get(), nullptr, const_cast<sockaddr*>(remote.get()), resolve_time()) != 0) {
      const int number = errno;
      throw system_failure("no RDMA route to " + remote.host(), number);
    }
  }

  /// Takes the queue pair a step further, with the path that rdma_cm found.
  void move_to(ibv_qp& qp, ibv_qp_state state, std::uint8_t issued = 0) const {
    ibv_qp_attr attributes{};
    attributes.qp_state = state;
    int mask = 0;
    if (::rdma_init_qp_attr(id_.get(), &attributes, &mask) != 0) throw system_failure("rdma_cm has no path");
    if (mask == 0) return;
    // A peer may read what is bound for it, and never write.
    if (!device_->iwarp()) attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    attributes.max_dest_rd_atomic = reads_served();
    attributes.max_rd_atomic = issued;
    attributes.retry_cnt = options_.rdma.retries;
    // Credits see to it that a receive is always posted. Waiting for one would only hide a fault.
    attributes.rnr_retry = 0;
    // The device counts in powers of two of 4.096 microseconds.
    const auto units = static_cast<std::uint64_t>((options_.rdma.ack_timeout.count() - 1) / 4096);
    attributes.timeout = static_cast<std::uint8_t>(std::clamp(64 - std::countl_zero(units), 1, 31));
    if (const int number = ::ibv_modify_qp(&qp, &attributes, mask))
      throw system_failure("cannot set up the queue pair", number);
  }

  /// The dialler's first packet may overtake the end of the CM's handshake.
  void confirm() noexcept { ::rdma_notify(id_.get(), IBV_EVENT_COMM_EST); }

  /// The port and the GID that the route chose.
  [[nodiscard]] const std::string& route() const noexcept { return route_; }

 private:
  [[nodiscard]] int resolve_time() const noexcept {
    const auto limit = std::chrono::duration_cast<std::chrono::milliseconds>(options_.handshake_timeout / 2);
    return static_cast<int>(std::clamp<std::int64_t>(limit.count(), 1, 5000));
  }

  /// Null unless the address belongs to an RDMA device.
  CmId bind(const SocketAddress& local) {
    CmId id = events_.create_id(&on_event_);
    const SocketAddress address = local.with_port(0);
    if (::rdma_bind_addr(id.get(), const_cast<sockaddr*>(address.get())) != 0 || id->verbs == nullptr)
      return nullptr;
    device_ = devices_.serving(*id);
    return id;
  }

  /// No RDMA device serves loopback. Two ends that met there are on one host, so any address will do.
  CmId bind_anywhere() {
    ifaddrs* first = nullptr;
    if (::getifaddrs(&first) != 0) throw system_failure("cannot list this host's addresses");
    const std::unique_ptr<ifaddrs, Deleter<&::freeifaddrs>> list{first};
    std::string reason = "no RDMA device has an IP address";
    for (const ifaddrs* at = first; at != nullptr; at = at->ifa_next) {
      const SocketAddress address = at->ifa_addr != nullptr ? SocketAddress{at->ifa_addr} : SocketAddress{};
      if (!address || address.loopback() || (at->ifa_flags & IFF_UP) == 0) continue;
      if (address.host().find('%') != std::string::npos) continue;  // link-local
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

  void on_event(const Event& event) {
    try {
      step(event);
    } catch (const Error& error) {
      owner_.fail(Failure{error});
    }
  }

  void step(const Event& event) {
    switch (event.type) {
      case RDMA_CM_EVENT_ADDR_RESOLVED:
        if (::rdma_resolve_route(id_.get(), resolve_time()) != 0)
          throw system_failure("cannot resolve the RDMA route");
        return;
      case RDMA_CM_EVENT_ROUTE_RESOLVED: return connect();
      case RDMA_CM_EVENT_CONNECT_REQUEST: return accept(event);
      case RDMA_CM_EVENT_CONNECT_RESPONSE:
      case RDMA_CM_EVENT_ESTABLISHED: return dialled_ ? complete(event) : void();
      case RDMA_CM_EVENT_DISCONNECTED: return owner_.on_disconnected();
      case RDMA_CM_EVENT_TIMEWAIT_EXIT:
      case RDMA_CM_EVENT_ADDR_CHANGE: return;
      default:
        throw Error{system_code(ENETUNREACH), std::string{"rdma_cm reports "} + ::rdma_event_str(event.type) +
                                                  " (status " + std::to_string(event.status) + ")"};
    }
  }

  void prepare() {
    device_ = devices_.serving(*id_);
    prepared_ = owner_.prepare(device_, device_->active_port(id_->port_num));
    prepared_.greeting.secret = secret_;
    std::array<char, INET6_ADDRSTRLEN> gid{};
    ::inet_ntop(AF_INET6, &id_->route.addr.addr.ibaddr.sgid, gid.data(), gid.size());
    route_ = device_->name() + " port " + std::to_string(id_->port_num) + ", GID " + gid.data();
  }

  [[nodiscard]] rdma_conn_param parameters(std::uint8_t served, std::uint8_t issued) const noexcept {
    rdma_conn_param parameters{};
    parameters.private_data = &prepared_.greeting;
    parameters.private_data_len = sizeof(Greeting);
    parameters.responder_resources = served;
    parameters.initiator_depth = issued;
    parameters.retry_count = options_.rdma.retries;
    parameters.qp_num = prepared_.qp->qp_num;
    return parameters;
  }

  [[nodiscard]] std::uint8_t reads_served() const noexcept {
    return static_cast<std::uint8_t>(prepared_.greeting.reads);
  }

  [[nodiscard]] std::uint8_t reads_issued(int peer_serves) const noexcept {
    return static_cast<std::uint8_t>(std::min({device_->limits().max_qp_init_rd_atom, peer_serves, 16}));
  }

  void connect() {
    prepare();
    rdma_conn_param request = parameters(reads_served(), reads_issued(16));
    if (::rdma_connect(id_.get(), &request) != 0) throw system_failure("rdma_cm cannot connect");
    dialled_ = true;
  }

  [[nodiscard]] bool genuine(const std::optional<Greeting>& greeting) const noexcept {
    return greeting && same_secret(greeting->secret, secret_) && greeting->reads > 0 &&
           greeting->receives >= 8 && greeting->max_message >= 8 * kib;
  }

  void accept(const Event& event) {
    CmId caller{event.id};
    if (id_ || !genuine(event.greeting)) return static_cast<void>(::rdma_reject(caller.get(), nullptr, 0));
    id_ = std::move(caller);
    listener_.reset();
    prepare();
    const std::uint8_t issued = reads_issued(event.greeting->reads);
    activate(issued);
    rdma_conn_param reply = parameters(std::min(reads_served(), event.reads_wanted), issued);
    if (::rdma_accept(id_.get(), &reply) != 0) throw system_failure("rdma_cm cannot accept");
    owner_.on_connected(*event.greeting, issued, false);
  }

  void complete(const Event& event) {
    dialled_ = false;
    if (!genuine(event.greeting))
      throw Error{Errc::protocol_violation, "a stranger answered the RDMA connection"};
    const std::uint8_t issued = reads_issued(event.greeting->reads);
    // iWARP's CM moves the queue pair itself.
    if (event.type == RDMA_CM_EVENT_CONNECT_RESPONSE) {
      activate(issued);
      if (::rdma_establish(id_.get()) != 0) throw system_failure("rdma_cm cannot establish the connection");
    }
    owner_.on_connected(*event.greeting, issued, true);
  }

  void activate(std::uint8_t issued) {
    // INIT again, since the partition may be known only now.
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS})
      move_to(*prepared_.qp, state, issued);
  }

  Owner& owner_;
  Events& events_;
  Devices& devices_;
  const Options& options_;
  Secret secret_;
  Callback<const Event&> on_event_ = Callback<const Event&>::template to<&Connector::on_event>(this);
  std::shared_ptr<Device> device_;
  Prepared prepared_;
  std::string route_;
  bool dialled_ = false;  // and not yet answered
  CmId listener_;
  CmId id_;
};

}  // namespace headrace::detail::rdma
