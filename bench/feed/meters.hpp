// What the kernel has counted, so that no cost is taken on the library's word.
#pragma once

#include <sys/types.h>

#include <cstdint>

namespace bench::feed {

/// User and system time of all the process's threads.
double cpu_seconds(pid_t process);

struct Resident {
  /// The most that it has had, less its code and `mapped_mib`.
  double peak_mib = 0;
  /// The pages of other processes that it has mapped to read, which count in their owners' peaks.
  double mapped_mib = 0;
};

Resident resident(pid_t process);

/// What has arrived on the TCP sockets that this process has open.
std::uint64_t tcp_bytes_received();

}  // namespace bench::feed
