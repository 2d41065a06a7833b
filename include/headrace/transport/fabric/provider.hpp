#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/address.hpp"
#include "headrace/core/options.hpp"
#include "headrace/core/text.hpp"
#include "headrace/memory/device.hpp"
#include "headrace/seam/nic.hpp"
#include "headrace/transport/fabric/library.hpp"

namespace headrace::detail::fabric {

/// Says what moves a provider's payload.
enum class Medium : std::uint8_t {
  /// A NIC does, so memory is pinned, and registering it is slow.
  nic,
  /// The kernel's sockets do, with a copy at each end.
  sockets,
  /// The reader copies it from the other process.
  shared_memory,
};

/// The one provider that a node uses, and its devices.
class Provider {
 public:
  /// Throws if the host has none that suits.
  explicit Provider(const Options& options) {
    const std::string& wanted = options.fabric.provider;
    std::string tried;
    for (const std::string& name :
         wanted.empty() ? std::vector<std::string>{"efa-direct", "efa", "tcp"} : std::vector{wanted}) {
      if (choose(name, options.gpu.direct_rdma)) {
        list_devices(options.fabric.devices);
        return;
      }
      append_item(tried, in_quotes(name), " or ");
    }
    throw Error{Errc::no_transport,
                library_.name() + " has no provider " + tried +
                    " here with reliable datagrams and remote reads; see `fi_info -t FI_EP_RDM`"};
  }

  [[nodiscard]] const Library& library() const noexcept { return library_; }
  /// Two ends can talk only if they agree on this.
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] Medium medium() const noexcept { return medium_; }
  /// Tells whether an endpoint's address is one of the host's IP addresses, which then picks the device.
  [[nodiscard]] bool uses_ip() const noexcept { return uses_ip_; }
  /// It is empty if the provider `uses_ip`.
  [[nodiscard]] const std::vector<Nic>& devices() const noexcept { return devices_; }

  [[nodiscard]] std::string summary() const {
    std::string text = library_.name() + ", provider " + name_;
    if (medium_ == Medium::nic) {
      for (const Nic& device : devices_) append_item(text, device.name);
    }
    return text;
  }

  /// Describes one of `devices`. It may throw.
  [[nodiscard]] Info find_device(const std::string& device) const {
    const Info found = query(nullptr);
    for (const fi_info* entry = found.get(); entry != nullptr; entry = entry->next) {
      if (name_of(*entry) == name_ && entry->domain_attr->name == device) return copy(entry);
    }
    throw Error{Errc::no_transport, "the device " + device + " has gone"};
  }

  /// Describes the device that has this address, which its endpoints then bind to. It may throw.
  [[nodiscard]] Info find_address(const SocketAddress& local) const {
    const Info found = query(local.host().c_str());
    for (const fi_info* entry = found.get(); entry != nullptr; entry = entry->next) {
      if (name_of(*entry) == name_ && entry->src_addr != nullptr &&
          SocketAddress{static_cast<const sockaddr*>(entry->src_addr)}.with_port(0) == local.with_port(0)) {
        return copy(entry);
      }
    }
    throw Error{Errc::no_transport,
                "the provider " + name_ + " has no device with the address " + local.host()};
  }

 private:
  /// The `efa` provider has two fabrics, which cannot talk to each other.
  static std::string name_of(const fi_info& info) {
    const std::string_view fabric = info.fabric_attr->name != nullptr ? info.fabric_attr->name : "";
    return fabric == "efa-direct" ? "efa-direct" : info.fabric_attr->prov_name;
  }

  static bool pins(const fi_info& info) noexcept {
    return (info.domain_attr->mr_mode & (FI_MR_LOCAL | FI_MR_ALLOCATED)) != 0;
  }

  [[nodiscard]] Info copy(const fi_info* info) const {
    Info made{library_.copy_info(info), library_.free_info};
    if (!made) throw std::bad_alloc{};
    return made;
  }

  /// Offers every mode that this transport obeys, and asks for no order at all.
  [[nodiscard]] Info query(const char* local_host) const {
    const Info hints = copy(nullptr);
    hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_REMOTE_READ | gpu_capability_;
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | cq_data_mode_;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR | FI_MR_HMEM;
    // A registration is closed by whichever thread drops its buffer.
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = ::strdup(requested_.c_str());
    if (hints->fabric_attr->prov_name == nullptr) throw std::bad_alloc{};

    const SignalGuard guard;
    fi_info* found = nullptr;
    const int status = library_.get_info(library_.api(), local_host, nullptr,
                                         local_host != nullptr ? FI_SOURCE : 0, hints.get(), &found);
    if (status != -FI_ENODATA) library_.check(status, "cannot list libfabric's providers");
    return {status == 0 ? found : nullptr, library_.free_info};
  }

  /// Prefers the provider itself to the same under a layer, such as "tcp;ofi_rxm".
  static const fi_info* best_entry(const fi_info* list, const std::string& name) {
    const fi_info* layered = nullptr;
    for (const fi_info* entry = list; entry != nullptr; entry = entry->next) {
      if (name_of(*entry) == name) return entry;
      if (layered == nullptr && name_of(*entry).starts_with(name + ";")) layered = entry;
    }
    return layered;
  }

  bool choose(const std::string& name, bool gpu_allowed) {
    requested_ = name == "efa-direct" ? "efa" : name;
    // On older devices `efa-direct` has no RMA without this mode, which concerns only completion data.
    cq_data_mode_ = name == "efa-direct" ? FI_RX_CQ_DATA : 0;
    gpu_capability_ = FI_HMEM;
    if (gpu_allowed && find_device_runtime() != nullptr && take(name) && medium_ == Medium::nic) return true;
    gpu_capability_ = 0;
    return take(name);
  }

  bool take(const std::string& name) {
    const Info found = query(nullptr);
    const fi_info* const entry = best_entry(found.get(), name);
    if (entry == nullptr) return false;
    name_ = name_of(*entry);
    medium_ = name_ == "shm" ? Medium::shared_memory : pins(*entry) ? Medium::nic : Medium::sockets;
    const std::uint32_t format = entry->addr_format;
    uses_ip_ = format == FI_SOCKADDR || format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6;
    return true;
  }

  static Nic nic_of(const fi_info& info) {
    Nic nic;
    nic.name = info.domain_attr->name;
    if (info.nic == nullptr) return nic;
    if (const fi_bus_attr* const bus = info.nic->bus_attr; bus != nullptr && bus->bus_type == FI_BUS_PCI) {
      const fi_pci_attr& pci = bus->attr.pci;
      std::array<char, 16> address{};
      static_cast<void>(std::snprintf(address.data(), address.size(), "%04x:%02x:%02x.%x", pci.domain_id,
                                      pci.bus_id, pci.device_id, pci.function_id));
      nic.sysfs_path = std::string{"/sys/bus/pci/devices/"} + address.data();
    }
    if (info.nic->link_attr != nullptr)
      nic.link.gbits = static_cast<std::uint32_t>(info.nic->link_attr->speed / 1'000'000'000);
    return nic;
  }

  void list_devices(const std::string& list) {
    if (uses_ip_ && list.empty()) return;
    if (uses_ip_) {
      throw Error{Errc::bad_option, "Options::fabric.devices does not apply to the provider " + name_ +
                                        ", where the dialled address picks the device"};
    }
    std::string all;
    const Info found = query(nullptr);
    for (const fi_info* entry = found.get(); entry != nullptr; entry = entry->next) {
      if (name_of(*entry) != name_ || has_device(entry->domain_attr->name)) continue;
      devices_.push_back(nic_of(*entry));
      append_item(all, devices_.back().name);
    }
    if (list.empty()) return;
    for (const std::string_view wanted : split_list(list)) {
      const auto named = std::ranges::find(devices_, wanted, &Nic::name);
      if (named == devices_.end()) {
        throw Error{Errc::bad_option, "Options::fabric.devices names " + in_quotes(wanted) +
                                          ", and the provider " + name_ + " has only " + all};
      }
      named->named = true;
    }
    std::erase_if(devices_, [](const Nic& nic) { return !nic.named; });
  }

  [[nodiscard]] bool has_device(std::string_view device) const {
    return std::ranges::find(devices_, device, &Nic::name) != devices_.end();
  }

  Library library_;
  /// This is the name that libfabric is asked for.
  std::string requested_;
  std::uint64_t cq_data_mode_ = 0;
  std::uint64_t gpu_capability_ = 0;
  std::string name_;
  Medium medium_ = Medium::sockets;
  bool uses_ip_ = false;
  std::vector<Nic> devices_;
};

}  // namespace headrace::detail::fabric
