#include "support/process.hpp"

// A later file of the unity build needs this, and before glibc 2.36 it cannot follow the kernel's headers.
#include <sys/mount.h>

#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <array>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>

#include "support/descriptor.hpp"
#include "support/expect.hpp"

namespace test {
namespace {

// DPDK's interrupt thread closes its epoll descriptor and makes another after a port has come or gone.
bool dpdk_thread_is_awake() {
  std::error_code ignored;
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task", ignored}) {
    std::string id;
    std::string name;
    std::string state;
    std::ifstream{task.path() / "stat"} >> id >> name >> state;
    if (name == "(eal-intr-thread)" || name == "(dpdk-intr)") return state != "S";
  }
  return false;
}

}  // namespace

std::vector<int> open_descriptors() {
  repeat_until([] { return !dpdk_thread_is_awake(); });
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    descriptors.push_back(std::stoi(entry.path().filename().string()));
  }
  return descriptors;
}

std::size_t status_bytes(std::string_view field) {
  std::ifstream status{"/proc/self/status"};
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoul(line.substr(field.size() + 1)) * 1024;
  }
  throw std::runtime_error{"no " + std::string{field} + " in /proc/self/status"};
}

std::size_t thread_count() {
  std::size_t count = 0;
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
    std::string name;
    std::ifstream{task.path() / "comm"} >> name;
    if (!name.empty() && !name.starts_with("iou-")) ++count;
  }
  return count;
}

Millis thread_cpu_time() {
  timespec time{};
  checked(::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time), "clock_gettime");
  return std::chrono::seconds{time.tv_sec} + Millis{time.tv_nsec / 1'000'000};
}

bool kernel_is_at_least(int major, int minor) {
  std::pair<int, int> version;
  char dot = 0;
  std::ifstream{"/proc/sys/kernel/osrelease"} >> version.first >> dot >> version.second;
  return version >= std::pair{major, minor};
}

std::string why_no_io_uring() {
  io_uring_params parameters{};
  const Descriptor ring{static_cast<int>(::syscall(SYS_io_uring_setup, 1, &parameters))};
  return ring.get() >= 0 ? "" : "io_uring is not allowed here: " + std::generic_category().message(errno);
}

void limit_resource(int resource, std::size_t value) {
  rlimit limit{};
  checked(::getrlimit(resource, &limit), "getrlimit");
  limit.rlim_cur = value;
  if (::setrlimit(resource, &limit) != 0) throw Unsupported{"a hard limit is under " + std::to_string(value)};
}

void limit_descriptors(std::size_t count) {
  const rlimit limit{.rlim_cur = count, .rlim_max = count};
  checked(::setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

void allow_descriptors(std::size_t count) { limit_resource(RLIMIT_NOFILE, count); }

void cap_memory_and_time([[maybe_unused]] std::size_t bytes) {
  // A sanitizer holds freed memory back, and is slow.
#ifndef HEADRACE_SANITIZED
  // Unlike RLIMIT_AS, this leaves out the addresses that malloc only reserves for each thread.
  const std::size_t total = status_bytes("VmData") + bytes;
  const rlimit memory{.rlim_cur = total, .rlim_max = total};
  checked(::setrlimit(RLIMIT_DATA, &memory), "setrlimit");
  const auto seconds = 10 * static_cast<rlim_t>(slowdown());
  const rlimit time{.rlim_cur = seconds, .rlim_max = seconds};
  checked(::setrlimit(RLIMIT_CPU, &time), "setrlimit");
#endif
}

void give_up_root() {
  constexpr uid_t nobody = 65534;
  if (::geteuid() != 0) return;
  if (::setgid(nobody) != 0 || ::setuid(nobody) != 0)
    throw Unsupported{"root cannot become an ordinary user here"};
  // A change of user resets both.
  ::prctl(PR_SET_DUMPABLE, 1);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void limit_locked_memory(std::size_t bytes) {
  const rlimit limit{.rlim_cur = bytes, .rlim_max = bytes};
  if (::setrlimit(RLIMIT_MEMLOCK, &limit) != 0) throw Unsupported{"the memlock limit is lower already"};
  give_up_root();
}

void forbid_io_uring() {
  std::array<sock_filter, 5> steps{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, SYS_io_uring_setup, 0, 2),
      BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, SYS_io_uring_register, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{.len = steps.size(), .filter = steps.data()};
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    throw Unsupported{"seccomp filters are not allowed here"};
  }
}

}  // namespace test
