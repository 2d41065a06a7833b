// All the NICs and the switch between them, with the part that the kernel plays. One thread uses it at a
// time.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <chrono>
#include <deque>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <unordered_map>
#include <vector>

#include "verbs/network/interface.hpp"

namespace soft_verbs {

using Clock = std::chrono::steady_clock;

class Network {
 public:
  // `memory` is zeroed. Each NIC gets a folder like its own in sysfs under `folder`, unless that is empty.
  Network(SharedMemory& memory, const std::string& description, std::string folder);

  // Events are sent on `socket`, which stays the caller's.
  Handle connect(int socket, pid_t process);
  // Destroys all that was made through the connection.
  void disconnect(Handle connection);
  Reply execute(Handle connection, const Command& command);
  void ring(Handle queue_pair);

  // Does a little of the work that is due. Returns when it should be called again, if there is more.
  std::optional<Clock::time_point> run();

  [[nodiscard]] const std::deque<std::string>& broken_rules() const { return broken_rules_; }

 private:
  struct Connection {
    int socket = -1;
    pid_t process = 0;
    const Nic* nic = nullptr;
    Handle events = 0;
  };

  struct Key {
    enum class Kind : std::uint8_t { region, free_window, bound_window };

    Handle owner = 0;
    Handle domain = 0;
    Kind kind = Kind::region;
    std::uint32_t value = 0;
    std::uint64_t address = 0;
    std::uint64_t iova = 0;
    std::uint64_t size = 0;
    unsigned access = 0;
    Handle region = 0;      // of a bound window
    Handle queue_pair = 0;  // of a bound window
    std::size_t windows = 0;
  };

  struct CompletionQueue {
    Handle handle = 0;
    Handle owner = 0;
    Handle channel = 0;
    Ring<Completion>* ring = nullptr;
    bool overrun = false;
  };

  struct QueuePair {
    Handle handle = 0;
    Handle owner = 0;
    Handle domain = 0;
    const Nic* nic = nullptr;
    pid_t process = 0;
    void* in_program = nullptr;
    CompletionQueue* send_cq = nullptr;
    CompletionQueue* receive_cq = nullptr;
    Ring<WorkRequest>* sends = nullptr;
    Ring<WorkRequest>* receives = nullptr;
    ibv_qp_attr attributes{};

    // A READ moves its bytes only as it completes, so the requests behind it may take effect first.
    std::uint64_t started = 0;
    std::uint64_t completed = 0;
    std::uint64_t received = 0;
    std::uint32_t reads_in_flight = 0;
    std::uint64_t bytes_written = 0;  // of the request that starts next
    std::uint64_t bytes_read = 0;     // of the request that completes next
    std::uint64_t fence = 0;          // nothing more starts until the requests before this one are complete
    unsigned retries = 0;
    Clock::time_point resumes{};
    bool scheduled = false;
  };

  // The end of an acknowledged WRITE, which has not yet crossed the target's PCIe bus.
  struct LateWrite {
    Handle target = 0;
    pid_t process = 0;
    std::uint64_t address = 0;
    std::vector<std::byte> bytes;
    Clock::time_point due;
  };

  // objects.cpp
  Reply apply(Handle from, const command::OpenDevice& open);
  Reply apply(Handle from, const command::Register& region);
  Reply apply(Handle from, const command::AllocateWindow& window);
  Reply apply(Handle from, const command::CreateCq& create);
  Reply apply(Handle from, const command::CreateQp& create);
  Reply apply(Handle from, const command::ModifyQp& modify);
  Reply apply(Handle from, const command::AllocateDomain& allocate);
  Reply apply(Handle from, const command::Destroy& destroy);
  Reply apply(Handle from, const command::Doorbell& doorbell);
  Reply apply(Handle from, const command::AddNics& add);
  Reply apply(Handle from, const command::SetLink& change);
  Reply apply(Handle from, const command::BreakRule& broken);
  Reply apply(Handle from, const command::TakeBrokenRule& take);
  void add_nics(const std::string& description);
  Handle new_handle();
  template <class Slot>
  Ring<Slot>* allocate_ring(std::size_t capacity, std::size_t extra_bytes);
  template <class Slot>
  void free_ring(Ring<Slot>* ring);
  std::size_t offset_of(const void* ring) const;
  void destroy_queue_pair(Handle handle);
  Reply refuse(int error, const std::string& rule);
  void break_rule(const std::string& rule);
  void send_event(Handle connection, Event event);
  void send_waiting_events();

  // work.cpp
  void step(QueuePair& qp);
  [[nodiscard]] static bool may_start(QueuePair& qp);
  bool start(QueuePair& qp, WorkRequest& request);
  bool bind_window(QueuePair& qp, const WorkRequest& request);
  bool invalidate(const QueuePair& qp, std::uint32_t key);
  void unbind(Key& window);
  bool send(QueuePair& qp, QueuePair& peer, WorkRequest& request);
  bool write(QueuePair& qp, QueuePair& peer, WorkRequest& request);
  bool read(QueuePair& qp, WorkRequest& request);
  QueuePair* reach_peer(QueuePair& qp, const WorkRequest& request);
  bool has_receive(QueuePair& qp, QueuePair& peer);
  bool wait_for_reads(QueuePair& qp);
  void retry(QueuePair& qp, Clock::duration delay, std::optional<unsigned> limit, ibv_wc_status status);
  bool fail(QueuePair& qp, ibv_wc_status status, const char* rule = nullptr);
  bool reject(QueuePair& qp, QueuePair& peer, ibv_wc_status status, const char* rule = nullptr);
  void enter_error(QueuePair& qp);
  void complete_send(QueuePair& qp, ibv_wc_status status);
  void complete_receive(QueuePair& qp, ibv_wc entry);
  void push(CompletionQueue& cq, const Completion& completion);

  // dma.cpp
  enum class Direction : std::uint8_t { from_process, to_process };
  std::optional<std::uint64_t> translate(const QueuePair& qp, std::uint32_t key, std::uint64_t iova,
                                         std::uint64_t size, unsigned access);
  bool move_local(Direction direction, const QueuePair& qp, WorkRequest& request, std::uint64_t offset,
                  std::span<std::byte> bytes);
  bool move(Direction direction, pid_t process, std::uint64_t address, std::span<std::byte> bytes);
  bool move(Direction direction, pid_t process, std::span<const iovec> ranges, std::span<std::byte> bytes);
  [[nodiscard]] bool has_died(const QueuePair& qp) const { return qp.process == dead_process_; }
  std::span<std::byte> buffer(std::size_t size);
  template <class Predicate>
  void land_writes(Predicate chosen) {
    std::erase_if(late_writes_, [&](LateWrite& late) {
      if (!chosen(late)) return false;
      move(Direction::to_process, late.process, late.address, late.bytes);
      return true;
    });
  }
  void land_writes_to(const QueuePair& target);

  SharedMemory& memory_;
  std::string folder_;
  // Instant NICs run inside the program, and so reach its memory directly.
  bool instant_ = false;
  std::size_t used_bytes_ = (sizeof(SharedMemory) + 4095) / 4096 * 4096;
  std::multimap<std::size_t, std::size_t> free_rings_;  // offsets by size
  Handle last_handle_ = 0;
  // The last process whose memory was found to be gone. Its connections close a moment later.
  pid_t dead_process_ = 0;
  std::unordered_map<Handle, Connection> connections_;
  std::unordered_map<Handle, Handle> domains_;  // their owners
  std::unordered_map<Handle, Key> keys_;
  std::unordered_map<Handle, CompletionQueue> completion_queues_;
  std::unordered_map<Handle, QueuePair> queue_pairs_;
  std::vector<QueuePair*> scheduled_;
  std::vector<LateWrite> late_writes_;
  std::vector<std::pair<Handle, Event>> waiting_events_;
  std::vector<std::byte> buffer_;
  std::vector<iovec> ranges_;
  std::minstd_rand random_{std::random_device{}()};
  std::deque<std::string> broken_rules_;
};

}  // namespace soft_verbs
