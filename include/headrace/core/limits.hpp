#pragma once

#include <sys/resource.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "headrace/core/error.hpp"
#include "headrace/core/size.hpp"

// The process's resource limits, and the errors that name them.
namespace headrace::detail {

inline constexpr std::size_t no_limit = RLIM_INFINITY;

/// Returns the soft limit on a resource such as `RLIMIT_NOFILE`. A process may change it at any time.
inline std::size_t resource_limit(int resource) noexcept {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  ::getrlimit(resource, &limit);
  return limit.rlim_cur;
}

/// Returns `ulimit -n`.
inline std::size_t descriptor_limit() noexcept { return resource_limit(RLIMIT_NOFILE); }

/// Gives `ulimit -f` in bytes. The kernel kills a process that grows a file past it, even a memfd.
inline std::size_t file_size_limit() noexcept { return resource_limit(RLIMIT_FSIZE); }

/// Gives vm.max_map_count, or the kernel's default if that cannot be read.
inline std::size_t mapping_limit() noexcept {
  std::array<char, 32> line{};
  std::size_t limit = 0;
  if (std::FILE* const file = std::fopen("/proc/sys/vm/max_map_count", "re")) {
    if (std::fgets(line.data(), line.size(), file) != nullptr)
      limit = std::strtoull(line.data(), nullptr, 10);
    static_cast<void>(std::fclose(file));
  }
  return limit != 0 ? limit : 65530;
}

/// Reads a size such as "VmLck:" from this process's status file. Returns zero if it cannot be read.
inline std::size_t process_bytes(const char* field) noexcept {
  std::size_t kibibytes = 0;
  if (std::FILE* const status = std::fopen("/proc/self/status", "re")) {
    for (std::array<char, 128> line{}; std::fgets(line.data(), line.size(), status) != nullptr;) {
      const std::size_t length = std::strlen(field);
      if (std::strncmp(line.data(), field, length) == 0)
        kibibytes = std::strtoull(&line[length], nullptr, 10);
    }
    static_cast<void>(std::fclose(status));
  }
  return kibibytes * kib;
}

/// Names the limit that a new mapping of `size` bytes would pass, with the remedy. It is empty if there is
/// none.
inline std::string passed_memory_limit(std::size_t size) {
  struct Limit {
    int resource;
    const char* field;
    const char* name;
    const char* flag;
  };
  for (const Limit& each : {Limit{RLIMIT_AS, "VmSize:", "address space", "-v"},
                            Limit{RLIMIT_DATA, "VmData:", "private memory", "-d"}}) {
    const std::size_t limit = resource_limit(each.resource);
    if (limit == no_limit) continue;
    // Other threads may have freed a little since the failure. With no reading, the limit is still the
    // likeliest cause.
    const std::size_t held = process_bytes(each.field);
    if (held != 0 && held + mib < limit && size < limit - held - mib) continue;
    return std::string{"the limit on "} + each.name + " is " + format_size(limit) + ", with " +
           format_size(held) + " in use; raise it with `ulimit " + each.flag + "`";
  }
  return {};
}

/// Makes the error for `size` bytes that could not be mapped.
inline Error mapping_failure(const std::string& doing, std::size_t size, int number) {
  // After `mlockall`, every new mapping is locked.
  if (number == EAGAIN)
    return {Errc::memlock_limit, doing + ": the process locks all its memory; raise `ulimit -l`"};
  const std::string limit = number == ENOMEM ? passed_memory_limit(size) : "";
  return limit.empty() ? system_failure(doing, number) : Error{system_code(number), doing + ": " + limit};
}

/// Makes an error that states the limit, the need and the remedy. `held` is what counts against the limit
/// already.
inline Error memlock_error(const std::string& doing, std::size_t need, std::size_t held) {
  const std::size_t limit = resource_limit(RLIMIT_MEMLOCK);
  if (held + need <= limit) return system_failure(doing + " " + format_size(need), ENOMEM);
  return {Errc::memlock_limit, doing + " " + format_size(need) + ": the memlock limit is " +
                                   format_size(limit) + ", with " + format_size(held) +
                                   " in use; raise it with `ulimit -l " +
                                   std::to_string((held + need) / kib + 1) +
                                   "` (in Docker, `--ulimit memlock=-1`), or use less pinned memory"};
}

}  // namespace headrace::detail
