#pragma once

#include <cstdint>
#include <optional>

#include "headrace/core/bytes.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/core/random.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

/// Each end sends this to the other as rdma_cm's private data.
struct PrivateData {
  Secret secret{};
  std::uint32_t max_message = 0;
  /// The sender has posted this many receives, and can serve this many RDMA READs at once.
  std::uint16_t receives = 0;
  std::uint16_t reads = 0;
};

/// Holds a copy of an rdma_cm event, so that the original can be acknowledged before anything is destroyed.
struct CmEvent {
  rdma_cm_event_type type{};
  int status = 0;
  rdma_cm_id* id = nullptr;
  std::optional<PrivateData> private_data;
  std::uint8_t responder_resources = 0;
};

/// Reads a node's rdma_cm events. Each id's context is the `Callback<const CmEvent&>` that gets its events.
class CmEvents {
 public:
  explicit CmEvents(Poller& poller)
      : channel_{"cannot open rdma_cm (is the rdma_ucm module loaded?)", &::rdma_create_event_channel},
        watch_{poller, Callback<std::uint32_t>::to<&CmEvents::on_readable>(this)} {
    watch_.set(channel_.fd(), EPOLLIN);
  }

  CmId create_id(Callback<const CmEvent&>* on_event) const {
    rdma_cm_id* id = nullptr;
    if (::rdma_create_id(channel_.get(), &id, on_event, RDMA_PS_TCP) != 0)
      throw system_failure("cannot create an rdma_cm id");
    return CmId{id};
  }

 private:
  void on_readable(std::uint32_t /*events*/) {
    rdma_cm_event* raw = nullptr;
    for (int count = 0; count < 16 && ::rdma_get_cm_event(channel_.get(), &raw) == 0; ++count) {
      const rdma_conn_param& connection = raw->param.conn;
      CmEvent event{raw->event, raw->status, raw->id, {}, connection.responder_resources};
      // The private data may come padded.
      if (connection.private_data_len >= sizeof(PrivateData)) {
        event.private_data = load<PrivateData>(static_cast<const std::byte*>(connection.private_data));
      }
      ::rdma_ack_cm_event(raw);
      (*static_cast<Callback<const CmEvent&>*>(event.id->context))(event);
    }
  }

  EventChannel channel_;
  Watch watch_;
};

}  // namespace headrace::detail::rdma
