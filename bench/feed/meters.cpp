#include "meters.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <ctime>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

namespace bench::feed {
namespace {

double status_mib(pid_t process, const std::string& field) {
  const std::string path = "/proc/" + std::to_string(process) + "/status";
  std::ifstream status{path};
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field + ':')) return std::stod(line.substr(field.size() + 1)) / 1024;
  }
  // Only a process that has exited lacks these fields.
  throw std::runtime_error("process " + std::to_string(process) + " ended early: " + path + " has no " +
                           field);
}

double shared_read_only_mib(pid_t process) {
  std::ifstream maps{"/proc/" + std::to_string(process) + "/smaps"};
  double kib = 0;
  bool counts = false;
  // Each mapping has a line of addresses and permissions, then lines that name a field and give its value.
  for (std::string first, second, rest; maps >> first >> second && std::getline(maps, rest);) {
    if (!first.ends_with(':')) counts = second == "r--s" && rest.find("/memfd:") != std::string::npos;
    if (counts && first == "Rss:") kib += std::stod(second);
  }
  return kib / 1024;
}

}  // namespace

double cpu_seconds(pid_t process) {
  clockid_t clock{};
  timespec time{};
  if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &time) != 0)
    throw std::runtime_error("cannot read the CPU clock of process " + std::to_string(process));
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9);
}

Resident resident(pid_t process) {
  const double mapped = shared_read_only_mib(process);
  return {status_mib(process, "VmHWM") - status_mib(process, "RssFile") - mapped, mapped};
}

std::uint64_t tcp_bytes_received() {
  std::uint64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(std::stoi(entry.path().filename()), IPPROTO_TCP, TCP_INFO, &info, &size) == 0)
      bytes += info.tcpi_bytes_received;
  }
  return bytes;
}

}  // namespace bench::feed
