#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/schedule/nic_costs.hpp"
#include "headrace/seam/nic.hpp"

// This file decides which NICs of two nodes get a rail between them. It does no I/O.
namespace headrace::detail {

/// Holds what the peer is told of a NIC. A node lists its NICs in the order of their PCI addresses.
struct ListedNic {
  std::string transport;
  NicLink link;
};

using NicList = std::span<const ListedNic>;

inline bool may_reach(const ListedNic& one, const ListedNic& other) noexcept {
  return one.transport == other.transport && one.link.kind == other.link.kind;
}

/// Gives each NIC at least one rail, if the other end has any of its kind. Like hosts pair their NICs in
/// order, so that each rail stays on one leaf switch of a rail-optimised network. A shared subnet comes
/// first, and then a shared speed. Where one end has more NICs, they share those of the other evenly.
class NicPairing {
 public:
  NicPairing(NicList own, NicList peers) : own_{own}, peers_{peers} {
    for (const bool same_subnet : {true, false}) {
      pair_in_order({same_subnet, true});
      pair_in_order({same_subnet, false});
      share({same_subnet, false});
    }
  }

  [[nodiscard]] const std::vector<NicPair>& pairs() const noexcept { return pairs_; }

 private:
  struct Likeness {
    bool same_subnet = false;
    bool same_speed = false;

    [[nodiscard]] bool holds(const ListedNic& one, const ListedNic& other) const noexcept {
      return may_reach(one, other) && (!same_subnet || one.link.subnet == other.link.subnet) &&
             (!same_speed || one.link.gbits == other.link.gbits);
    }
  };

  struct End {
    NicList nics;
    std::vector<unsigned> rails = std::vector<unsigned>(nics.size());

    /// Gives the first of the NICs like `other` that have the fewest rails.
    [[nodiscard]] std::optional<std::size_t> least_used(const ListedNic& other, Likeness likeness) const {
      std::optional<std::size_t> best;
      for (std::size_t index = 0; index < nics.size(); ++index) {
        if (likeness.holds(nics[index], other) && (!best || rails[index] < rails[*best])) best = index;
      }
      return best;
    }
  };

  void add(std::size_t own, std::size_t peers) {
    ++own_.rails[own];
    ++peers_.rails[peers];
    pairs_.push_back({static_cast<std::uint8_t>(own), static_cast<std::uint8_t>(peers)});
  }

  void pair_in_order(Likeness likeness) {
    for (std::size_t own = 0; own < own_.nics.size(); ++own) {
      const auto peers = peers_.least_used(own_.nics[own], likeness);
      if (own_.rails[own] == 0 && peers && peers_.rails[*peers] == 0) add(own, *peers);
    }
  }

  void share(Likeness likeness) {
    for (std::size_t own = 0; own < own_.nics.size(); ++own) {
      const auto peers = peers_.least_used(own_.nics[own], likeness);
      if (own_.rails[own] == 0 && peers) add(own, *peers);
    }
    for (std::size_t peers = 0; peers < peers_.nics.size(); ++peers) {
      const auto own = own_.least_used(peers_.nics[peers], likeness);
      if (peers_.rails[peers] == 0 && own) add(*own, peers);
    }
  }

  End own_;
  End peers_;
  std::vector<NicPair> pairs_;
};

/// Gives the pairs that would carry a transfer with staging at fewer ends than a rail of `present_cost` does.
/// Between GPUs of different positions in their hosts, no pair of `NicPairing` is near both.
inline std::vector<NicPair> crossing_pairs(NicList own, NicList peers, const Affinity& affinity,
                                           unsigned present_cost) {
  std::vector<NicPair> best;
  const unsigned bound = present_cost / Affinity::staging_cost * Affinity::staging_cost;
  unsigned least = bound;
  for (std::size_t from = 0; from < own.size(); ++from) {
    for (std::size_t to = 0; to < peers.size(); ++to) {
      const NicPair pair{static_cast<std::uint8_t>(from), static_cast<std::uint8_t>(to)};
      const unsigned cost = affinity.cost(pair);
      if (cost >= bound || cost > least || !may_reach(own[from], peers[to])) continue;
      if (cost < least) best.clear();
      least = cost;
      const auto shares_nic = [&](NicPair other) {
        return other.own == pair.own || other.peers == pair.peers;
      };
      if (std::ranges::none_of(best, shares_nic)) best.push_back(pair);
    }
  }
  return best;
}

}  // namespace headrace::detail
