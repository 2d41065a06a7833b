#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace headrace::detail {

/// Says how well a NIC serves a piece of memory, compared with the node's other NICs.
enum class NicCost : std::uint8_t {
  nearest,
  /// It is on the same socket, but another is nearer.
  near,
  /// It is on another socket, or is much slower than the others.
  far,
  /// It is too far from a GPU to reach its memory.
  staged,
};

/// Holds a cost for each of a node's NICs, by index. The bits go on the wire. Zero makes all NICs alike.
struct NicCosts {
  std::uint64_t bits = 0;

  [[nodiscard]] NicCost of(std::size_t nic) const noexcept {
    return static_cast<NicCost>(bits >> 2 * nic & 3);
  }

  void set(std::size_t nic, NicCost cost) noexcept {
    bits = (bits & ~(std::uint64_t{3} << 2 * nic)) | static_cast<std::uint64_t>(cost) << 2 * nic;
  }

  friend bool operator==(const NicCosts&, const NicCosts&) = default;
};

/// Names the NICs at the two ends of a rail, each by its index in its node's list.
struct NicPair {
  std::uint8_t own = 0;
  std::uint8_t peers = 0;

  friend bool operator==(const NicPair&, const NicPair&) = default;
};

/// Says where a transfer's memory lies at both ends.
struct Affinity {
  /// Staging at one end is worse than crossing sockets at both.
  static constexpr unsigned staging_cost = 8;

  NicCosts own;
  NicCosts peers;

  /// The lower, the better.
  [[nodiscard]] unsigned cost(NicPair nics) const noexcept {
    constexpr std::array<unsigned, 4> weights{0, 1, 2, staging_cost};
    return weights[static_cast<std::size_t>(own.of(nics.own))] +
           weights[static_cast<std::size_t>(peers.of(nics.peers))];
  }

  friend bool operator==(const Affinity&, const Affinity&) = default;
};

}  // namespace headrace::detail
