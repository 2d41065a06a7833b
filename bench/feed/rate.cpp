// One worker and one trainer at full speed, by the method that batch_peers.py applies to the peers.
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "meters.hpp"
#include "scenarios.hpp"
#include "sides.hpp"
#include "workloads.hpp"

namespace bench::feed {
namespace {

constexpr Seconds longest_warm_up{0.7};
constexpr std::uint64_t endless = std::uint64_t{1} << 40;

std::vector<unsigned> allowed_cores() {
  cpu_set_t set{};
  if (sched_getaffinity(0, sizeof set, &set) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot list the cores; try --no-pin");
  std::vector<unsigned> cores;
  for (unsigned core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

/// Threads and processes that start later inherit it.
void pin_to(unsigned core) {
  cpu_set_t set{};
  CPU_SET(core, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot pin to a core; try --no-pin");
}

/// What a trainer learns of a batch by reading one word of every cache line.
struct Digest {
  std::uint64_t sum = 0;
  std::size_t bytes = 0;
  std::size_t tensors = 0;

  void add(std::span<const std::byte> tensor) {
    std::uint64_t total = 0;
    for (std::size_t at = 0; at + sizeof total <= tensor.size(); at += 64) {
      std::uint64_t word = 0;
      std::memcpy(&word, &tensor[at], sizeof word);
      total += word;
    }
    sum += total;
    bytes += tensor.size();
    ++tensors;
  }

  bool operator==(const Digest&) const = default;
};

std::vector<Digest> digests_of(const std::vector<Arrays>& workload) {
  std::vector<Digest> digests;
  for (const Arrays& batch : workload) {
    Digest& digest = digests.emplace_back();
    for (const Array& array : batch) digest.add(array.bytes);
  }
  return digests;
}

struct Rates {
  double gb_per_s;
  double batches_per_s;
  double worker_cpu_s_per_gb;
  double trainer_cpu_s_per_gb;
};

class Trainer {
 public:
  Trainer(hr::feed::AnyLoader& loader, std::span<const Digest> expected, pid_t worker)
      : epoch_{loader.epoch(0)}, expected_{expected}, worker_{worker} {}

  Rates window(Seconds length) {
    const auto start = Clock::now();
    const double worker_cpu = cpu_seconds(worker_);
    const double trainer_cpu = cpu_seconds(getpid());
    double batches = 0;
    double gb = 0;
    do {
      gb += static_cast<double>(step()) / 1e9;
      ++batches;
    } while (Clock::now() - start < length);
    const double seconds = Seconds{Clock::now() - start}.count();
    return {gb / seconds, batches / seconds, (cpu_seconds(worker_) - worker_cpu) / gb,
            (cpu_seconds(getpid()) - trainer_cpu) / gb};
  }

 private:
  /// Gives the batch's bytes.
  std::size_t step() {
    const hr::feed::Batch batch = epoch_.next().value();
    Digest digest;
    for (const hr::feed::Tensor& tensor : batch.tensors()) digest.add(tensor.slice().bytes());
    if (batch.id().index != steps_ || digest != expected_[steps_ % expected_.size()])
      throw std::runtime_error("batch " + std::to_string(steps_) + " is not what the worker was to send");
    ++steps_;
    return digest.bytes;
  }

  hr::feed::Epoch epoch_;
  std::span<const Digest> expected_;
  pid_t worker_;
  std::uint64_t steps_ = 0;
};

double median(std::vector<Rates> windows, double Rates::* figure) {
  std::ranges::sort(windows, {}, figure);
  return (windows[(windows.size() - 1) / 2].*figure + windows[windows.size() / 2].*figure) / 2;
}

}  // namespace

Findings measure_rate(const Command& command) {
  const std::vector<Arrays> workload = make_workload(command.workload);
  const std::vector<Digest> expected = digests_of(workload);

  const std::vector<unsigned> cores = command.no_pin ? std::vector<unsigned>{} : allowed_cores();
  if (!cores.empty()) pin_to(cores.front());
  const Workers workers{
      command, 1, {.batches = endless}, [&](hr::feed::BatchId id, hr::feed::BatchWriter& out) {
        for (const Array& array : workload[id.index % workload.size()]) array.attach_to(out);
      }};
  if (!cores.empty()) pin_to(cores.back());
  hr::feed::AnyLoader loader = connect_loader(command, workers);

  Trainer trainer{loader, expected, workers.processes.front().pid()};
  const Seconds length{command.seconds};
  trainer.window(std::min(longest_warm_up, 2 * length));
  std::vector<Rates> windows(command.windows);
  for (Rates& window : windows) window = trainer.window(length);

  const hr::feed::LoaderStats stats = loader.stats();
  const auto [slowest, fastest] = std::ranges::minmax(windows, {}, &Rates::gb_per_s);
  return {
      {{"workload", command.workload},
       {"carried_by", stats.workers.front().transport},
       {"cores", cores.empty() ? "any" : std::to_string(cores.front()) + ',' + std::to_string(cores.back())}},
      {{"tensors", "tensors in a batch", static_cast<double>(expected.front().tensors), 0},
       {"batch_mb", "MB in a batch", static_cast<double>(expected.front().bytes) / 1e6, 2},
       {"prefetch", "prefetch", static_cast<double>(stats.prefetch), 0},
       {"gb_per_s", "GB/s", median(windows, &Rates::gb_per_s), 2},
       {"least_gb_per_s", "  in the slowest window", slowest.gb_per_s, 2},
       {"most_gb_per_s", "  in the fastest window", fastest.gb_per_s, 2},
       {"batches_per_s", "batches/s", median(windows, &Rates::batches_per_s), 1},
       {"worker_cpu_s_per_gb", "worker's CPU, s/GB", median(windows, &Rates::worker_cpu_s_per_gb), 3},
       {"trainer_cpu_s_per_gb", "trainer's CPU, s/GB", median(windows, &Rates::trainer_cpu_s_per_gb), 3},
       {"lent_share", "share lent in place", lent_share(stats), 2}}};
}

}  // namespace bench::feed
