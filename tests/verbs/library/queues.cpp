// Making and destroying completion channels, completion queues and queue pairs.
#include <algorithm>
#include <memory>

#include "verbs/library/objects.hpp"

namespace soft_verbs {
namespace {

// The options that every mlx5 NIC here offers. Their meaning is the vendor's own.
constexpr std::uint32_t offered_ece = 0x2000'0003;
constexpr std::uint32_t mellanox_oui = 0x15b3;

// Removes a destroyed queue pair's completions, as mlx5 does. The others move towards the newest.
void drop_completions(Cq& cq, const Qp* qp) {
  const std::lock_guard lock{cq.polling};
  Ring<Completion>& ring = *cq.ring;
  std::uint64_t oldest_kept = ring.written;
  for (std::uint64_t index = oldest_kept; index-- != ring.taken;) {
    if (ring[index].queue_pair != qp) ring[--oldest_kept] = ring[index];
  }
  ring.taken = oldest_kept;
}

bool fits(const ibv_qp_cap& wanted, const Profile& profile) {
  return std::max(wanted.max_send_wr, wanted.max_recv_wr) <= profile.work_requests &&
         std::max(wanted.max_send_sge, wanted.max_recv_sge) <= profile.scatter_entries &&
         wanted.max_inline_data <= profile.inline_bytes;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libibverbs declares these

SOFT_VERBS_EXPORT ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  auto channel = std::make_unique<Channel>();
  channel->context = context;
  channel->fd = channel->events.fd();
  return channel->fd >= 0 ? channel.release() : nullptr;
}

SOFT_VERBS_EXPORT int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  Context& context = context_of(channel->context);
  const std::lock_guard lock{context.queues_mutex};
  if (channel->refcnt != 0)
    return context.commands.break_rule(EBUSY, "ibv_destroy_comp_channel: a queue uses it");
  delete static_cast<Channel*>(channel);
  return 0;
}

SOFT_VERBS_EXPORT int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  Context& context = context_of(channel->context);
  for (Event event; static_cast<Channel*>(channel)->events.next_event(event);) {
    const std::lock_guard lock{context.queues_mutex};
    const auto found = context.completion_queues.find(event.subject);
    if (found == context.completion_queues.end()) continue;
    ++found->second->unacknowledged_events;
    *cq = found->second;
    *cq_context = found->second->cq_context;
    return 0;
  }
  return -1;
}

SOFT_VERBS_EXPORT void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
  static_cast<Cq*>(cq)->unacknowledged_events -= count;
}

// Queues get exactly the room that is asked for. Hardware rounds up, which hides a miscount.
SOFT_VERBS_EXPORT ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* cq_context,
                                        ibv_comp_channel* channel, int vector) {
  if (entries < 1 || entries >= 1 << 22 || vector != 0) return failure(EINVAL);
  Context& own = context_of(context);
  const Reply reply = own.commands.call(
      command::CreateCq{static_cast<std::uint32_t>(entries),
                        channel != nullptr ? static_cast<Channel*>(channel)->events.handle() : 0});
  if (reply.error != 0) return failure(reply.error);
  auto* const cq = new Cq();
  cq->context = context;
  cq->channel = channel;
  cq->cq_context = cq_context;
  cq->handle = reply.value;
  cq->cqe = entries;
  cq->ring = shared_memory().at<Ring<Completion>>(reply.rings[0]);
  const std::lock_guard lock{own.queues_mutex};
  if (channel != nullptr) ++channel->refcnt;
  return own.completion_queues[cq->handle] = cq;
}

SOFT_VERBS_EXPORT int ibv_destroy_cq(ibv_cq* queue) {
  auto* const cq = static_cast<Cq*>(queue);
  Context& context = context_of(cq->context);
  if (cq->unacknowledged_events != 0)
    return context.commands.break_rule(EBUSY,
                                       "ibv_destroy_cq: it would wait for ever for an acknowledgement");
  if (const int error = context.commands.call(command::Destroy{cq->handle}).error) return error;
  const std::lock_guard lock{context.queues_mutex};
  if (cq->channel != nullptr) --cq->channel->refcnt;
  context.completion_queues.erase(cq->handle);
  delete cq;
  return 0;
}

SOFT_VERBS_EXPORT ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
  Context& context = context_of(pd->context);
  if (wanted->qp_type != IBV_QPT_RC || wanted->srq != nullptr) return failure(EOPNOTSUPP);
  if (!fits(wanted->cap, context.nic->profile)) return failure(EINVAL);
  if (wanted->send_cq->context != pd->context || wanted->recv_cq->context != pd->context)
    return failure(context.commands.break_rule(EINVAL, "ibv_create_qp: a queue is of another context"));
  auto qp = std::make_unique<Qp>();
  const Reply reply = context.commands.call(
      command::CreateQp{pd->handle, wanted->send_cq->handle, wanted->recv_cq->handle, wanted->cap, qp.get()});
  if (reply.error != 0) return failure(reply.error);
  qp->context = pd->context;
  qp->qp_context = wanted->qp_context;
  qp->pd = pd;
  qp->send_cq = wanted->send_cq;
  qp->recv_cq = wanted->recv_cq;
  qp->handle = qp->qp_num = reply.value;
  qp->qp_type = IBV_QPT_RC;
  qp->sends = shared_memory().at<Ring<WorkRequest>>(reply.rings[0]);
  qp->receives = shared_memory().at<Ring<WorkRequest>>(reply.rings[1]);
  qp->capacity = wanted->cap;
  qp->signals_all = wanted->sq_sig_all != 0;
  qp->counters = {.number = qp->qp_num, .nic = context.nic->name.data()};
  const std::scoped_lock lock{context.queues_mutex, this_process().mutex};
  this_process().queue_pairs.push_back(qp.get());
  context.queue_pairs[qp->handle] = qp.get();
  return qp.release();
}

SOFT_VERBS_EXPORT int ibv_destroy_qp(ibv_qp* queue_pair) {
  auto* const qp = static_cast<Qp*>(queue_pair);
  Context& context = context_of(qp->context);
  if (qp->unacknowledged_events != 0)
    return context.commands.break_rule(EBUSY,
                                       "ibv_destroy_qp: it would wait for ever for an acknowledgement");
  if (const int error = context.commands.call(command::Destroy{qp->handle}).error) return error;
  drop_completions(*static_cast<Cq*>(qp->send_cq), qp);
  drop_completions(*static_cast<Cq*>(qp->recv_cq), qp);
  Process& process = this_process();
  const std::scoped_lock lock{context.queues_mutex, process.mutex};
  context.queue_pairs.erase(qp->handle);
  std::erase(process.queue_pairs, qp);
  process.counters.doorbells += qp->counters.doorbells;
  process.counters.requests += qp->counters.requests;
  delete qp;
  return 0;
}

SOFT_VERBS_EXPORT int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int mask) {
  const Reply reply =
      context_of(qp->context)
          .commands.call(command::ModifyQp{qp->handle, *attributes, static_cast<unsigned>(mask)});
  if (reply.error != 0) return errno = reply.error;
  if ((mask & IBV_QP_STATE) != 0) qp->state = attributes->qp_state;
  if ((mask & IBV_QP_PATH_MTU) != 0) static_cast<Qp*>(qp)->counters.path_mtu = bytes_of(attributes->path_mtu);
  return 0;
}

// It gives only the state and the capacity.
SOFT_VERBS_EXPORT int ibv_query_qp(ibv_qp* queue_pair, ibv_qp_attr* attributes, int mask,
                                   ibv_qp_init_attr* initial) {
  if ((mask & ~(IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_CAP)) != 0) return EOPNOTSUPP;
  const Qp& qp = *static_cast<Qp*>(queue_pair);
  *attributes = {};
  attributes->qp_state = attributes->cur_qp_state = qp.receives->signal ? IBV_QPS_ERR : qp.state;
  attributes->cap = qp.capacity;
  *initial = {qp.qp_context,         qp.send_cq, qp.recv_cq, nullptr, qp.capacity, qp.qp_type,
              qp.signals_all ? 1 : 0};
  return 0;
}

SOFT_VERBS_EXPORT int ibv_query_ece(ibv_qp* qp, ibv_ece* ece) {
  if (!context_of(qp->context).nic->profile.ece) return errno = EOPNOTSUPP;
  const std::uint32_t accepted = static_cast<Qp*>(qp)->counters.ece_options;
  *ece = {.vendor_id = mellanox_oui, .options = accepted != 0 ? accepted : offered_ece, .comp_mask = 0};
  return 0;
}

SOFT_VERBS_EXPORT int ibv_set_ece(ibv_qp* qp, ibv_ece* ece) {
  Context& context = context_of(qp->context);
  if (!context.nic->profile.ece) return errno = EOPNOTSUPP;
  if (ece->vendor_id != mellanox_oui || ece->comp_mask != 0) return errno = EINVAL;
  if (qp->state != IBV_QPS_RESET && qp->state != IBV_QPS_INIT)
    return context.commands.break_rule(EINVAL,
                                       "ibv_set_ece: it has no effect once the queue pair is connected");
  ece->options &= offered_ece;
  static_cast<Qp*>(qp)->counters.ece_options = ece->options;
  return 0;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace soft_verbs
