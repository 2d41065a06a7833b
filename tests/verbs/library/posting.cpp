// Posting and polling, which need no command. A queue's slot is free only once a completion at or after it
// has been polled.
#include <cstring>

#include "verbs/library/objects.hpp"

namespace soft_verbs {
namespace {

struct Refusal {
  int error = 0;
  const char* rule = nullptr;
};

bool supports(const Profile& profile, ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
    case IBV_WR_RDMA_READ: return true;
    case IBV_WR_SEND_WITH_INV:
    case IBV_WR_LOCAL_INV:
    case IBV_WR_BIND_MW: return profile.windows;
    default: return false;
  }
}

void copy_entries(std::span<const ibv_sge> entries, WorkRequest& slot) {
  slot.entry_count = static_cast<std::uint32_t>(entries.size());
  ibv_sge* next = slot.entries().data();
  for (const ibv_sge& entry : entries) {
    *next++ = entry;
    slot.size += entry.length;
  }
}

Refusal copy_inline(std::span<const ibv_sge> entries, std::size_t limit, WorkRequest& slot) {
  if (slot.opcode == IBV_WR_RDMA_READ) return {EINVAL, "a READ cannot be inline"};
  for (const ibv_sge& entry : entries) {
    if (slot.size + entry.length > limit) return {ENOMEM, "more bytes are inline than the queue pair allows"};
    if (entry.length != 0)
      std::memcpy(slot.inline_bytes() + slot.size, reinterpret_cast<const void*>(entry.addr), entry.length);
    slot.size += entry.length;
  }
  return {};
}

Refusal write_request(Qp& qp, const Profile& profile, const ibv_send_wr& request, std::uint64_t index) {
  if (qp.state != IBV_QPS_RTS && qp.state != IBV_QPS_ERR)
    return {EINVAL, "the queue pair is not ready to send"};
  if (!supports(profile, request.opcode)) return {EINVAL, "the NIC lacks the opcode"};
  if (index - qp.sends->taken == qp.sends->capacity) return {ENOMEM, "the send queue is full"};
  if (static_cast<unsigned>(request.num_sge) > qp.capacity.max_send_sge)
    return {ENOMEM, "there are more scatter entries than the queue pair allows"};
  WorkRequest& slot = (*qp.sends)[index];
  slot = {.id = request.wr_id,
          .address = request.wr.rdma.remote_addr,
          .key = request.wr.rdma.rkey,
          .operand = request.invalidate_rkey,
          .opcode = request.opcode,
          .flags = request.send_flags | (qp.signals_all ? IBV_SEND_SIGNALED : 0)};
  if (request.opcode == IBV_WR_BIND_MW) {
    const ibv_mw_bind_info& range = request.bind_mw.bind_info;
    if (range.mr == nullptr) return {EINVAL, "a bind has no region"};
    slot.size = range.length;
    slot.address = range.addr;
    slot.key = request.bind_mw.rkey;
    slot.operand = request.bind_mw.mw->rkey;
    slot.region_key = range.mr->lkey;
    slot.access = range.mw_access_flags;
    return {};
  }
  const std::span<const ibv_sge> entries{request.sg_list, static_cast<std::size_t>(request.num_sge)};
  if ((slot.flags & IBV_SEND_INLINE) != 0) return copy_inline(entries, qp.capacity.max_inline_data, slot);
  copy_entries(entries, slot);
  return {};
}

Refusal write_receive(Qp& qp, const ibv_recv_wr& request, std::uint64_t index) {
  if (qp.state == IBV_QPS_RESET) return {EINVAL, "the queue pair is not initialised"};
  if (index - qp.receives->taken == qp.receives->capacity) return {ENOMEM, "the receive queue is full"};
  if (static_cast<unsigned>(request.num_sge) > qp.capacity.max_recv_sge)
    return {EINVAL, "there are more scatter entries than the queue pair allows"};
  WorkRequest& slot = (*qp.receives)[index];
  slot = {.id = request.wr_id};
  copy_entries({request.sg_list, static_cast<std::size_t>(request.num_sge)}, slot);
  return {};
}

void count(const WorkRequest& request, QueuePairCounters& counters) {
  ++counters.requests;
  if ((request.flags & IBV_SEND_SIGNALED) != 0) ++counters.signalled;
  if (request.opcode == IBV_WR_RDMA_READ) ++counters.reads;
  if (request.opcode == IBV_WR_RDMA_WRITE || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) ++counters.writes;
  if (request.opcode == IBV_WR_BIND_MW) {
    ++counters.binds;
  } else {
    counters.bytes += request.size;
  }
}

}  // namespace

// The requests before one that is refused are posted.
int post_send(ibv_qp* queue_pair, ibv_send_wr* first, ibv_send_wr** refused) {
  Qp& qp = *static_cast<Qp*>(queue_pair);
  Context& context = context_of(qp.context);
  const std::lock_guard lock{qp.posting};
  std::uint64_t index = qp.sends->written;
  Refusal refusal;
  for (ibv_send_wr* request = first; request != nullptr; request = request->next, ++index) {
    refusal = write_request(qp, context.nic->profile, *request, index);
    if (refusal.error != 0) {
      *refused = request;
      break;
    }
    count((*qp.sends)[index], qp.counters);
  }
  qp.sends->written.store(index, std::memory_order_release);
  ++qp.counters.doorbells;
  context.commands.ring(qp.handle, *qp.sends);
  if (refusal.error == 0) return 0;
  return context.commands.break_rule(refusal.error, std::string{"ibv_post_send: "} + refusal.rule);
}

int post_receive(ibv_qp* queue_pair, ibv_recv_wr* first, ibv_recv_wr** refused) {
  Qp& qp = *static_cast<Qp*>(queue_pair);
  Context& context = context_of(qp.context);
  const std::lock_guard lock{qp.posting};
  std::uint64_t index = qp.receives->written;
  Refusal refusal;
  for (ibv_recv_wr* request = first; request != nullptr; request = request->next, ++index) {
    refusal = write_receive(qp, *request, index);
    if (refusal.error != 0) {
      *refused = request;
      break;
    }
  }
  qp.receives->written = index;
  if (qp.receives->signal) context.commands.ring(qp.handle, *qp.sends);
  if (refusal.error == 0) return 0;
  return context.commands.break_rule(refusal.error, std::string{"ibv_post_recv: "} + refusal.rule);
}

int poll_completions(ibv_cq* queue, int room, ibv_wc* entries) {
  resume_waiting_work();
  Cq& cq = *static_cast<Cq*>(queue);
  Ring<Completion>& ring = *cq.ring;
  if (ring.taken == ring.written) return 0;
  const std::lock_guard lock{cq.polling};
  int polled = 0;
  std::uint64_t index = ring.taken;
  for (; polled < room && index != ring.written; ++polled, ++index) {
    const Completion& completion = ring[index];
    entries[polled] = completion.entry;
    const Qp& qp = *static_cast<Qp*>(completion.queue_pair);
    Ring<WorkRequest>& requests = completion.queue == Completion::Queue::send ? *qp.sends : *qp.receives;
    requests.taken.store(completion.index + 1, std::memory_order_release);
  }
  ring.taken.store(index, std::memory_order_release);
  return polled;
}

// Only a completion that comes after this raises an event. Every completion counts as solicited.
int arm(ibv_cq* queue, int /*solicited_only*/) {
  static_cast<Cq*>(queue)->ring->signal = true;
  return 0;
}

}  // namespace soft_verbs
