// What the kernel says about this process, and ways to confine it.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "support/sanitized.hpp"
#include "support/time.hpp"

namespace test {

std::vector<int> open_descriptors();

// A line of /proc/self/status that is given in kB, such as "VmRSS" or "VmLck", in bytes.
std::size_t status_bytes(std::string_view field);

// Threads of this process, leaving out the kernel's own io_uring workers.
std::size_t thread_count();

Millis thread_cpu_time();

bool kernel_is_at_least(int major, int minor);

// Why this process may not use io_uring; empty if it may.
std::string why_no_io_uring();

// The rest change the process for good, so they are for children.

// Sets the soft limit on a resource such as RLIMIT_AS.
void limit_resource(int resource, std::size_t value);

void limit_descriptors(std::size_t count);

// Lets the process have this many, if the hard limit does.
void allow_descriptors(std::size_t count);

// Allocating more than `bytes` from now on fails, and ten seconds of CPU time kill the process.
void cap_memory_and_time(std::size_t bytes);

void give_up_root();

// Sets the limit on locked memory, and gives up root, which is exempt from it.
void limit_locked_memory(std::size_t bytes);

// Makes io_uring's system calls fail with EPERM, as Docker's default filter does.
void forbid_io_uring();

}  // namespace test
