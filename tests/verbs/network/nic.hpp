// The kinds of NIC, and how one is described.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "verbs/control.hpp"

namespace soft_verbs {

template <std::size_t Size>
using Text = std::array<char, Size>;

// Cuts what does not fit.
template <std::size_t Size>
Text<Size> to_text(std::string_view words) {
  Text<Size> text{};
  words.copy(text.data(), Size - 1);
  return text;
}

struct Profile {
  std::uint32_t vendor_id = 0;
  std::uint32_t part_id = 0;
  std::uint8_t link_layer = IBV_LINK_LAYER_INFINIBAND;
  ibv_mtu mtu = IBV_MTU_4096;
  std::uint32_t scatter_entries = 0;
  std::uint32_t inline_bytes = 0;
  std::uint32_t reads_in_flight = 0;
  std::uint32_t work_requests = 0;
  std::uint32_t message_size = 1U << 30U;
  bool windows = false;  // of type 2, and the requests that invalidate them
  bool ece = false;
  bool instant = false;
};

// A NIC has one port. It lies in shared memory, where only the network writes it.
struct Nic {
  [[nodiscard]] bool roce() const { return profile.link_layer == IBV_LINK_LAYER_ETHERNET; }
  [[nodiscard]] std::uint16_t lid() const { return roce() ? 0 : static_cast<std::uint16_t>(index + 1); }
  [[nodiscard]] std::uint64_t guid() const;  // in network order
  [[nodiscard]] std::uint32_t gid_count() const { return roce() ? 4 : 1; }
  [[nodiscard]] ibv_gid_entry gid(std::uint32_t gid_index) const;
  [[nodiscard]] bool has_address(const ibv_ah_attr& address) const;

  Profile profile;
  std::uint32_t index = 0;
  std::uint32_t subnet = 0;     // NICs of different subnets do not reach each other
  std::uint32_t ip = 0;         // in network order
  std::uint32_t interface = 1;  // the index of the network interface that its RoCE GIDs name
  Link link = Link::up;
  Text<IBV_SYSFS_NAME_MAX> name{};
  Text<16> pci{};
  Text<IBV_SYSFS_PATH_MAX> sysfs{};
};

// Numbers the NICs from `first_index`. Throws `std::invalid_argument`.
std::vector<Nic> parse_nics(const std::string& description, std::uint32_t first_index);

// Gives HEADRACE_VERBS, or its default.
std::string first_nics();

constexpr std::size_t bytes_of(ibv_mtu mtu) { return std::size_t{128} << static_cast<unsigned>(mtu); }

}  // namespace soft_verbs
