#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "headrace/core/address.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

/// Holds a copy of an rdma_cm event, so that the original can be acknowledged before anything is destroyed.
struct CmEvent {
  rdma_cm_event_type type{};
  int status = 0;
  rdma_cm_id* id = nullptr;
  std::string private_data;
};

/// Reads a node's rdma_cm events. Each id's context is the `Callback<const CmEvent&>` that gets its events.
/// Only iWARP needs rdma_cm, so it is opened for the first id.
class CmEvents {
 public:
  explicit CmEvents(Poller& poller) noexcept
      : watch_{poller, Callback<std::uint32_t>::to<&CmEvents::on_readable>(this)} {}

  /// Returns an id that is bound to the address, or null unless that belongs to an RDMA device. It may throw.
  CmId bind(const SocketAddress& local, Callback<const CmEvent&>* on_event) {
    if (!channel_) {
      channel_.emplace("iWARP needs rdma_cm, which cannot be opened (is the rdma_ucm module loaded?)",
                       &::rdma_create_event_channel);
    }
    watch_.set(channel_->fd(), EPOLLIN);
    rdma_cm_id* created = nullptr;
    if (::rdma_create_id(channel_->get(), &created, on_event, RDMA_PS_TCP) != 0)
      throw system_failure("cannot create an rdma_cm id");
    CmId id{created};
    const SocketAddress address = local.with_port(0);
    if (::rdma_bind_addr(id.get(), const_cast<sockaddr*>(address.get())) != 0 || id->verbs == nullptr)
      return nullptr;
    return id;
  }

 private:
  void on_readable(std::uint32_t /*events*/) {
    rdma_cm_event* raw = nullptr;
    for (int count = 0; count < 16 && channel_ && ::rdma_get_cm_event(channel_->get(), &raw) == 0; ++count) {
      const rdma_conn_param& connection = raw->param.conn;
      CmEvent event{raw->event, raw->status, raw->id, {}};
      if (connection.private_data != nullptr)
        event.private_data.assign(static_cast<const char*>(connection.private_data),
                                  connection.private_data_len);
      ::rdma_ack_cm_event(raw);
      (*static_cast<Callback<const CmEvent&>*>(event.id->context))(event);
    }
  }

  std::optional<EventChannel> channel_;
  Watch watch_;
};

}  // namespace headrace::detail::rdma
