// The library's insides, for a program that defines HEADRACE_SEPARATE_COMPILATION in all of its files, so
// that they compile quickly. The CMake target headrace::separate does that and adds this file, and each
// transport's target defines its HEADRACE_WITH_ macro.
#include "headrace/channel/calls.hpp"
#include "headrace/memory/calls.hpp"
#include "headrace/transport/shm.hpp"
#include "headrace/transport/shm/backend.hpp"
#ifdef HEADRACE_WITH_AUTH
#include "headrace/auth/calls.hpp"
#endif
#ifdef HEADRACE_WITH_TCP
#include "headrace/transport/tcp.hpp"
#include "headrace/transport/tcp/backend.hpp"
#endif
#ifdef HEADRACE_WITH_RDMA
#include "headrace/transport/rdma.hpp"
#include "headrace/transport/rdma/backend.hpp"
#endif
#ifdef HEADRACE_WITH_DPDK
#include "headrace/transport/dpdk.hpp"
#include "headrace/transport/dpdk/backend.hpp"
#endif

namespace headrace::detail {

template TransportSlot open_transport<Shm>(DriverContext);
#ifdef HEADRACE_WITH_TCP
template TransportSlot open_transport<Tcp>(DriverContext);
#endif
#ifdef HEADRACE_WITH_RDMA
template TransportSlot open_transport<Rdma>(DriverContext);
#endif
#ifdef HEADRACE_WITH_DPDK
template TransportSlot open_transport<BasicDpdk<Swift>>(DriverContext);
template TransportSlot open_transport<BasicDpdk<Cubic>>(DriverContext);
#endif

}  // namespace headrace::detail
