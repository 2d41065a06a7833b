#include "headrace/transport/dpdk.hpp"

#include "headrace/channel/impl/open_transport.hpp"
#include "headrace/transport/dpdk/backend.hpp"

namespace headrace::detail {

template TransportSlot open_transport<BasicDpdk<Swift>>(DriverContext);
template TransportSlot open_transport<BasicDpdk<Cubic>>(DriverContext);

}  // namespace headrace::detail
