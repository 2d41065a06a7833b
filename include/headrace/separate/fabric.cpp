#include "headrace/transport/fabric.hpp"

#include "headrace/channel/impl/open_transport.hpp"
#include "headrace/transport/fabric/backend.hpp"

namespace headrace::detail {

template TransportSlot open_transport<Fabric>(DriverContext);

}  // namespace headrace::detail
