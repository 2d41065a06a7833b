// The whole library as one file, for a build without CMake that defines HEADRACE_SEPARATE_COMPILATION in all
// of its files. Each HEADRACE_WITH_ macro adds a part that needs a vendor's library. The CMake target
// headrace::separate compiles the same parts one by one.
#include "headrace/separate/channel.cpp"
#include "headrace/separate/engine.cpp"
#include "headrace/separate/feed.cpp"
#ifdef HEADRACE_WITH_AUTH
#include "headrace/separate/auth.cpp"
#endif
#ifdef HEADRACE_WITH_TCP
#include "headrace/separate/tcp.cpp"
#endif
#ifdef HEADRACE_WITH_RDMA
#include "headrace/separate/rdma.cpp"
#endif
#ifdef HEADRACE_WITH_FABRIC
#include "headrace/separate/fabric.cpp"
#endif
#ifdef HEADRACE_WITH_DPDK
#include "headrace/separate/dpdk.cpp"
#endif
