#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/channel/wire/control.hpp"
#include "headrace/core/text.hpp"
#include "headrace/topology/pairing.hpp"

// An end lists its NICs in its `terms`, with an item for each transport: "+nics=rdma/KIND.SUBNET.GBITS/...".
namespace headrace::detail {

inline void append_nic_items(std::string& text, NicList nics) {
  std::string_view transport;
  for (const ListedNic& nic : nics) {
    if (nic.transport != transport) append_item(text, std::string{feature::nics} + nic.transport);
    transport = nic.transport;
    text.append("/").append(std::to_string(static_cast<unsigned>(nic.link.kind)));
    text.append(".").append(std::to_string(nic.link.subnet));
    text.append(".").append(std::to_string(nic.link.gbits));
  }
}

/// Takes what follows `feature::nics`. A later release may add fields, or list more NICs. A field that is
/// missing or malformed counts as zero, since the NICs after it must keep their indices.
inline void take_nic_item(std::string_view item, std::vector<ListedNic>& nics) {
  const std::vector<std::string_view> parts = split(item, '/');
  for (std::size_t index = 1; index < parts.size() && nics.size() < max_nics; ++index) {
    std::vector<std::string_view> fields = split(parts[index], '.');
    fields.resize(3);
    nics.push_back({std::string{parts.front()},
                    {LinkKind{parse_number<std::uint8_t>(fields[0]).value_or(0)},
                     parse_number<std::uint32_t>(fields[1]).value_or(0),
                     parse_number<std::uint32_t>(fields[2]).value_or(0)}});
  }
}

/// Puts a pair in the word of a control message: the sender's NIC in the low byte, and then the receiver's.
constexpr std::uint64_t word_of(NicPair nics) noexcept { return nics.own | std::uint64_t{nics.peers} << 8; }

/// Reads such a word at the receiver. It gives nothing unless the NICs exist, and may reach each other.
inline std::optional<NicPair> nic_pair_in(std::uint64_t word, NicList own, NicList peers) noexcept {
  const std::uint64_t own_index = word >> 8;
  const std::uint64_t peers_index = word & 0xff;
  if (own_index >= own.size() || peers_index >= peers.size() ||
      !may_reach(own[own_index], peers[peers_index]))
    return std::nullopt;
  return NicPair{static_cast<std::uint8_t>(own_index), static_cast<std::uint8_t>(peers_index)};
}

}  // namespace headrace::detail
