#include "headrace/transport/rdma.hpp"

#include "headrace/channel/impl/open_transport.hpp"
#include "headrace/transport/rdma/backend.hpp"

namespace headrace::detail {

template TransportSlot open_transport<Rdma>(DriverContext);

}  // namespace headrace::detail
