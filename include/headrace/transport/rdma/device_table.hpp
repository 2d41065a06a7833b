#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "headrace/core/text.hpp"
#include "headrace/transport/rdma/device.hpp"
#include "headrace/transport/rdma/device_filter.hpp"

namespace headrace::detail::rdma {

/// Calls `visit` with each verbs device of this host.
template <class Visit>
void for_each_device(Visit visit) {
  int count = 0;
  const std::unique_ptr<ibv_device*, Deleter<&::ibv_free_device_list>> list{::ibv_get_device_list(&count)};
  for (int index = 0; list && index < count; ++index) visit(*list.get()[index]);
}

/// Holds open those of the host's devices that a node may use.
class DeviceTable {
 public:
  /// Throws, with each device's reason, unless one is usable. Both arguments must outlive this.
  DeviceTable(Poller& poller, const RdmaOptions& options) : poller_{poller}, options_{options} {
    // Older kernels let a fork move registered pages from under the NIC, unless this precedes registration.
    if (::ibv_is_fork_initialized() == IBV_FORK_DISABLED) ::ibv_fork_init();
    std::string skipped;
    std::string all;
    for_each_device([&](ibv_device& found) {
      const std::string name = ::ibv_get_device_name(&found);
      append_item(all, name);
      if (!filter_.allows(name)) return;
      try {
        open_.push_back(std::make_shared<Device>(poller_, found, options_));
        open_.back()->require_active_port();
        append_item(summary_, name);
      } catch (const Error& error) {
        if (!is_open(name)) unusable_.push_back(name);
        append_item(skipped, name + " is skipped: " + error.what(), "; ");
      }
    });
    if (!all.empty()) check_filter(all);
    if (summary_.empty()) {
      throw Error{Errc::no_transport, skipped.empty()
                                          ? "there is no RDMA device; check `ibv_devices`, and in a "
                                            "container pass /dev/infiniband"
                                          : skipped};
    }
    if (!skipped.empty()) append_item(summary_, skipped, "; ");
  }

  [[nodiscard]] const std::string& summary() const noexcept { return summary_; }
  [[nodiscard]] const DeviceFilter& filter() const noexcept { return filter_; }
  [[nodiscard]] const std::vector<std::shared_ptr<Device>>& open() const noexcept { return open_; }

  /// Forgets the devices that were removed, opens those that were added, and returns all that are open.
  const std::vector<std::shared_ptr<Device>>& refresh() {
    std::erase_if(open_, [](const auto& device) { return !device->is_present(); });
    for_each_device([&](ibv_device& found) {
      const std::string name = ::ibv_get_device_name(&found);
      if (is_open(name) || is_unusable(name) || !filter_.allows(name)) return;
      try {
        open_.push_back(std::make_shared<Device>(poller_, found, options_));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is tried again for the next rail
      }
    });
    return open_;
  }

 private:
  [[nodiscard]] bool is_open(const std::string& name) const noexcept {
    return std::ranges::any_of(open_, [&](const auto& device) { return device->name() == name; });
  }

  [[nodiscard]] bool is_unusable(const std::string& name) const noexcept {
    return std::ranges::find(unusable_, name) != unusable_.end();
  }

  /// A mistyped name would otherwise cost a NIC's speed without a word.
  void check_filter(const std::string& all) const {
    for (const auto& [name, port] : filter_.entries()) {
      if (is_unusable(name)) continue;
      const auto device = std::ranges::find(open_, name, &Device::name);
      if (device == open_.end()) filter_.refuse(in_quotes(name) + ", and this host has only " + all);
      if (port > (*device)->limits().phys_port_cnt)
        filter_.refuse("port " + std::to_string(*port) + " of " + name + ", which has no such port");
    }
  }

  Poller& poller_;
  const RdmaOptions& options_;
  const DeviceFilter filter_{options_};
  std::string summary_;
  std::vector<std::shared_ptr<Device>> open_;
  /// These could not be opened at the start, and are not tried again.
  std::vector<std::string> unusable_;
};

}  // namespace headrace::detail::rdma
