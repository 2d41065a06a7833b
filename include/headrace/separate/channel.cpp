// This part has nodes, channels and memory. Shm is here too, since it has no target that could ask for it.
#include "headrace/channel/calls.hpp"
#include "headrace/memory/calls.hpp"
#include "headrace/transport/shm.hpp"
#include "headrace/transport/shm/backend.hpp"

namespace headrace::detail {

template TransportSlot open_transport<Shm>(DriverContext);

}  // namespace headrace::detail
