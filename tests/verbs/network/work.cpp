// How the network carries out work requests. Where the specification leaves a choice, it takes the one that
// is hardest on a program.
#include <algorithm>
#include <cmath>

#include "verbs/network/network.hpp"

namespace soft_verbs {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t step_bytes = 128 * 1024;
constexpr Clock::duration queue_pair_lag = 200us;
constexpr Clock::duration write_lag = 2ms;
constexpr Clock::duration recheck_period = 1ms;
constexpr std::uint64_t largest_window = std::uint64_t{1} << 31U;
constexpr const char* bad_local_key = "a local key, its bounds or its access refused a request";

Clock::duration ack_timeout(std::uint8_t code) { return 4096ns * (std::int64_t{1} << code); }

// The codes stand for 0.01 ms to 655 ms, in steps of about the square root of two, and zero is the longest.
Clock::duration rnr_delay(std::uint8_t code) {
  return 10us * std::lround(std::exp2((code == 0 ? 32 : code) / 2.0));
}

ibv_wc_opcode completion_opcode(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM: return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ: return IBV_WC_RDMA_READ;
    case IBV_WR_BIND_MW: return IBV_WC_BIND_MW;
    case IBV_WR_LOCAL_INV: return IBV_WC_LOCAL_INV;
    default: return IBV_WC_SEND;
  }
}

// Only the id, the status and the queue pair of a failed completion are valid, so the rest misleads.
ibv_wc failed_entry(ibv_wc_status status) {
  ibv_wc entry{};
  entry.status = status;
  entry.opcode = IBV_WC_TSO;
  entry.byte_len = 0xdeadbeef;
  return entry;
}

ibv_wc received_entry(ibv_wc_opcode opcode, const WorkRequest& request) {
  ibv_wc entry{};
  entry.opcode = opcode;
  entry.byte_len = static_cast<std::uint32_t>(request.size);
  if (request.opcode != IBV_WR_SEND) {
    entry.wc_flags = request.opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_WITH_IMM;
    entry.imm_data = request.operand;
  }
  return entry;
}

bool passes_packets(const Nic& nic) { return nic.link == Link::up || nic.link == Link::held; }

}  // namespace

void Network::ring(Handle queue_pair) {
  const auto found = queue_pairs_.find(queue_pair);
  if (found == queue_pairs_.end()) return;
  QueuePair& qp = found->second;
  if (!instant_) qp.sends->signal = false;
  if (qp.attributes.qp_state == IBV_QPS_ERR) return enter_error(qp);
  if (std::exchange(qp.scheduled, true)) return;
  scheduled_.push_back(&qp);
  if (!instant_ && random_() % 16 == 0) qp.resumes = Clock::now() + queue_pair_lag;
}

std::optional<Clock::time_point> Network::run() {
  const auto has_work = [](const QueuePair& qp) { return qp.completed != qp.sends->written; };
  const auto is_due = [](QueuePair& qp) {
    if (qp.resumes != Clock::time_point{} && qp.resumes <= Clock::now()) qp.resumes = {};
    return qp.resumes == Clock::time_point{};
  };
  if (!instant_) std::ranges::shuffle(scheduled_, random_);
  for (QueuePair* const qp : scheduled_) {
    for (auto steps = instant_ ? ~0UL : 1 + random_() % 8; steps != 0 && has_work(*qp) && is_due(*qp);
         --steps)
      step(*qp);
    qp->scheduled = has_work(*qp);
  }
  std::erase_if(scheduled_, [](const QueuePair* qp) { return !qp->scheduled; });
  land_writes([](const LateWrite& late) { return late.due <= Clock::now(); });
  send_waiting_events();

  std::optional<Clock::time_point> next;
  const auto wake_by = [&](Clock::time_point time) { next = std::min(next.value_or(time), time); };
  for (const QueuePair* const qp : scheduled_) wake_by(qp->resumes);
  for (const LateWrite& late : late_writes_) wake_by(late.due);
  if (!waiting_events_.empty()) wake_by(Clock::now() + recheck_period);
  return next;
}

void Network::step(QueuePair& qp) {
  if (qp.attributes.qp_state == IBV_QPS_ERR) return enter_error(qp);
  if (may_start(qp)) {
    if (!start(qp, (*qp.sends)[qp.started])) return;
    ++qp.started;
  } else {
    // With this, a failure is the READ's own.
    const std::uint64_t started = std::exchange(qp.started, qp.completed);
    const bool done = read(qp, (*qp.sends)[qp.completed]);
    qp.started = std::max(started, qp.completed);
    if (!done) return;
    --qp.reads_in_flight;
    complete_send(qp, IBV_WC_SUCCESS);
  }
  qp.retries = 0;
  while (qp.completed != qp.started && (*qp.sends)[qp.completed].opcode != IBV_WR_RDMA_READ)
    complete_send(qp, IBV_WC_SUCCESS);
}

bool Network::may_start(QueuePair& qp) {
  if (qp.completed == qp.started) return true;
  if (qp.started == qp.sends->written || qp.completed < qp.fence) return false;
  const WorkRequest& request = (*qp.sends)[qp.started];
  return (request.flags & IBV_SEND_FENCE) == 0 &&
         (request.opcode != IBV_WR_RDMA_READ || qp.reads_in_flight < qp.attributes.max_rd_atomic);
}

// This and the functions for each opcode give false if the request has failed, or must be tried again.
bool Network::start(QueuePair& qp, WorkRequest& request) {
  if (request.opcode == IBV_WR_BIND_MW) return bind_window(qp, request);
  if (request.opcode == IBV_WR_LOCAL_INV) {
    return invalidate(qp, request.operand) ||
           fail(qp, IBV_WC_MW_BIND_ERR, "LOCAL_INV: the key is not of a window bound to this queue pair");
  }
  if (request.size > qp.nic->profile.message_size)
    return fail(qp, IBV_WC_LOC_LEN_ERR, "a request is longer than max_msg_sz");
  QueuePair* const peer = reach_peer(qp, request);
  if (peer == nullptr) return false;
  if (qp.attributes.path_mtu != peer->attributes.path_mtu &&
      request.size > bytes_of(std::min(qp.attributes.path_mtu, peer->attributes.path_mtu))) {
    return reject(qp, *peer, IBV_WC_REM_INV_REQ_ERR, "the ends of a connection have different MTUs");
  }
  if (!late_writes_.empty()) land_writes_to(*peer);
  switch (request.opcode) {
    case IBV_WR_RDMA_READ:
      if (qp.attributes.max_rd_atomic == 0)
        return fail(qp, IBV_WC_LOC_QP_OP_ERR, "READ: max_rd_atomic is zero");
      if ((peer->attributes.qp_access_flags & IBV_ACCESS_REMOTE_READ) == 0)
        return reject(qp, *peer, IBV_WC_REM_INV_REQ_ERR);
      if (qp.reads_in_flight >= peer->attributes.max_dest_rd_atomic) {
        // Waiting for the earlier READs would hide the fault.
        qp.started = qp.completed;
        return reject(qp, *peer, IBV_WC_REM_INV_REQ_ERR, "more READs are in flight than the peer serves");
      }
      ++qp.reads_in_flight;
      return true;
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM: return write(qp, *peer, request);
    default: return send(qp, *peer, request);
  }
}

bool Network::bind_window(QueuePair& qp, const WorkRequest& request) {
  const auto found = keys_.find(handle_of_key(request.operand));
  if (found == keys_.end() || found->second.kind != Key::Kind::free_window ||
      found->second.domain != qp.domain)
    return fail(qp, IBV_WC_MW_BIND_ERR, "BIND_MW: the window is bound already, or is of another domain");
  if (handle_of_key(request.key) != found->first || request.size == 0 || request.size > largest_window)
    return fail(qp, IBV_WC_MW_BIND_ERR,
                "BIND_MW: the key is another window's, or the size is not 1 B to 2 GiB");
  const unsigned needed =
      IBV_ACCESS_MW_BIND | ((request.access & IBV_ACCESS_REMOTE_WRITE) != 0 ? IBV_ACCESS_LOCAL_WRITE : 0);
  const auto address = translate(qp, request.region_key, request.address, request.size, needed);
  if (!address) return fail(qp, IBV_WC_MW_BIND_ERR, "BIND_MW: the region's bounds or access refuse it");
  found->second = {.owner = qp.owner,
                   .domain = qp.domain,
                   .kind = Key::Kind::bound_window,
                   .value = request.key,
                   .address = *address,
                   .iova = request.address,
                   .size = request.size,
                   .access = request.access,
                   .region = handle_of_key(request.region_key),
                   .queue_pair = qp.handle};
  ++keys_.at(found->second.region).windows;
  return true;
}

bool Network::invalidate(const QueuePair& qp, std::uint32_t key) {
  const auto found = keys_.find(handle_of_key(key));
  if (found == keys_.end()) return false;
  Key& window = found->second;
  if (window.kind != Key::Kind::bound_window || window.value != key || window.queue_pair != qp.handle)
    return false;
  unbind(window);
  return true;
}

void Network::unbind(Key& window) {
  --keys_.at(window.region).windows;
  window.kind = Key::Kind::free_window;
}

bool Network::send(QueuePair& qp, QueuePair& peer, WorkRequest& request) {
  if (!has_receive(qp, peer)) return false;
  WorkRequest& receive = (*peer.receives)[peer.received];
  const auto refuse_message = [&](ibv_wc_status at_peer, ibv_wc_status at_sender) {
    if (wait_for_reads(qp)) return false;
    complete_receive(peer, failed_entry(at_peer));
    enter_error(peer);
    return fail(qp, at_sender);
  };
  if (request.size > receive.size) return refuse_message(IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
  const std::span bytes = buffer(request.size);
  if (!move_local(Direction::from_process, qp, request, 0, bytes))
    return fail(qp, IBV_WC_LOC_PROT_ERR, bad_local_key);
  if (!move_local(Direction::to_process, peer, receive, 0, bytes)) {
    if (has_died(peer)) return false;
    if (qp.completed == qp.started) break_rule("a local key, its bounds or its access refused a receive");
    return refuse_message(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
  }
  if (request.opcode == IBV_WR_SEND_WITH_INV && !invalidate(peer, request.operand))
    return reject(qp, peer, IBV_WC_REM_ACCESS_ERR);
  complete_receive(peer, received_entry(IBV_WC_RECV, request));
  return true;
}

bool Network::write(QueuePair& qp, QueuePair& peer, WorkRequest& request) {
  if ((peer.attributes.qp_access_flags & IBV_ACCESS_REMOTE_WRITE) == 0)
    return reject(qp, peer, IBV_WC_REM_INV_REQ_ERR);
  const bool immediate = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  if (immediate && !has_receive(qp, peer)) return false;
  // The key of an empty request is not checked.
  if (request.size != 0 && !instant_) {
    const auto address = translate(peer, request.key, request.address, request.size, IBV_ACCESS_REMOTE_WRITE);
    if (!address) return reject(qp, peer, IBV_WC_REM_ACCESS_ERR);
    // The end goes first, since the bytes of one request may land in any order.
    const std::span bytes = buffer(std::min(step_bytes, request.size - qp.bytes_written));
    const std::uint64_t offset = request.size - qp.bytes_written - bytes.size();
    if (!move_local(Direction::from_process, qp, request, offset, bytes))
      return fail(qp, IBV_WC_LOC_PROT_ERR, bad_local_key);
    if (offset == 0 && !immediate) {
      late_writes_.push_back(
          {peer.handle, peer.process, *address, {bytes.begin(), bytes.end()}, Clock::now() + write_lag});
    } else if (!move(Direction::to_process, peer.process, *address + offset, bytes)) {
      return has_died(peer) ? false : reject(qp, peer, IBV_WC_REM_OP_ERR);
    }
    qp.bytes_written = offset == 0 ? 0 : qp.bytes_written + bytes.size();
    if (offset != 0) return false;
  }
  if (immediate) complete_receive(peer, received_entry(IBV_WC_RECV_RDMA_WITH_IMM, request));
  return true;
}

bool Network::read(QueuePair& qp, WorkRequest& request) {
  if (instant_) return true;
  QueuePair* const peer = reach_peer(qp, request);
  if (peer == nullptr) return false;
  if (request.size == 0) return true;
  const auto address = translate(*peer, request.key, request.address, request.size, IBV_ACCESS_REMOTE_READ);
  if (!address) return reject(qp, *peer, IBV_WC_REM_ACCESS_ERR);
  const std::span bytes = buffer(std::min(step_bytes, request.size - qp.bytes_read));
  const std::uint64_t offset = request.size - qp.bytes_read - bytes.size();
  if (!move(Direction::from_process, peer->process, *address + offset, bytes))
    return has_died(*peer) ? false : reject(qp, *peer, IBV_WC_REM_OP_ERR);
  if (!move_local(Direction::to_process, qp, request, offset, bytes))
    return fail(qp, IBV_WC_LOC_PROT_ERR, bad_local_key);
  qp.bytes_read = offset == 0 ? 0 : qp.bytes_read + bytes.size();
  return offset == 0;
}

// Gives null, and arranges the next try, if no answer would come.
Network::QueuePair* Network::reach_peer(QueuePair& qp, const WorkRequest& request) {
  const ibv_qp_attr& own = qp.attributes;
  const auto found = queue_pairs_.find(own.dest_qp_num);
  QueuePair* const peer = found != queue_pairs_.end() ? &found->second : nullptr;
  if (qp.nic->link == Link::held || (peer != nullptr && peer->nic->link == Link::held)) {
    qp.resumes = Clock::now() + recheck_period;
    return nullptr;
  }
  if (peer != nullptr && !has_died(*peer) && passes_packets(*qp.nic) && passes_packets(*peer->nic)) {
    const ibv_qp_attr& other = peer->attributes;
    const std::size_t packet = std::min<std::size_t>(request.size, bytes_of(own.path_mtu));
    const bool listening = other.qp_state == IBV_QPS_RTR || other.qp_state == IBV_QPS_RTS;
    const bool connected = other.dest_qp_num == qp.handle && ((other.rq_psn ^ own.sq_psn) & 0xffffffU) == 0;
    const bool wired = qp.nic->subnet == peer->nic->subnet && qp.nic->roce() == peer->nic->roce();
    if (listening && connected && wired && peer->nic->has_address(own.ah_attr) &&
        qp.nic->has_address(other.ah_attr) &&
        packet <= bytes_of(std::min(qp.nic->profile.mtu, peer->nic->profile.mtu))) {
      return peer;
    }
  }
  // A timeout of zero is for ever.
  retry(qp, own.timeout != 0 ? ack_timeout(own.timeout) : 100 * recheck_period,
        own.timeout != 0 ? std::optional<unsigned>{own.retry_cnt} : std::nullopt, IBV_WC_RETRY_EXC_ERR);
  return nullptr;
}

bool Network::has_receive(QueuePair& qp, QueuePair& peer) {
  if (peer.received != peer.receives->written) return true;
  const unsigned limit = qp.attributes.rnr_retry;
  retry(qp, rnr_delay(peer.attributes.min_rnr_timer), limit != 7 ? std::optional{limit} : std::nullopt,
        IBV_WC_RNR_RETRY_EXC_ERR);
  return false;
}

// Completions keep their order, so a request can fail only once the READs before it are complete.
bool Network::wait_for_reads(QueuePair& qp) {
  if (qp.completed == qp.started) return false;
  qp.fence = qp.started;
  return true;
}

void Network::retry(QueuePair& qp, Clock::duration delay, std::optional<unsigned> limit,
                    ibv_wc_status status) {
  if (wait_for_reads(qp)) return;
  // The last timeout has to pass too, but the last refusal is known at once.
  if (limit && qp.retries >= *limit + (status == IBV_WC_RETRY_EXC_ERR ? 1 : 0)) {
    fail(qp, status);
    return;
  }
  ++qp.retries;
  qp.resumes = Clock::now() + delay;
}

// `rule` is given if the fault can only be a mistake of the program's. The result is always false.
bool Network::fail(QueuePair& qp, ibv_wc_status status, const char* rule) {
  if (wait_for_reads(qp)) return false;
  if (rule != nullptr && !has_died(qp)) break_rule(rule);
  // A queue pair that is connected to itself has been flushed as the responder.
  if (qp.attributes.qp_state != IBV_QPS_ERR) complete_send(qp, status);
  enter_error(qp);
  return false;
}

// The responder refuses the request, which stops both queue pairs.
bool Network::reject(QueuePair& qp, QueuePair& peer, ibv_wc_status status, const char* rule) {
  if (wait_for_reads(qp)) return false;
  const ibv_event_type type =
      status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR;
  send_event(connections_.at(peer.owner).events, {type, peer.handle});
  enter_error(peer);
  return fail(qp, status, rule);
}

void Network::enter_error(QueuePair& qp) {
  land_writes_to(qp);
  qp.attributes.qp_state = IBV_QPS_ERR;
  qp.receives->signal = true;
  while (qp.completed != qp.sends->written) complete_send(qp, IBV_WC_WR_FLUSH_ERR);
  qp.started = qp.completed;
  while (qp.received != qp.receives->written) complete_receive(qp, failed_entry(IBV_WC_WR_FLUSH_ERR));
}

void Network::complete_send(QueuePair& qp, ibv_wc_status status) {
  const std::uint64_t index = qp.completed++;
  const WorkRequest& request = (*qp.sends)[index];
  if (status == IBV_WC_SUCCESS && (request.flags & IBV_SEND_SIGNALED) == 0) return;
  ibv_wc entry = failed_entry(status);
  if (status == IBV_WC_SUCCESS) entry.opcode = completion_opcode(request.opcode);
  if (entry.opcode == IBV_WC_RDMA_READ) entry.byte_len = static_cast<std::uint32_t>(request.size);
  entry.wr_id = request.id;
  entry.qp_num = qp.handle;
  push(*qp.send_cq, {entry, qp.in_program, Completion::Queue::send, index});
}

void Network::complete_receive(QueuePair& qp, ibv_wc entry) {
  const std::uint64_t index = qp.received++;
  entry.wr_id = (*qp.receives)[index].id;
  entry.qp_num = qp.handle;
  push(*qp.receive_cq, {entry, qp.in_program, Completion::Queue::receive, index});
}

void Network::push(CompletionQueue& cq, const Completion& completion) {
  if (cq.overrun) return;
  Ring<Completion>& ring = *cq.ring;
  const std::uint64_t index = ring.written;
  if (index - ring.taken == ring.capacity) {
    cq.overrun = true;
    break_rule("a completion queue has overrun");
    return send_event(connections_.at(cq.owner).events, {IBV_EVENT_CQ_ERR, cq.handle});
  }
  ring[index] = completion;
  ring.written = index + 1;
  if (ring.signal && ring.signal.exchange(false)) send_event(cq.channel, {.subject = cq.handle});
}

}  // namespace soft_verbs
