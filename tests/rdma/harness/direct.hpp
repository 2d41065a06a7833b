// What the cases of direct exposures share.
#pragma once

#include <numeric>
#include <random>

#include "support/hub.hpp"

namespace test {

inline constexpr hr::Access both_ways = hr::Access::read_write;
inline constexpr hr::Exposure by_nic = hr::Exposure::direct;

// Waits as an initiator does whose peer never polls.
inline std::error_code finish_alone(hr::Request request) { return request.wait(patience()).error; }

// Pairs the blocks of two buffers of this size, each with the one at the same place, in a shuffled order.
inline hr::PieceList shuffled_list(hr::Slice local, std::size_t block_size) {
  std::vector<int> blocks(local.size() / block_size);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937_64{block_size});
  return hr::PieceList::blocks(local, blocks, blocks, block_size);
}

inline Backend with_grace(Millis grace) {
  Backend chosen = backend();
  chosen.options.cancel_grace = grace;
  return chosen;
}

inline std::string why_not_direct(const hr::Channel& channel) {
  return fallback_about(channel.stats(), "direct").value_or("");
}

}  // namespace test
