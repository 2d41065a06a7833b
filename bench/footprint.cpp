// What the library costs its host: allocations and memory growth in a steady stream, and CPU while it waits.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>

#include "common/allocations.hpp"
#include "common/tool.hpp"

namespace bench {
namespace {

constexpr std::chrono::seconds idle_time{1};

double resident_kib() {
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream statm{"/proc/self/statm"};
  if (!(statm >> mapped_pages >> resident_pages)) throw std::runtime_error("cannot read /proc/self/statm");
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1024;
}

/// The percentage of a core that it takes to wait for a message that never comes.
double idle_cpu_percent(Link& link) {
  const double before = process_cpu_seconds();
  const hr::Result result = link.channel().recv(data_tag, std::span<std::byte>{}).wait(idle_time);
  const double used = process_cpu_seconds() - before;
  if (result.error != hr::Errc::timed_out) link.check(result);
  return 100 * used / Seconds{idle_time}.count();
}

struct Cost {
  std::uint64_t allocations = 0;
  double growth_kib = 0;
  double idle_cpu_percent = 0;
};

class Footprint final : public Tool {
 public:
  Identity identity() const override {
    return {"footprint",
            "Measures allocations (both ends together) and resident growth in a steady stream, then the CPU\n"
            "taken by a second of waiting (each at the worse end).",
            "64,1M"};
  }

  void run(Traffic& traffic, Seconds duration, Progress& progress) override {
    const double resident = resident_kib();
    const std::uint64_t allocations = allocation_count();
    traffic.run(duration, progress);
    cost_.allocations = allocation_count() - allocations;
    cost_.growth_kib = resident_kib() - resident;
  }

  void tell(Link& link, const Traffic& /*traffic*/) override {
    cost_.idle_cpu_percent = idle_cpu_percent(link);
    link.send_value(cost_);
  }

  std::vector<Figure> figures(Link& link, const Traffic& /*traffic*/, const Outcome& outcome) override {
    cost_.idle_cpu_percent = idle_cpu_percent(link);
    const auto other = link.receive_value<Cost>();
    const auto allocations = static_cast<double>(cost_.allocations + other.allocations);
    const auto messages = static_cast<double>(outcome.listener.arrivals);
    return {{"allocations", "allocations", allocations, 0},
            {"allocations_per_message", "per message", allocations / messages, 6},
            {"resident_growth_kib", "growth KiB", std::max(cost_.growth_kib, other.growth_kib), 0},
            {"idle_cpu_percent", "idle CPU %", std::max(cost_.idle_cpu_percent, other.idle_cpu_percent), 3}};
  }

 private:
  Cost cost_;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::Footprint tool;
  return bench::run_tool(tool, argc, argv);
}
