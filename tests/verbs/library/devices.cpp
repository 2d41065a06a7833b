// Listing, opening and querying devices, and their asynchronous events.
#include <endian.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "verbs/library/objects.hpp"

namespace soft_verbs {
namespace {

constexpr int gid_table_size = 8;

// As in libibverbs, a device outlives the list that named it.
ibv_device* device_for(const Nic& nic) {
  static auto* const devices = new std::map<const Nic*, Device>;
  const std::lock_guard lock{this_process().mutex};
  const auto [entry, is_new] = devices->try_emplace(&nic);
  Device& device = entry->second;
  if (is_new) {
    device.nic = &nic;
    device.node_type = IBV_NODE_CA;
    device.transport_type = IBV_TRANSPORT_IB;
    std::ranges::copy(nic.name, device.name);
    std::ranges::copy(nic.sysfs, device.ibdev_path);
    std::ranges::copy(to_text<sizeof device.dev_name>("uverbs" + std::to_string(nic.index)), device.dev_name);
  }
  return &device;
}

int query_port(ibv_context* context, std::uint8_t number, ibv_port_attr* result, std::size_t size) {
  if (number != 1) return EINVAL;
  const Nic& nic = *context_of(context).nic;
  ibv_port_attr port{};
  port.state = nic.link == Link::down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
  port.phys_state = nic.link == Link::down ? 3 : 5;
  port.max_mtu = IBV_MTU_4096;
  port.active_mtu = nic.profile.mtu;
  port.gid_tbl_len = gid_table_size;
  port.max_msg_sz = nic.profile.message_size;
  port.pkey_tbl_len = 1;
  port.lid = nic.lid();
  port.active_width = 2;    // four lanes
  port.active_speed = 128;  // of 100 Gbit/s
  port.link_layer = nic.profile.link_layer;
  port.flags = nic.roce() ? IBV_QPF_GRH_REQUIRED : 0;
  std::memcpy(result, &port, std::min(size, sizeof port));
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name):
// libibverbs's

SOFT_VERBS_EXPORT ibv_device** ibv_get_device_list(int* count) {
  const std::vector<const Nic*> nics = listed_nics();
  auto** const list = new ibv_device* [nics.size() + 1] {};
  std::ranges::transform(nics, list, [](const Nic* nic) { return device_for(*nic); });
  if (count != nullptr) *count = static_cast<int>(nics.size());
  return list;
}

SOFT_VERBS_EXPORT void ibv_free_device_list(ibv_device** list) { delete[] list; }
SOFT_VERBS_EXPORT const char* ibv_get_device_name(ibv_device* device) { return device->name; }
SOFT_VERBS_EXPORT __be64 ibv_get_device_guid(ibv_device* device) {
  return static_cast<Device*>(device)->nic->guid();
}
SOFT_VERBS_EXPORT int ibv_get_device_index(ibv_device* device) {
  return static_cast<int>(static_cast<Device*>(device)->nic->index);
}
SOFT_VERBS_EXPORT ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
SOFT_VERBS_EXPORT int ibv_fork_init() { return 0; }
SOFT_VERBS_EXPORT rdma_event_channel* rdma_create_event_channel() { return failure(ENODEV); }

SOFT_VERBS_EXPORT ibv_context* ibv_open_device(ibv_device* device) {
  auto opened = std::make_unique<Context>();
  if (opened->commands.fd() < 0 || opened->events.fd() < 0) return nullptr;
  opened->nic = static_cast<Device*>(device)->nic;
  if (const int error =
          opened->commands.call(command::OpenDevice{opened->nic->index, opened->events.handle()}).error)
    return failure(error);
  opened->sz = sizeof(verbs_context);
  opened->query_port = &query_port;
  ibv_context& context = opened->context;
  context.device = device;
  context.cmd_fd = opened->commands.fd();
  context.async_fd = opened->events.fd();
  context.num_comp_vectors = 1;
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  context.ops.post_send = &post_send;
  context.ops.post_recv = &post_receive;
  context.ops.poll_cq = &poll_completions;
  context.ops.req_notify_cq = &arm;
  if (opened->nic->profile.windows) {
    context.ops.alloc_mw = &allocate_window;
    context.ops.dealloc_mw = &free_window;
  }
  return &opened.release()->context;
}

SOFT_VERBS_EXPORT int ibv_close_device(ibv_context* context) {
  Context& closed = context_of(context);
  if (!closed.completion_queues.empty()) {
    errno = closed.commands.break_rule(EBUSY, "ibv_close_device: its queues would leak");
    return -1;
  }
  delete &closed;
  return 0;
}

SOFT_VERBS_EXPORT int ibv_query_device(ibv_context* context, ibv_device_attr* device) {
  const Nic& nic = *context_of(context).nic;
  const Profile& profile = nic.profile;
  *device = {};
  device->node_guid = device->sys_image_guid = nic.guid();
  device->vendor_id = profile.vendor_id;
  device->vendor_part_id = profile.part_id;
  device->max_mr_size = ~std::uint64_t{0};
  device->page_size_cap = ~std::uint64_t{4095};
  device->max_qp = device->max_cq = device->max_mr = device->max_pd = 1 << 17;
  device->max_cqe = (1 << 22) - 1;
  device->max_qp_wr = static_cast<int>(profile.work_requests);
  device->max_sge = device->max_sge_rd = static_cast<int>(profile.scatter_entries);
  device->max_qp_rd_atom = device->max_qp_init_rd_atom = static_cast<int>(profile.reads_in_flight);
  device->max_pkeys = 1;
  device->phys_port_cnt = 1;
  device->device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_RC_RNR_NAK_GEN;
  if (profile.windows) {
    device->device_cap_flags |=
        IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS;
    device->max_mw = device->max_mr;
  }
  return 0;
}

// verbs.h calls this only if the context's table lacks the newer one. The brackets keep its macro out.
SOFT_VERBS_EXPORT int(ibv_query_port)(ibv_context* context, std::uint8_t number,
                                      _compat_ibv_port_attr* port) {
  return query_port(context, number, reinterpret_cast<ibv_port_attr*>(port), offsetof(ibv_port_attr, flags));
}

SOFT_VERBS_EXPORT int _ibv_query_gid_ex(ibv_context* context, std::uint32_t port, std::uint32_t index,
                                        ibv_gid_entry* entry, std::uint32_t flags, std::size_t /*size*/) {
  const Nic& nic = *context_of(context).nic;
  if (port != 1 || index >= gid_table_size || flags != 0) return EINVAL;
  if (index >= nic.gid_count()) return ENODATA;
  *entry = nic.gid(index);
  return 0;
}

SOFT_VERBS_EXPORT ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, std::size_t room,
                                               std::uint32_t flags, std::size_t /*size*/) {
  const Nic& nic = *context_of(context).nic;
  if (room < nic.gid_count() || flags != 0) return -EINVAL;
  for (std::uint32_t index = 0; index < nic.gid_count(); ++index) entries[index] = nic.gid(index);
  return nic.gid_count();
}

SOFT_VERBS_EXPORT int ibv_query_gid(ibv_context* context, std::uint8_t port, int index, ibv_gid* gid) {
  ibv_gid_entry entry{};
  if (ibv_query_gid_ex(context, port, static_cast<std::uint32_t>(index), &entry, 0) == EINVAL) return -1;
  *gid = entry.gid;
  return 0;
}

SOFT_VERBS_EXPORT int ibv_query_pkey(ibv_context* /*context*/, std::uint8_t port, int index, __be16* key) {
  *key = 0xffff;
  return port == 1 && index == 0 ? 0 : -1;
}

SOFT_VERBS_EXPORT int ibv_get_pkey_index(ibv_context* /*context*/, std::uint8_t port, __be16 key) {
  return port == 1 && key == 0xffff ? 0 : -1;
}

SOFT_VERBS_EXPORT int ibv_get_async_event(ibv_context* context, ibv_async_event* result) {
  Context& own = context_of(context);
  for (Event event; own.events.next_event(event);) {
    const std::lock_guard lock{own.queues_mutex};
    result->event_type = event.type;
    if (event.subject == 0) {
      result->element.port_num = 1;
    } else if (const auto qp = own.queue_pairs.find(event.subject); qp != own.queue_pairs.end()) {
      ++qp->second->unacknowledged_events;
      result->element.qp = qp->second;
    } else if (const auto cq = own.completion_queues.find(event.subject); cq != own.completion_queues.end()) {
      ++cq->second->unacknowledged_events;
      result->element.cq = cq->second;
    } else {
      continue;
    }
    return 0;
  }
  return -1;
}

SOFT_VERBS_EXPORT void ibv_ack_async_event(ibv_async_event* event) {
  if (event->event_type == IBV_EVENT_CQ_ERR) {
    --static_cast<Cq*>(event->element.cq)->unacknowledged_events;
  } else if (event->event_type == IBV_EVENT_QP_ACCESS_ERR || event->event_type == IBV_EVENT_QP_REQ_ERR) {
    --static_cast<Qp*>(event->element.qp)->unacknowledged_events;
  }
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace soft_verbs
