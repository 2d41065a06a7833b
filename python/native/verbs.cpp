// Defines the calls that the RDMA transport makes into libibverbs and librdmacm, and forwards each to the
// library, which is loaded at the first call. The module therefore loads on a host without them. The
// definitions are hidden, so other users of verbs in the process, such as NCCL, never see them. Posting and
// polling are inline functions of the libraries' headers, and do not pass through here.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "headrace/core/error.hpp"

namespace binding {
namespace {

[[noreturn]] void throw_unloadable() {
  const std::string reason = ::dlerror();
  throw headrace::Error{headrace::Errc::no_transport,
                        reason + "; install librdmacm1 and ibverbs-providers, of rdma-core 35 or later"};
}

/// Throws where the libraries are missing or too old. That can happen only in a transport's first call, which
/// is also the newest one, `ibv_is_fork_initialized`. The node then reports the error, and uses its other
/// transports.
void* find_verbs_call(const char* name) {
  // librdmacm brings in libibverbs, and dlsym searches both. They stay loaded for good.
  void* const library = ::dlopen("librdmacm.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw_unloadable();
  void* const call = ::dlsym(library, name);
  if (call == nullptr) throw_unloadable();
  return call;
}

}  // namespace
}  // namespace binding

// The header has a macro of this name, which falls back to the function.
#undef ibv_query_port

// NOLINTBEGIN(bugprone-macro-parentheses)
#define HEADRACE_FORWARD(Result, name, parameters, arguments)                                      \
  Result name parameters {                                                                         \
    static const auto call = reinterpret_cast<decltype(&::name)>(binding::find_verbs_call(#name)); \
    return call arguments;                                                                         \
  }
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
extern "C" {
HEADRACE_FORWARD(ssize_t, _ibv_query_gid_table,
    (ibv_context* context, ibv_gid_entry* entries, std::size_t max_entries, std::uint32_t flags,
     std::size_t entry_size),
    (context, entries, max_entries, flags, entry_size))
HEADRACE_FORWARD(void, ibv_ack_async_event, (ibv_async_event* event), (event))
HEADRACE_FORWARD(void, ibv_ack_cq_events, (ibv_cq* cq, unsigned int nevents), (cq, nevents))
HEADRACE_FORWARD(ibv_pd*, ibv_alloc_pd, (ibv_context* context), (context))
HEADRACE_FORWARD(int, ibv_close_device, (ibv_context* context), (context))
HEADRACE_FORWARD(ibv_comp_channel*, ibv_create_comp_channel, (ibv_context* context), (context))
HEADRACE_FORWARD(ibv_cq*, ibv_create_cq,
    (ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel, int comp_vector),
    (context, cqe, cq_context, channel, comp_vector))
HEADRACE_FORWARD(ibv_qp*, ibv_create_qp, (ibv_pd* pd, ibv_qp_init_attr* qp_init_attr), (pd, qp_init_attr))
HEADRACE_FORWARD(int, ibv_dealloc_pd, (ibv_pd* pd), (pd))
HEADRACE_FORWARD(int, ibv_dereg_mr, (ibv_mr* mr), (mr))
HEADRACE_FORWARD(int, ibv_destroy_comp_channel, (ibv_comp_channel* channel), (channel))
HEADRACE_FORWARD(int, ibv_destroy_cq, (ibv_cq* cq), (cq))
HEADRACE_FORWARD(int, ibv_destroy_qp, (ibv_qp* qp), (qp))
HEADRACE_FORWARD(const char*, ibv_event_type_str, (ibv_event_type event), (event))
HEADRACE_FORWARD(int, ibv_fork_init, (), ())
HEADRACE_FORWARD(void, ibv_free_device_list, (ibv_device** list), (list))
HEADRACE_FORWARD(int, ibv_get_async_event, (ibv_context* context, ibv_async_event* event), (context, event))
HEADRACE_FORWARD(int, ibv_get_cq_event, (ibv_comp_channel* channel, ibv_cq** cq, void** cq_context),
    (channel, cq, cq_context))
HEADRACE_FORWARD(ibv_device**, ibv_get_device_list, (int* num_devices), (num_devices))
HEADRACE_FORWARD(const char*, ibv_get_device_name, (ibv_device* device), (device))
HEADRACE_FORWARD(int, ibv_get_pkey_index, (ibv_context* context, std::uint8_t port_num, __be16 pkey),
    (context, port_num, pkey))
HEADRACE_FORWARD(ibv_fork_status, ibv_is_fork_initialized, (), ())
HEADRACE_FORWARD(int, ibv_modify_qp, (ibv_qp* qp, ibv_qp_attr* attr, int attr_mask), (qp, attr, attr_mask))
HEADRACE_FORWARD(ibv_context*, ibv_open_device, (ibv_device* device), (device))
HEADRACE_FORWARD(int, ibv_query_device, (ibv_context* context, ibv_device_attr* device_attr),
    (context, device_attr))
HEADRACE_FORWARD(int, ibv_query_ece, (ibv_qp* qp, ibv_ece* ece), (qp, ece))
HEADRACE_FORWARD(int, ibv_query_port,
    (ibv_context* context, std::uint8_t port_num, _compat_ibv_port_attr* port_attr),
    (context, port_num, port_attr))
HEADRACE_FORWARD(ibv_mr*, ibv_reg_dmabuf_mr,
    (ibv_pd* pd, std::uint64_t offset, std::size_t length, std::uint64_t iova, int fd, int access),
    (pd, offset, length, iova, fd, access))
HEADRACE_FORWARD(ibv_mr*, ibv_reg_mr_iova2,
    (ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, unsigned int access),
    (pd, addr, length, iova, access))
HEADRACE_FORWARD(int, ibv_set_ece, (ibv_qp* qp, ibv_ece* ece), (qp, ece))
HEADRACE_FORWARD(const char*, ibv_wc_status_str, (ibv_wc_status status), (status))
HEADRACE_FORWARD(int, rdma_accept, (rdma_cm_id* id, rdma_conn_param* conn_param), (id, conn_param))
HEADRACE_FORWARD(int, rdma_ack_cm_event, (rdma_cm_event* event), (event))
HEADRACE_FORWARD(int, rdma_bind_addr, (rdma_cm_id* id, sockaddr* addr), (id, addr))
HEADRACE_FORWARD(int, rdma_connect, (rdma_cm_id* id, rdma_conn_param* conn_param), (id, conn_param))
HEADRACE_FORWARD(rdma_event_channel*, rdma_create_event_channel, (), ())
HEADRACE_FORWARD(int, rdma_create_id,
    (rdma_event_channel* channel, rdma_cm_id** id, void* context, rdma_port_space ps),
    (channel, id, context, ps))
HEADRACE_FORWARD(void, rdma_destroy_event_channel, (rdma_event_channel* channel), (channel))
HEADRACE_FORWARD(int, rdma_destroy_id, (rdma_cm_id* id), (id))
HEADRACE_FORWARD(const char*, rdma_event_str, (rdma_cm_event_type event), (event))
HEADRACE_FORWARD(int, rdma_get_cm_event, (rdma_event_channel* channel, rdma_cm_event** event),
    (channel, event))
HEADRACE_FORWARD(int, rdma_listen, (rdma_cm_id* id, int backlog), (id, backlog))
HEADRACE_FORWARD(int, rdma_reject, (rdma_cm_id* id, const void* private_data, std::uint8_t private_data_len),
    (id, private_data, private_data_len))
HEADRACE_FORWARD(int, rdma_resolve_addr,
    (rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr, int timeout_ms),
    (id, src_addr, dst_addr, timeout_ms))
HEADRACE_FORWARD(int, rdma_resolve_route, (rdma_cm_id* id, int timeout_ms), (id, timeout_ms))
HEADRACE_FORWARD(int, rdma_set_option,
    (rdma_cm_id* id, int level, int optname, void* optval, std::size_t optlen),
    (id, level, optname, optval, optlen))
}
// clang-format on
