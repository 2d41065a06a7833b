#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "headrace/core/text.hpp"
#include "headrace/transport/rdma/device.hpp"

namespace headrace::detail::rdma {

/// Calls `visit` with each verbs device of this host.
template <class Visit>
void for_each_device(Visit visit) {
  int count = 0;
  const std::unique_ptr<ibv_device*, Deleter<&::ibv_free_device_list>> list{::ibv_get_device_list(&count)};
  for (int index = 0; list && index < count; ++index) visit(*list.get()[index]);
}

/// Holds a node's devices open.
class DeviceTable {
 public:
  /// Throws, with each device's reason, unless one is usable. Both arguments must outlive this.
  DeviceTable(Poller& poller, const RdmaOptions& options) : poller_{poller}, options_{options} {
    // Older kernels let a fork move registered pages from under the NIC, unless this precedes registration.
    if (::ibv_is_fork_initialized() == IBV_FORK_DISABLED) ::ibv_fork_init();
    std::string skipped;
    for_each_device([&](ibv_device& found) {
      const std::string name = ::ibv_get_device_name(&found);
      try {
        open_.push_back(std::make_shared<Device>(poller_, found, options_));
        open_.back()->require_active_port();
        append_item(summary_, name);
      } catch (const Error& error) {
        if (!is_open(name)) unusable_.push_back(name);
        append_item(skipped, name + " is skipped: " + error.what(), "; ");
      }
    });
    if (summary_.empty()) {
      throw Error{Errc::no_transport, skipped.empty()
                                          ? "there is no RDMA device; check `ibv_devices`, and in a "
                                            "container pass /dev/infiniband"
                                          : skipped};
    }
    if (!skipped.empty()) append_item(summary_, skipped, "; ");
  }

  [[nodiscard]] const std::string& summary() const noexcept { return summary_; }

  /// Forgets the devices that were removed, opens those that were added, and returns all that are open.
  const std::vector<std::shared_ptr<Device>>& refresh() {
    std::erase_if(open_, [](const auto& device) { return !device->is_present(); });
    for_each_device([&](ibv_device& found) {
      const std::string name = ::ibv_get_device_name(&found);
      if (is_open(name) || std::ranges::find(unusable_, name) != unusable_.end()) return;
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

  Poller& poller_;
  const RdmaOptions& options_;
  std::string summary_;
  std::vector<std::shared_ptr<Device>> open_;
  /// These could not be opened at the start, and are not tried again.
  std::vector<std::string> unusable_;
};

}  // namespace headrace::detail::rdma
