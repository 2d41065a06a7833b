#include "support/tight_hosts.hpp"

#include <sched.h>
#include <sys/mount.h>

#include "support/bytes.hpp"
#include "support/expect.hpp"
#include "support/namespaces.hpp"
#include "support/process.hpp"

namespace test {
namespace {

void keep_to_first_core() {
  cpu_set_t cores{};
  checked(::sched_getaffinity(0, sizeof cores, &cores), "sched_getaffinity");
  std::size_t first = 0;
  while (!CPU_ISSET(first, &cores)) ++first;
  CPU_ZERO(&cores);
  CPU_SET(first, &cores);
  checked(::sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
}

}  // namespace

std::vector<TightHost> tight_hosts() {
  return {{"a 64 KiB memlock limit", [] { limit_locked_memory(64 * kib); }},
          {"io_uring forbidden", &forbid_io_uring},
          {"a tiny /dev/shm", &shrink_dev_shm},
          {"64 descriptors", [] { limit_descriptors(64); }},
          {"its own PID and mount namespaces", [] { enter_namespaces(CLONE_NEWPID | CLONE_NEWNS); }},
          {"one core for both ends", &keep_to_first_core}};
}

Child start_on(const TightHost& host, const Child::Body& body) {
  return Child{[&](const Line& parent) {
    give_up_root();
    host.confine();
    // A new PID namespace holds only the children of the process that made it.
    Child{[&](const Line&) { body(parent); }}.join();
  }};
}

void shrink_dev_shm() {
  enter_namespaces(CLONE_NEWNS);
  if (::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
      ::mount("tiny", "/dev/shm", "tmpfs", 0, "size=1m") != 0) {
    throw Unsupported{"a tmpfs cannot be mounted here"};
  }
}

}  // namespace test
