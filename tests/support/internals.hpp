// The channel's insides, for a test that plays a peer or brings a transport of its own. A file that includes
// this compiles much of the channel again, so a test that needs only one private header should include that
// one.
#pragma once

#include <headrace/channel/impl/open_transport.hpp>
#include <headrace/headrace.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>

#ifdef HEADRACE_SEPARATE_COMPILATION
namespace headrace::detail {

// The compiled library has these, and this file has not read their back ends.
extern template TransportSlot open_transport<Shm>(DriverContext);
extern template TransportSlot open_transport<Tcp>(DriverContext);

}  // namespace headrace::detail
#endif
