// Calls what the library calls of DPDK's log, which has had a library of its own since DPDK 23.11.
#include <rte_ethdev.h>

int main() { return rte_openlog_stream(nullptr); }
