// The library's side of each verbs object. As in a provider, each extends the structure that programs see.
#pragma once

#include <cerrno>
#include <map>
#include <mutex>

#include "verbs/library/connection.hpp"

// Marks what replaces a function of libibverbs.
#define SOFT_VERBS_EXPORT extern "C" __attribute__((visibility("default")))

namespace soft_verbs {

struct Device : ibv_device {
  const Nic* nic = nullptr;
};

struct Cq : ibv_cq {
  Ring<Completion>* ring = nullptr;
  std::mutex polling;
  std::atomic<unsigned> unacknowledged_events{0};
};

struct Qp : ibv_qp {
  Ring<WorkRequest>* sends = nullptr;
  Ring<WorkRequest>* receives = nullptr;
  ibv_qp_cap capacity{};
  bool signals_all = false;
  std::mutex posting;
  std::atomic<unsigned> unacknowledged_events{0};
  QueuePairCounters counters;
};

struct Channel : ibv_comp_channel {
  Connection events;
};

struct Context : verbs_context {
  const Nic* nic = nullptr;
  Connection commands;
  Connection events;
  // An event may name a queue that has since been destroyed.
  std::mutex queues_mutex;
  std::map<Handle, Cq*> completion_queues;
  std::map<Handle, Qp*> queue_pairs;
};

inline Context& context_of(ibv_context* context) { return *static_cast<Context*>(verbs_get_ctx(context)); }

// What belongs to the whole process. A forked child has no queue pairs, and nothing pinned.
struct Process {
  std::mutex mutex;
  std::vector<Qp*> queue_pairs;
  Counters counters;  // without the work of those queue pairs
};

Process& this_process();

// For the calls that give a pointer.
inline std::nullptr_t failure(int error) {
  errno = error;
  return nullptr;
}

// The NICs that `ibv_get_device_list` gives.
std::vector<const Nic*> listed_nics();

// The calls that verbs.h makes through a context's table.
ibv_mw* allocate_window(ibv_pd* pd, ibv_mw_type type);
int free_window(ibv_mw* window);
int post_send(ibv_qp* queue_pair, ibv_send_wr* first, ibv_send_wr** refused);
int post_receive(ibv_qp* queue_pair, ibv_recv_wr* first, ibv_recv_wr** refused);
int poll_completions(ibv_cq* queue, int room, ibv_wc* entries);
int arm(ibv_cq* queue, int solicited_only);

}  // namespace soft_verbs
