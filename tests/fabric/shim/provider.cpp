// The shim's exported calls, its devices, and registration.
#include <dlfcn.h>
#include <rdma/fi_errno.h>
#include <sys/uio.h>

#include <cstring>
#include <string>
#include <string_view>

#include "fabric/shim/shim.hpp"

namespace shim {

Control& control() {
  static Control only;
  return only;
}

std::mutex& mutex() {
  static std::mutex only;
  return only;
}

namespace {

constexpr int demanded_mr_modes = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
constexpr std::string_view device_prefix = "shim";

template <class Call>
Call* real_call(const char* name) {
  static void* const library = ::dlopen(HEADRACE_REAL_LIBFABRIC, RTLD_NOW | RTLD_LOCAL);
  demand(library != nullptr, "the real libfabric must load");
  return reinterpret_cast<Call*>(::dlsym(library, name));
}

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define REAL(name) real_call<decltype(::name)>(#name)

fi_info* tcp_on_loopback() {
  static fi_info* const found = [] {
    fi_info* const hints = REAL(fi_dupinfo)(nullptr);
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = ::strdup("tcp");
    fi_info* list = nullptr;
    demand(REAL(fi_getinfo)(FI_VERSION(1, 11), "127.0.0.1", nullptr, FI_SOURCE, hints, &list) == 0,
           "the real libfabric must have the provider tcp");
    REAL(fi_freeinfo)(hints);
    return list;
  }();
  return found;
}

fi_info* describe_device(const fi_info& hints, int device, bool direct) {
  fi_info* const info = REAL(fi_dupinfo)(nullptr);
  info->caps = hints.caps;
  info->mode = direct ? FI_CONTEXT2 | FI_RX_CQ_DATA : 0;
  info->addr_format = FI_ADDR_EFA;
  info->ep_attr->type = FI_EP_RDM;
  info->ep_attr->max_msg_size = control().largest_read;
  info->domain_attr->name = ::strdup((std::string{device_prefix} + std::to_string(device) + "-rdm").c_str());
  info->domain_attr->mr_mode = demanded_mr_modes | ((hints.caps & FI_HMEM) != 0 ? FI_MR_HMEM : 0);
  info->domain_attr->mr_key_size = 8;
  info->fabric_attr->name = ::strdup(direct ? "efa-direct" : "efa");
  info->fabric_attr->prov_name = ::strdup("efa");
  return info;
}

bool suits(const fi_info& hints) {
  const char* const provider = hints.fabric_attr->prov_name;
  const bool hmem = (hints.caps & FI_HMEM) != 0;
  const int modes = demanded_mr_modes | (hmem ? FI_MR_HMEM : 0);
  return (provider == nullptr || std::string_view{provider} == "efa") && hints.ep_attr->type == FI_EP_RDM &&
         (hints.caps & (FI_TAGGED | FI_ATOMIC | FI_FENCE | FI_MULTI_RECV | FI_DIRECTED_RECV)) == 0 &&
         (hints.mode & FI_CONTEXT2) != 0 && (hints.domain_attr->mr_mode & modes) == modes &&
         hints.tx_attr->msg_order == 0 && hints.rx_attr->msg_order == 0 && (!hmem || control().has_hmem);
}

int close_registration(fid* handle) {
  const std::lock_guard lock{mutex()};
  auto& registration = own<Registration>(handle);
  demand(registration.users == 0, "a registration must outlive the operations that use it");
  if (registration.real != nullptr) {
    ::fi_close(&registration.real->fid);
    --control().readable_registrations;
  }
  --registration.domain->children;
  delete &registration;
  return 0;
}

iovec range_of(const fi_mr_attr& attributes, [[maybe_unused]] std::uint64_t flags) {
#ifdef FI_MR_DMABUF
  if ((flags & FI_MR_DMABUF) != 0) {
    const fi_mr_dmabuf& buffer = *attributes.dmabuf;
    std::byte* const start = static_cast<std::byte*>(buffer.base_addr) + buffer.offset;
    demand(control().dma_buf_address(buffer.fd, buffer.offset, buffer.len) ==
               reinterpret_cast<std::uintptr_t>(start),
           "a dma-buf's base and offset must give its address");
    return {start, buffer.len};
  }
#endif
  return *attributes.mr_iov;
}

int register_memory(fid* handle, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** result) {
  static fi_ops calls{};
  const std::lock_guard lock{mutex()};
  calls.close = &close_registration;
  auto& domain = own<Domain>(handle);
  demand(attributes->iov_count == 1, "a registration has one range");
  demand((attributes->access & FI_REMOTE_WRITE) == 0, "no peer may write");
  const iovec range = range_of(*attributes, flags);
  if (range.iov_len > control().largest_registration) return -FI_ENOMEM;
  const auto start = reinterpret_cast<std::uintptr_t>(range.iov_base);
  std::byte* const alias =
      control().device_alias != nullptr ? control().device_alias(start, range.iov_len) : nullptr;
  demand((alias != nullptr) == (attributes->iface == FI_HMEM_CUDA), "device memory must be named as such");
  demand(alias == nullptr || domain.hmem, "device memory needs FI_HMEM");

  auto* const made = new Registration{};
  made->fid = {FI_CLASS_MR, nullptr, &calls};
  made->mem_desc = made;
  ++control().registrations;
  made->key = std::uint64_t{control().registrations} << 32U | static_cast<std::uint32_t>(start);
  made->domain = &domain;
  made->start = start;
  made->size = range.iov_len;
  made->alias = alias != nullptr ? alias : static_cast<std::byte*>(range.iov_base);
  made->access = attributes->access;
  if ((made->access & FI_REMOTE_READ) != 0) {
    demand(::fi_mr_reg(domain.real, made->alias, made->size, FI_REMOTE_READ, 0, made->key, 0, &made->real,
                       nullptr) == 0,
           "the real provider must register");
    ++control().readable_registrations;
  }
  ++domain.children;
  *result = made;
  return 0;
}

struct Fabric : fid_fabric {
  fid_fabric* real = nullptr;
};

int close_domain(fid* handle) {
  const std::lock_guard lock{mutex()};
  auto& domain = own<Domain>(handle);
  demand(domain.children == 0, "a domain must outlive all that was opened in it");
  ::fi_close(&domain.real->fid);
  delete &domain;
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** result, void* /*context*/) {
  static fi_ops base_calls{};
  static fi_ops_domain calls{};
  static fi_ops_mr registration_calls{};
  static std::once_flag filled;
  std::call_once(filled, [] {
    base_calls.close = &close_domain;
    calls.av_open = &open_av;
    calls.cq_open = &open_cq;
    calls.endpoint = &open_endpoint;
    registration_calls.regattr = &register_memory;
  });
  const std::lock_guard lock{mutex()};
  auto* const made = new Domain{};
  made->fid = {FI_CLASS_DOMAIN, nullptr, &base_calls};
  made->ops = &calls;
  made->mr = &registration_calls;
  made->real_info = tcp_on_loopback();
  made->device = std::stoi(info->domain_attr->name + device_prefix.size());
  made->direct = std::string_view{info->fabric_attr->name} == "efa-direct";
  made->hmem = (info->caps & FI_HMEM) != 0;
  *result = made;
  return ::fi_domain(own<Fabric>(fabric).real, made->real_info, &made->real, nullptr);
}

int close_fabric(fid* handle) {
  auto& fabric = own<Fabric>(handle);
  ::fi_close(&fabric.real->fid);
  delete &fabric;
  return 0;
}

}  // namespace
}  // namespace shim

using shim::real_call;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

shim::Control* fabric_shim_control() { return &shim::control(); }

std::uint32_t fi_version() { return REAL(fi_version)(); }
fi_info* fi_dupinfo(const fi_info* info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(fi_info* info) { REAL(fi_freeinfo)(info); }
const char* fi_strerror(int number) { return REAL(fi_strerror)(number); }

int fi_getinfo(std::uint32_t /*version*/, const char* node, const char* /*service*/, std::uint64_t /*flags*/,
               const fi_info* hints, fi_info** list) {
  if (node != nullptr || !shim::suits(*hints)) return -FI_ENODATA;
  for (const bool direct : {true, false}) {
    if (direct && (!shim::control().has_direct_fabric || (hints->mode & FI_RX_CQ_DATA) == 0)) continue;
    for (int device = 0; device < shim::control().devices; ++device) {
      *list = shim::describe_device(*hints, device, direct);
      list = &(*list)->next;
    }
  }
  return 0;
}

int fi_fabric(fi_fabric_attr* /*attributes*/, fid_fabric** result, void* /*context*/) {
  static fi_ops base_calls{};
  static fi_ops_fabric calls{};
  static std::once_flag filled;
  std::call_once(filled, [] {
    base_calls.close = &shim::close_fabric;
    calls.domain = &shim::open_domain;
    calls.eq_open = &shim::open_eq;
  });
  auto* const made = new shim::Fabric{};
  made->fid = {FI_CLASS_FABRIC, nullptr, &base_calls};
  made->ops = &calls;
  *result = made;
  return REAL(fi_fabric)(shim::tcp_on_loopback()->fabric_attr, &made->real, nullptr);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
