#include "verbs/network/nic.hpp"

#include <arpa/inet.h>
#include <endian.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <stdexcept>

namespace soft_verbs {
namespace {

constexpr Profile mlx5{.vendor_id = 0x02c9,
                       .part_id = 4129,
                       .scatter_entries = 30,
                       .inline_bytes = 828,
                       .reads_in_flight = 16,
                       .work_requests = 32768,
                       .windows = true,
                       .ece = true};

constexpr Profile bnxt_re{.vendor_id = 0x14e4,
                          .part_id = 0x1750,
                          .link_layer = IBV_LINK_LAYER_ETHERNET,
                          .mtu = IBV_MTU_1024,
                          .scatter_entries = 6,
                          .inline_bytes = 96,
                          .reads_in_flight = 126,
                          .work_requests = 65407};

Profile profile_named(const std::string& name) {
  if (name == "no_windows") return bnxt_re;
  Profile profile = mlx5;
  if (name == "mlx5_roce") {
    profile.link_layer = IBV_LINK_LAYER_ETHERNET;
  } else if (name == "instant") {
    profile.instant = true;
  } else if (name != "mlx5") {
    throw std::invalid_argument{"there is no profile '" + name +
                                "'; there are mlx5, mlx5_roce, no_windows, mixed and instant"};
  }
  return profile;
}

ibv_mtu mtu_of(const std::string& bytes) {
  for (const ibv_mtu mtu : {IBV_MTU_256, IBV_MTU_512, IBV_MTU_1024, IBV_MTU_2048, IBV_MTU_4096}) {
    if (std::to_string(bytes_of(mtu)) == bytes) return mtu;
  }
  throw std::invalid_argument{"an MTU is a power of two from 256 to 4096, not '" + bytes + "'"};
}

std::uint32_t number_of(const std::string& value) {
  if (value.empty() || value.size() > 9 || value.find_first_not_of("0123456789") != std::string::npos)
    throw std::invalid_argument{"'" + value + "' is not a number under a billion"};
  return static_cast<std::uint32_t>(std::stoul(value));
}

void apply_setting(Nic& nic, const std::string& setting) {
  const std::size_t equals = setting.find('=');
  const std::string key = setting.substr(0, equals);
  const std::string value = equals != std::string::npos ? setting.substr(equals + 1) : "";
  if (key == "name") {
    nic.name = to_text<sizeof nic.name>(value);
  } else if (key == "pci") {
    nic.pci = to_text<sizeof nic.pci>(value);
  } else if (key == "sysfs") {
    nic.sysfs = to_text<sizeof nic.sysfs>(value);
  } else if (key == "ip") {
    if (::inet_pton(AF_INET, value.c_str(), &nic.ip) != 1)
      throw std::invalid_argument{"'" + value + "' is not an IPv4 address"};
  } else if (key == "interface") {
    nic.interface = number_of(value);
  } else if (key == "subnet") {
    nic.subnet = number_of(value);
  } else if (key == "mtu") {
    nic.profile.mtu = mtu_of(value);
  } else if (key == "message_size") {
    nic.profile.message_size = number_of(value);
  } else if (key == "windows") {
    nic.profile.windows = number_of(value) != 0;
  } else {
    throw std::invalid_argument{"a NIC has no setting '" + key + "'"};
  }
}

Nic parse_nic(const std::string& description, std::uint32_t index, std::size_t position) {
  constexpr std::uint32_t benchmarking_network = 0xc6120000;  // 198.18.0.0/15, of RFC 2544
  std::istringstream settings{description};
  std::string setting;
  std::getline(settings, setting, ',');
  Nic nic{.profile = profile_named(setting), .index = index, .ip = htonl(benchmarking_network + index + 1)};
  const std::string driver = nic.profile.vendor_id == mlx5.vendor_id ? "mlx5_" : "bnxt_re";
  nic.name = to_text<sizeof nic.name>(driver + std::to_string(position));
  static_cast<void>(std::snprintf(nic.pci.data(), nic.pci.size(), "0000:%02x:00.0",
                                  static_cast<unsigned>(0xc0 + position % 64)));
  while (std::getline(settings, setting, ',')) apply_setting(nic, setting);
  return nic;
}

}  // namespace

std::uint64_t Nic::guid() const { return htobe64(0x0200'0000'0000'0001 + index); }

// On RoCE the table is Linux's: the link-local address and then the IPv4 one, each for version 1 and 2.
ibv_gid_entry Nic::gid(std::uint32_t gid_index) const {
  ibv_gid_entry entry{
      .gid = {}, .gid_index = gid_index, .port_num = 1, .gid_type = IBV_GID_TYPE_IB, .ndev_ifindex = 0};
  if (gid_index < 2) {
    entry.gid.global = {htobe64(0xfe80'0000'0000'0000), guid()};
  } else {
    entry.gid.global = {0, htobe64(0xffff'0000'0000 | ntohl(ip))};
  }
  if (roce()) {
    entry.gid_type = gid_index % 2 == 0 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
    entry.ndev_ifindex = interface;
  }
  return entry;
}

bool Nic::has_address(const ibv_ah_attr& address) const {
  if (address.dlid != lid() && !roce()) return false;
  if (address.is_global == 0) return !roce();
  for (std::uint32_t gid_index = 0; gid_index < gid_count(); ++gid_index) {
    const ibv_gid own = gid(gid_index).gid;
    if (std::memcmp(own.raw, address.grh.dgid.raw, sizeof own.raw) == 0) return true;
  }
  return false;
}

std::vector<Nic> parse_nics(const std::string& description, std::uint32_t first_index) {
  std::vector<Nic> nics;
  std::istringstream words{description == "mixed" ? "mlx5_roce no_windows" : description};
  for (std::string word; words >> word;) {
    nics.push_back(parse_nic(word, first_index + static_cast<std::uint32_t>(nics.size()), nics.size()));
    if (nics.back().profile.instant != nics.front().profile.instant)
      throw std::invalid_argument{"an instant NIC cannot be beside one of another profile"};
  }
  if (nics.empty()) throw std::invalid_argument{"the description names no NIC"};
  return nics;
}

std::string first_nics() {
  const char* const description = secure_getenv("HEADRACE_VERBS");
  return description != nullptr ? description : "mlx5";
}

}  // namespace soft_verbs
