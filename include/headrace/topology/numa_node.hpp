#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <optional>

#include "headrace/memory/block.hpp"

namespace headrace::detail {

/// Asks the kernel about a few of a region's pages, without touching any. It gives nothing while none of them
/// is resident, and `Region::no_numa_node` if they lie on several nodes or the kernel will not say.
inline std::optional<int> sample_numa_node(const Piece& piece) noexcept {
  constexpr std::size_t samples = 8;
  const Bytes all = piece.region()->bytes();
  std::array<void*, samples> pages{piece.data};
  // An odd stride does not keep to one node of interleaved memory.
  const std::size_t stride = (all.size() / page_size() / samples | 1) * page_size();
  for (std::size_t index = 1; index < samples; ++index)
    pages[index] = all.data() + index * stride % all.size();
  std::array<int, samples> nodes{};
  if (::syscall(SYS_move_pages, 0, samples, pages.data(), nullptr, nodes.data(), 0) != 0)
    return Region::no_numa_node;
  std::optional<int> found;
  for (const int node : nodes) {
    if (node >= 0) found = !found || found == node ? node : Region::no_numa_node;
  }
  return found;
}

/// Gives the NUMA node of host memory, if it lies on one. The region keeps the answer. A raw span has none.
inline std::optional<int> numa_node_of(const Piece& piece) noexcept {
  Region* const region = piece.region();
  if (region == nullptr || region->bytes().empty()) return std::nullopt;
  std::optional<int> node = region->found_numa_node();
  if (!node) {
    node = region->memory().numa_node();
    if (!node) node = sample_numa_node(piece);
    if (node) region->set_found_numa_node(*node);
  }
  return node != Region::no_numa_node ? node : std::nullopt;
}

}  // namespace headrace::detail
