// What a piece or a completion costs as their number grows. Both ends run on one thread, so no time goes on
// waiting.
#include <malloc.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <random>
#include <span>
#include <vector>

#include "../common/layout.hpp"
#include "../common/tool.hpp"
#include "trials.hpp"

namespace bench::transfer {
namespace {

/// Two nodes and a channel between them.
struct NodePair {
  explicit NodePair(const Trial& trial) : near{trial.make_node()}, far{trial.make_node()} {
    hr::Listener listener = far.listen("127.0.0.1:0");
    dialled = near.connect(listener.address());
    finish(dialled.ready());
    accepted = listener.accept();
  }

  void finish(hr::Request request) {
    while (!request.test()) far.poll();
    require_success(request.wait());
  }

  hr::AnyNode near;
  hr::AnyNode far;
  hr::Channel dialled;
  hr::Channel accepted;
};

double peak_resident_bytes() {
  std::ifstream status{"/proc/self/status"};
  for (std::string word; status >> word;) {
    if (double kibibytes = 0; word == "VmHWM:" && status >> kibibytes) return kibibytes * 1024;
  }
  throw std::runtime_error("cannot read VmHWM in /proc/self/status");
}

/// Lowers the peak to what is in use now. Freed memory that stayed resident would hide later growth.
void reset_peak_resident_bytes() {
  malloc_trim(0);
  if (!(std::ofstream{"/proc/self/clear_refs"} << 5 << std::flush))
    throw std::runtime_error("cannot write /proc/self/clear_refs");
}

std::vector<std::size_t> shuffled_blocks(std::size_t count, Side side) {
  const Layout layout{count, 1, side};
  std::vector<std::size_t> blocks(count);
  for (std::size_t index = 0; index < count; ++index) blocks[index] = layout[index].in_memory;
  return blocks;
}

}  // namespace

Figures measure_pieces(const Trial& trial) {
  // Short lists take turns through the same memory as one long list, so the cache favours neither.
  const std::size_t blocks = std::max<std::size_t>(1'000'000 / trial.count, 1) * trial.count;
  constexpr std::size_t block_size = 256;
  trial.require_variant({"write", "read"});
  const bool writes = trial.variant == "write";
  const std::vector<std::size_t> local_blocks = shuffled_blocks(blocks, Side::source);
  const std::vector<std::size_t> remote_blocks = shuffled_blocks(blocks, Side::destination);
  NodePair nodes{trial};
  hr::Buffer local = touched_buffer(nodes.near, blocks * block_size);
  hr::Buffer remote = touched_buffer(nodes.far, blocks * block_size);
  const hr::Window window = nodes.accepted.expose(remote);
  // On Shm each end maps the other's buffer, whose pages would otherwise count as the list's.
  nodes.finish(nodes.dialled.write(window.token(), 0, local));
  nodes.finish(nodes.dialled.read(window.token(), 0, local));

  const auto move_list = [&](std::size_t first) {
    const auto list = hr::PieceList::blocks(local, std::span{local_blocks}.subspan(first, trial.count),
                                            std::span{remote_blocks}.subspan(first, trial.count), block_size);
    nodes.finish(writes ? nodes.dialled.write(window.token(), list)
                        : nodes.dialled.read(window.token(), list));
  };

  reset_peak_resident_bytes();
  const double resident = peak_resident_bytes();
  move_list(0);
  const double bytes_each = (peak_resident_bytes() - resident) / static_cast<double>(trial.count);

  const double start = process_cpu_seconds();
  double pieces = 0;
  do {
    for (std::size_t first = 0; first < blocks; first += trial.count) move_list(first);
    pieces += static_cast<double>(blocks);
  } while (process_cpu_seconds() - start < trial.duration.count());
  return {{"ns_each", (process_cpu_seconds() - start) * 1e9 / pieces}, {"bytes_each", bytes_each}};
}

Figures measure_completions(const Trial& trial) {
  trial.require_variant({"oldest", "empty", "newest", "random"});
  const bool in_order = trial.variant == "oldest" || trial.variant == "empty";
  const bool at_random = trial.variant == "random";
  // An empty receive ends by the general path, which touches more of its memory.
  const std::vector<std::byte> source(trial.variant == "empty" ? 0 : 8);
  std::vector<std::byte> destination(source.size());
  NodePair nodes{trial};
  hr::CompletionQueue<> queue{nodes.far};
  // Receives that end in order share a tag, as those of a stream do.
  const auto tag_of = [in_order](std::uint64_t number) { return hr::Tag{in_order ? 0 : number}; };
  const auto post = [&](std::uint64_t number) {
    queue.add(nodes.accepted.recv(tag_of(number), std::span{destination}), number);
  };
  for (std::uint64_t number = 0; number < trial.count; ++number) post(number);

  std::mt19937_64 random{trial.count};
  const double start = process_cpu_seconds();
  double completions = 0;
  do {
    for (int turn = 0; turn < 10'000; ++turn, ++completions) {
      const hr::Tag tag = tag_of(at_random ? random() % trial.count : trial.count - 1);
      require_success(nodes.dialled.send(tag, std::span{source}).wait());
      const hr::Completion<> ended = queue.pop().value();
      require_success(ended.result);
      post(ended.value);
      nodes.near.poll();
    }
  } while (process_cpu_seconds() - start < trial.duration.count());
  return {{"ns_each", (process_cpu_seconds() - start) * 1e9 / completions}};
}

}  // namespace bench::transfer
