#include "headrace/transport/tcp.hpp"

#include "headrace/channel/impl/open_transport.hpp"
#include "headrace/transport/tcp/backend.hpp"

namespace headrace::detail {

template TransportSlot open_transport<Tcp>(DriverContext);

}  // namespace headrace::detail
