#pragma once

#include <cstdint>
#include <optional>

#include "headrace/core/bytes.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/core/random.hpp"
#include "headrace/transport/rdma/handles.hpp"

namespace headrace::detail::rdma {

/// What each end tells the other in rdma_cm's private data.
struct Greeting {
  Secret secret{};
  std::uint32_t max_message = 0;
  /// Receives posted, and RDMA READs that it can serve at once.
  std::uint16_t receives = 0;
  std::uint16_t reads = 0;
};

/// An rdma_cm event, copied so that it could be acknowledged before anything is destroyed.
struct Event {
  rdma_cm_event_type type{};
  int status = 0;
  rdma_cm_id* id = nullptr;
  std::optional<Greeting> greeting;
  std::uint8_t reads_wanted = 0;
};

/// Reads a node's rdma_cm events. Each id's context is the `Callback<const Event&>` to give them to.
class Events {
 public:
  explicit Events(Poller& poller)
      : channel_{"cannot open rdma_cm (is the rdma_ucm module loaded?)", &::rdma_create_event_channel},
        watch_{poller, Callback<std::uint32_t>::to<&Events::on_ready>(this)} {
    watch_.set(channel_.fd(), EPOLLIN);
  }

  CmId create_id(Callback<const Event&>* on_event) const {
    rdma_cm_id* id = nullptr;
    if (::rdma_create_id(channel_.get(), &id, on_event, RDMA_PS_TCP) != 0)
      throw system_failure("cannot create an rdma_cm id");
    return CmId{id};
  }

 private:
  void on_ready(std::uint32_t /*events*/) {
    rdma_cm_event* raw = nullptr;
    for (int count = 0; count < 16 && ::rdma_get_cm_event(channel_.get(), &raw) == 0; ++count) {
      const rdma_conn_param& connection = raw->param.conn;
      Event event{raw->event, raw->status, raw->id, {}, connection.responder_resources};
      // It may come padded.
      if (connection.private_data_len >= sizeof(Greeting)) {
        event.greeting = load<Greeting>(static_cast<const std::byte*>(connection.private_data));
      }
      ::rdma_ack_cm_event(raw);
      (*static_cast<Callback<const Event&>*>(event.id->context))(event);
    }
  }

  EventChannel channel_;
  Watch watch_;
};

}  // namespace headrace::detail::rdma
