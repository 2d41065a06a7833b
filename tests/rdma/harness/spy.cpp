#include "rdma/harness/spy.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <deque>
#include <map>
#include <utility>

#include "cuda/harness/optional.hpp"

namespace test {
namespace {

// The calls that verbs.h makes through a context's table, which the linker cannot wrap.
struct Provider {
  decltype(verbs_context::query_port) query_port = nullptr;
  decltype(ibv_context_ops::post_send) post_send = nullptr;
  decltype(ibv_context_ops::poll_cq) poll_cq = nullptr;
};

// Counts a send queue as real NICs do. A slot is free only once a completion at or after it has been polled.
struct Slots {
  std::size_t capacity = 0;
  std::deque<std::uint64_t> taken;
  std::uint64_t cut_read = std::numeric_limits<std::uint64_t>::max();  // ids rise
};

constexpr std::uint32_t smallest_mtu = 256;
constexpr std::uint32_t mellanox = 0x02c9;

Spy* active_spy = nullptr;
std::map<ibv_context*, Provider> providers;
std::map<std::pair<ibv_context*, std::uint32_t>, Slots> send_queues;

int spy_on_query_port(ibv_context* context, std::uint8_t number, ibv_port_attr* port, std::size_t size) {
  const int error = providers.at(context).query_port(context, number, port, size);
  port->max_msg_sz = std::min(port->max_msg_sz, active_spy->limits.message_size);
  if (!active_spy->limits.ports_up) port->state = IBV_PORT_DOWN;
  return error;
}

bool within_limits(const ibv_send_wr& request, const Limits& limits) {
  std::uint64_t size = 0;
  for (int index = 0; index < request.num_sge; ++index) size += request.sg_list[index].length;
  return request.num_sge <= limits.scatter_entries && size <= limits.message_size &&
         (request.opcode != IBV_WR_BIND_MW || limits.memory_windows) &&
         (request.opcode != IBV_WR_SEND_WITH_INV || limits.remote_invalidation);
}

// mlx5 has the CPU copy what is sent inline, and the answer to a READ that fits in its completion.
void watch_gpu_use(const ibv_send_wr& request) {
  constexpr std::size_t scattered_by_cpu = 64;
  const bool read = request.opcode == IBV_WR_RDMA_READ;
  for (const ibv_sge& entry : std::span{request.sg_list, static_cast<std::size_t>(request.num_sge)}) {
    if (device_alias(entry.addr, entry.length) == nullptr) continue;
    if (read) active_spy->bytes_read_to_gpu += entry.length;
    const bool in_completion =
        entry.length <= scattered_by_cpu && (request.send_flags & IBV_SEND_SIGNALED) != 0;
    const bool by_cpu = read ? in_completion : (request.send_flags & IBV_SEND_INLINE) != 0;
    if (by_cpu) ++active_spy->cpu_touches;
  }
}

void watch_read(ibv_qp* qp, const ibv_send_wr& request, Slots& slots) {
  if (!active_spy->first_read)
    active_spy->first_read = RemoteRead{qp, request.wr.rdma.remote_addr, request.wr.rdma.rkey};
  active_spy->bytes_read[qp] += request.sg_list->length;
  if (!active_spy->limits.whole_reads && request.sg_list->length > smallest_mtu) {
    request.sg_list->length /= 2;
    slots.cut_read = std::min(slots.cut_read, request.wr_id);
  }
}

void watch_packet(const ibv_send_wr& request) {
  ++active_spy->packets;
  if (active_spy->on_packet && request.num_sge != 0)
    active_spy->on_packet({reinterpret_cast<std::byte*>(request.sg_list->addr), request.sg_list->length});
}

void watch_windows(const ibv_send_wr& request) {
  if (request.opcode == IBV_WR_LOCAL_INV) --active_spy->open_windows;
  if (request.opcode != IBV_WR_BIND_MW) return;
  const ibv_mw_bind_info& range = request.bind_mw.bind_info;
  active_spy->opened_to_peers.emplace_back(reinterpret_cast<const std::byte*>(range.addr), range.length);
  ++active_spy->binds;
  ++active_spy->open_windows;
  active_spy->most_open_windows = std::max(active_spy->most_open_windows, active_spy->open_windows);
}

int spy_on_post_send(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** refused) {
  Slots& slots = send_queues.at({qp->context, qp->qp_num});
  ++active_spy->doorbells;
  if (first->opcode == IBV_WR_RDMA_READ && !slots.taken.empty()) ++active_spy->refills;
  for (const ibv_send_wr* request = first; request != nullptr; request = request->next) {
    ++active_spy->requests;
    if ((request->send_flags & IBV_SEND_SIGNALED) != 0) ++active_spy->signalled;
    slots.taken.push_back(request->wr_id);
    if (slots.taken.size() > slots.capacity || !within_limits(*request, active_spy->limits)) {
      ++active_spy->excesses;
      *refused = first;
      return EINVAL;
    }
    watch_gpu_use(*request);
    if (request->opcode == IBV_WR_RDMA_READ && request->num_sge != 0) watch_read(qp, *request, slots);
    if (request->opcode == IBV_WR_SEND) watch_packet(*request);
    watch_windows(*request);
  }
  return providers.at(qp->context).post_send(qp, first, refused);
}

int spy_on_poll_cq(ibv_cq* cq, int room, ibv_wc* completions) {
  room = std::min(room, active_spy->limits.completions_per_poll);
  const int count = providers.at(cq->context).poll_cq(cq, room, completions);
  for (ibv_wc& completion : std::span{completions, static_cast<std::size_t>(std::max(count, 0))}) {
    if (completion.status != IBV_WC_SUCCESS || (completion.opcode & IBV_WC_RECV) != 0) continue;
    if (completion.opcode == IBV_WC_RDMA_READ) active_spy->flushes_at_last_read = gpu_flushes();
    Slots& slots = send_queues.at({cq->context, completion.qp_num});
    const auto found = std::ranges::find(slots.taken, completion.wr_id);
    if (found != slots.taken.end()) slots.taken.erase(slots.taken.begin(), found + 1);
    if (completion.wr_id > slots.cut_read) completion.status = IBV_WC_WR_FLUSH_ERR;
  }
  return count;
}

void take_over(ibv_context* context) {
  ++active_spy->devices_opened;
  providers[context] = {std::exchange(verbs_get_ctx(context)->query_port, &spy_on_query_port),
                        std::exchange(context->ops.post_send, &spy_on_post_send),
                        std::exchange(context->ops.poll_cq, &spy_on_poll_cq)};
}

void impose(const Limits& limits, ibv_device_attr& device) {
  device.max_sge = std::min(device.max_sge, limits.scatter_entries);
  device.max_sge_rd = std::min(device.max_sge_rd, limits.scatter_entries);
  device.max_qp_wr = std::min(device.max_qp_wr, limits.work_requests);
  device.max_qp_rd_atom = std::min(device.max_qp_rd_atom, limits.reads_in_flight);
  device.max_qp_init_rd_atom = std::min(device.max_qp_init_rd_atom, limits.reads_in_flight);
  constexpr unsigned windows =
      IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  if (!limits.memory_windows) device.device_cap_flags &= ~windows;
}

// Returns an error number, or zero.
int refusal_of(const ibv_qp_init_attr& wanted, const Limits& limits) {
  if (wanted.qp_type == IBV_QPT_RC && !limits.reliable_connections) return EOPNOTSUPP;
  const ibv_qp_cap& cap = wanted.cap;
  const bool fits = std::cmp_less_equal(std::max(cap.max_send_wr, cap.max_recv_wr), limits.work_requests) &&
                    std::cmp_less_equal(std::max(cap.max_send_sge, cap.max_recv_sge), limits.scatter_entries);
  return fits ? 0 : EINVAL;
}

Limits present_limits() { return active_spy != nullptr ? active_spy->limits : Limits{}; }

ibv_mr* refuse_registration(int error) {
  errno = error;
  return nullptr;
}

}  // namespace

Spy::Spy(const Limits& imposed) : limits{imposed} { active_spy = this; }

Spy::~Spy() { active_spy = nullptr; }

std::size_t Spy::registrations_touching(std::span<const std::byte> memory) const {
  return static_cast<std::size_t>(std::ranges::count_if(registered, [&](std::span<const std::byte> range) {
    return range.data() < memory.data() + memory.size() && memory.data() < range.data() + range.size();
  }));
}

// NOLINTBEGIN(readability-identifier-naming): the linker's --wrap sets these names
extern "C" {

decltype(ibv_open_device) __real_ibv_open_device;
decltype(ibv_query_device) __real_ibv_query_device;
decltype(ibv_create_qp) __real_ibv_create_qp;
decltype(ibv_reg_mr_iova2) __real_ibv_reg_mr_iova2;
decltype(ibv_reg_dmabuf_mr) __real_ibv_reg_dmabuf_mr;

ibv_context* __wrap_ibv_open_device(ibv_device* device) {
  ibv_context* const context = __real_ibv_open_device(device);
  if (active_spy != nullptr && context != nullptr) take_over(context);
  return context;
}

int __wrap_ibv_query_device(ibv_context* context, ibv_device_attr* device) {
  const int error = __real_ibv_query_device(context, device);
  // The library then takes Soft-RoCE for hardware, and leaves out what works around its retransmission.
  if (secure_getenv("HEADRACE_TEST_AS_HARDWARE") != nullptr) device->vendor_id = mellanox;
  if (active_spy != nullptr) impose(active_spy->limits, *device);
  return error;
}

ibv_qp* __wrap_ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
  if (active_spy == nullptr) return __real_ibv_create_qp(pd, wanted);
  errno = refusal_of(*wanted, active_spy->limits);
  if (errno != 0) return nullptr;
  const std::size_t capacity = wanted->cap.max_send_wr;  // before the device rounds it up
  ibv_qp* const qp = __real_ibv_create_qp(pd, wanted);
  if (qp != nullptr) send_queues[{qp->context, qp->qp_num}] = {capacity, {}};
  return qp;
}

ibv_mr* __wrap_ibv_reg_mr_iova2(ibv_pd* pd, void* start, std::size_t size, std::uint64_t iova,
                                unsigned access) {
  if (active_spy != nullptr) {
    const std::span memory{static_cast<const std::byte*>(start), size};
    active_spy->registered.push_back(memory);
    if ((access & IBV_ACCESS_RELAXED_ORDERING) == 0) ++active_spy->strictly_ordered;
    if ((access & IBV_ACCESS_REMOTE_READ) != 0) active_spy->opened_to_peers.push_back(memory);
  }
  std::byte* const alias = device_alias(reinterpret_cast<std::uintptr_t>(start), size);
  if (alias == nullptr) return __real_ibv_reg_mr_iova2(pd, start, size, iova, access);
  if (!present_limits().peer_memory) return refuse_registration(EFAULT);
  if (active_spy != nullptr) ++active_spy->peer_registrations;
  return __real_ibv_reg_mr_iova2(pd, alias, size, iova, access);
}

ibv_mr* __wrap_ibv_reg_dmabuf_mr(ibv_pd* pd, std::uint64_t offset, std::size_t size, std::uint64_t iova,
                                 int fd, int access) {
  if (!on_stand_in()) return __real_ibv_reg_dmabuf_mr(pd, offset, size, iova, fd, access);
  if (!present_limits().dma_buf) return refuse_registration(EOPNOTSUPP);
  constexpr std::uint64_t page = 4096;
  std::byte* const alias = device_alias(dma_buf_address(fd, offset, size), size);
  if (alias == nullptr || iova % page != offset % page || (access & IBV_ACCESS_MW_BIND) != 0) {
    return refuse_registration(EINVAL);
  }
  if (active_spy != nullptr) ++active_spy->dma_buf_registrations;
  return __real_ibv_reg_mr_iova2(pd, alias, size, iova, static_cast<unsigned>(access));
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace test
