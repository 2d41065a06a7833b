// Lists the devices of one kind as the vendor's library sees them, one JSON object a line. It is a process of
// its own for each kind, since a driver may hang or crash.
#include <dlfcn.h>
#ifdef HEADRACE_WITH_RDMA
#include <infiniband/verbs.h>
#endif
#ifdef HEADRACE_WITH_FABRIC
#include <rdma/fabric.h>
#endif

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "../common/text.hpp"

namespace bench::survey {
namespace {

void print_device(std::initializer_list<std::pair<const char*, std::string>> facts) {
  const char* separator = "{";
  for (const auto& [name, value] : facts)
    std::cout << std::exchange(separator, ", ") << json_string(name) << ": " << json_string(value);
  std::cout << "}\n" << std::flush;
}

void* load_library(const char* name, const std::string& what) {
  void* const library = dlopen(name, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error("there is no " + what + ": " + dlerror());
  return library;
}

template <class Function>
Function* function_in(void* library, const std::string& name) {
  void* const symbol = dlsym(library, name.c_str());
  if (symbol == nullptr) throw std::runtime_error("the vendor's library has no " + name);
  return reinterpret_cast<Function*>(symbol);
}

#ifdef HEADRACE_WITH_RDMA

std::string last_error() { return std::generic_category().message(errno); }

/// Gives the first port that is active, or else the last.
ibv_port_attr best_port(ibv_context* context, const ibv_device_attr& device) {
  ibv_port_attr port{};
  for (std::uint8_t index = 0; index < device.phys_port_cnt && port.state != IBV_PORT_ACTIVE; ++index)
    ibv_query_port(context, static_cast<std::uint8_t>(index + 1), &port);
  return port;
}

void print_rdma_device(ibv_device* listed) {
  const std::string name = ibv_get_device_name(listed);
  const std::string sysfs = static_cast<const char*>(listed->ibdev_path);
  ibv_context* const context = ibv_open_device(listed);
  ibv_device_attr device{};
  if (context == nullptr || ibv_query_device(context, &device) != 0) {
    print_device({{"name", name}, {"sysfs", sysfs}, {"problem", "it cannot be opened: " + last_error()}});
    return;
  }
  const ibv_port_attr port = best_port(context, device);
  const char* const on_ethernet = listed->transport_type == IBV_TRANSPORT_IWARP ? "iWARP" : "RoCE";
  const char* const link = port.link_layer == IBV_LINK_LAYER_ETHERNET ? on_ethernet : "InfiniBand";
  const bool connects =
      listed->transport_type == IBV_TRANSPORT_IB || listed->transport_type == IBV_TRANSPORT_IWARP;
  std::string problem;
  if (!connects) problem = "it has no connected queue pairs, so it is for Fabric";
  if (port.state != IBV_PORT_ACTIVE) problem = "no port is active";
  print_device({{"name", name},
                {"sysfs", sysfs},
                {"problem", problem},
                {"link", connects ? link : "other"},
                {"vendor", std::to_string(device.vendor_id)},
                {"part", std::to_string(device.vendor_part_id)},
                {"firmware", static_cast<const char*>(device.fw_ver)},
                {"mtu", std::to_string(128 << port.active_mtu)},
                {"capability_flags", std::to_string(device.device_cap_flags)},
                {"memory_windows", std::to_string(device.max_mw)},
                {"scatter_entries", std::to_string(device.max_sge)},
                {"reads_in_flight", std::to_string(device.max_qp_rd_atom)}});
  ibv_close_device(context);
}

void list_rdma() {
  int count = 0;
  ibv_device** const devices = ibv_get_device_list(&count);
  if (devices == nullptr && errno == ENOSYS) throw std::runtime_error("the kernel has no RDMA devices");
  if (devices == nullptr) throw std::runtime_error("libibverbs cannot list devices: " + last_error());
  for (ibv_device* const device : std::span{devices, static_cast<std::size_t>(count)})
    print_rdma_device(device);
  ibv_free_device_list(devices);
}

#else

void list_rdma() {
  throw std::runtime_error("this build has no Rdma: install libibverbs-dev and librdmacm-dev");
}

#endif

#ifdef HEADRACE_WITH_FABRIC

std::string version_text(std::uint32_t version) {
  return std::to_string(FI_MAJOR(version)) + '.' + std::to_string(FI_MINOR(version));
}

void list_fabric() {
  void* const library = load_library("libfabric.so.1", "libfabric");
  auto* const free_info = function_in<decltype(fi_freeinfo)>(library, "fi_freeinfo");
  const std::uint32_t release = function_in<decltype(fi_version)>(library, "fi_version")();
  fi_info* const hints = function_in<decltype(fi_dupinfo)>(library, "fi_dupinfo")(nullptr);
  if (hints == nullptr) throw std::bad_alloc();
  hints->ep_attr->type = FI_EP_RDM;
  hints->caps = FI_MSG | FI_RMA;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_HMEM;
  const std::uint32_t api = std::min<std::uint32_t>(release, FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION));
  fi_info* found = nullptr;
  const int status =
      function_in<decltype(fi_getinfo)>(library, "fi_getinfo")(api, nullptr, nullptr, 0, hints, &found);
  free_info(hints);
  if (status != 0) throw std::runtime_error("libfabric has no provider of reliable datagrams with RMA");
  for (const fi_info* info = found; info != nullptr; info = info->next) {
    print_device({{"provider", info->fabric_attr->prov_name},
                  {"fabric", info->fabric_attr->name},
                  {"domain", info->domain_attr->name},
                  {"provider_version", version_text(info->fabric_attr->prov_version)},
                  {"libfabric", version_text(release)}});
  }
  free_info(found);
}

#else

void list_fabric() { throw std::runtime_error("this build has no Fabric: install libfabric-dev"); }

#endif

/// Calls CUDA's driver by name, so that GPUs are found even by a build that lacks its headers.
template <class... Arguments>
void call_driver(void* driver, const std::string& name, Arguments... arguments) {
  if (const int error = function_in<int(Arguments...)>(driver, name)(arguments...); error != 0)
    throw std::runtime_error("there is no usable GPU: " + name + " gave error " + std::to_string(error));
}

void list_gpus() {
  void* const driver = load_library("libcuda.so.1", "CUDA driver");
  int count = 0;
  int version = 0;
  call_driver(driver, "cuInit", 0U);
  call_driver(driver, "cuDriverGetVersion", &version);
  call_driver(driver, "cuDeviceGetCount", &count);
  for (int index = 0; index < count; ++index) {
    int device = 0;
    std::array<char, 128> model{};
    call_driver(driver, "cuDeviceGet", &device, index);
    call_driver(driver, "cuDeviceGetName", model.data(), static_cast<int>(model.size() - 1), device);
    print_device({{"name", std::to_string(index)},
                  {"model", model.data()},
                  {"cuda", std::to_string(version)},
                  {"driver", dlsym(driver, "cuda_stand_in_control") != nullptr ? "stand-in" : "vendor's"}});
  }
}

void list_kind(std::string_view kind) {
  if (kind == "rdma") {
    list_rdma();
  } else if (kind == "fabric") {
    list_fabric();
  } else if (kind == "gpu") {
    list_gpus();
  } else {
    throw std::invalid_argument("usage: survey rdma|fabric|gpu");
  }
}

}  // namespace
}  // namespace bench::survey

int main(int argc, char** argv) {
  try {
    bench::survey::list_kind(argc == 2 ? argv[1] : "");
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
