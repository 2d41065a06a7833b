// Stands between the library and a real device, to watch its calls and to impose limits that the device
// lacks. All the work is still the device's.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace test {

struct Limits {
  int scatter_entries = std::numeric_limits<int>::max();
  int work_requests = std::numeric_limits<int>::max();
  int reads_in_flight = std::numeric_limits<int>::max();
  std::uint32_t message_size = std::numeric_limits<std::uint32_t>::max();
  bool memory_windows = true;
  bool remote_invalidation = true;
  int completions_per_poll = std::numeric_limits<int>::max();
  bool reliable_connections = true;
  bool ports_up = true;
  // Otherwise a READ of several packets stops halfway and succeeds, and all that follows it is flushed.
  // Soft-RoCE does that when a late acknowledgement lands among the reply's packets.
  bool whole_reads = true;

  // These give a software device the routes to the stand-in GPU's memory. With no spy, it has both.
  bool dma_buf = true;
  bool peer_memory = true;
};

// An RDMA READ, as it was posted.
struct RemoteRead {
  ibv_qp* qp = nullptr;
  std::uint64_t address = 0;
  std::uint32_t key = 0;
};

// Only one spy may exist at a time, and it must be made before the nodes that it watches.
struct Spy {
  explicit Spy(const Limits& imposed = {});
  Spy(const Spy&) = delete;
  Spy& operator=(const Spy&) = delete;
  ~Spy();

  [[nodiscard]] std::size_t registrations_touching(std::span<const std::byte> memory) const;

  Limits limits;
  std::function<void(std::span<std::byte>)> on_packet;  // it may change one before that is sent
  std::size_t devices_opened = 0;
  std::size_t excesses = 0;  // work requests that were refused for passing a limit
  std::vector<std::span<const std::byte>> registered;
  std::vector<std::span<const std::byte>> opened_to_peers;  // by a memory window or by a registration
  std::optional<RemoteRead> first_read;
  std::size_t doorbells = 0;
  std::size_t requests = 0;
  std::size_t signalled = 0;
  std::size_t packets = 0;
  std::size_t binds = 0;
  std::size_t open_windows = 0;
  std::size_t most_open_windows = 0;
  std::map<const ibv_qp*, std::size_t> bytes_read;
  std::size_t refills = 0;  // doorbells that added READs behind others whose completion had not been polled
  std::size_t strictly_ordered = 0;  // registrations

  std::size_t dma_buf_registrations = 0;
  std::size_t peer_registrations = 0;
  std::size_t bytes_read_to_gpu = 0;
  std::size_t cpu_touches = 0;           // work requests for which a real NIC's driver would touch GPU memory
  std::size_t flushes_at_last_read = 0;  // of the GPU, when the last READ completed
};

}  // namespace test
