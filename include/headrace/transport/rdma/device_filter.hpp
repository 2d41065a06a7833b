#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/core/options.hpp"
#include "headrace/core/text.hpp"

namespace headrace::detail::rdma {

/// Holds the devices and ports that the user has named. With none named, it allows all.
class DeviceFilter {
 public:
  struct Entry {
    std::string device;
    /// It is empty for all the device's ports.
    std::optional<std::uint8_t> port;
  };

  /// Throws if the list is malformed.
  explicit DeviceFilter(const RdmaOptions& options) {
    std::string_view list = options.devices;
    const char* const variable = ::secure_getenv(variable_name);
    if (list.empty() && variable != nullptr) {
      list = variable;
      source_ = variable_name;
    }
    if (list.empty()) return;
    for (const std::string_view item : split_list(list)) {
      const std::vector<std::string_view> parts = split(item, ':');
      const auto port = parts.size() == 2 ? parse_number<std::uint8_t>(parts[1]) : std::nullopt;
      if (parts[0].empty() || (parts.size() > 1 && port.value_or(0) == 0))
        refuse(in_quotes(item) + ", which is neither DEVICE nor DEVICE:PORT, as in mlx5_0:1");
      entries_.push_back({std::string{parts[0]}, port});
    }
  }

  [[nodiscard]] const std::vector<Entry>& entries() const noexcept { return entries_; }
  [[nodiscard]] bool names_any() const noexcept { return !entries_.empty(); }

  /// With no port, it tells whether any of the device's is allowed.
  [[nodiscard]] bool allows(std::string_view device, std::optional<std::uint8_t> port = {}) const noexcept {
    return entries_.empty() || std::ranges::any_of(entries_, [&](const Entry& entry) {
             return entry.device == device && (!port || !entry.port || entry.port == port);
           });
  }

  /// Throws an error that says what the list names.
  [[noreturn]] void refuse(const std::string& what) const {
    throw Error{Errc::bad_option, std::string{source_} + " names " + what};
  }

 private:
  static constexpr const char* variable_name = "HEADRACE_RDMA_DEVICES";

  const char* source_ = "Options::rdma.devices";
  std::vector<Entry> entries_;
};

}  // namespace headrace::detail::rdma
