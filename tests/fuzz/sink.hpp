#pragma once

#include <deque>
#include <headrace/seam/rail.hpp>

#include "fuzz/target.hpp"

namespace fuzz {

// The payload of an honest peer.
inline constexpr std::byte filler{0xab};

inline bool is_filled(in::ConstBytes bytes) {
  // Unlike a loop, this is not slowed by the fuzzer's tracing of comparisons.
  return bytes.empty() ||
         (bytes[0] == filler && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

// Holds a rail to the seam's rules. Memory is freed the moment that the rail says it is done with it.
struct CheckingSink {
  static constexpr std::size_t max_claim = 64 * in::kib;

  struct Claim {
    Block first;
    Block second;
    in::Segments memory;
  };

  void on_up() { up = true; }
  void on_down(in::Failure why) {
    require(!failure && why && !why.reason.empty(), "a rail goes down once, with a reason");
    failure = std::move(why);
  }
  bool on_frame(in::FrameHeader /*head*/, in::ConstBytes body) {
    require(!failure, "a rail that is down delivers nothing");
    touch(body);
    garbled |= !is_filled(body);
    return !paused;
  }
  in::ChunkTarget claim(in::ChunkHeader /*place*/, std::size_t length) {
    require(!failure, "a rail that is down claims nothing");
    if (paused || length == 0 || length > max_claim) return {};
    Claim& made = claims.emplace_back(Claim{Block(length / 2), Block(length - length / 2), {}});
    for (Block* const part : {&made.first, &made.second}) made.memory.append({part->data(), part->size()});
    return {made.memory, 0};
  }
  void on_placed() {
    require(!claims.empty(), "only a claimed chunk is placed");
    garbled |= !is_filled(claims.front().first) || !is_filled(claims.front().second);
    claims.pop_front();
  }
  void on_released() {
    require(!sources.empty(), "only a posted chunk is released");
    sources.pop_front();
  }
  static void on_answer_ready() {}
  static void on_writable() {}
  static bool expects_chunks() { return true; }
  static bool expects_next_chunk() { return false; }
  static bool peer_has_polled() { return true; }
  static bool can_replace_rail() { return false; }

  std::deque<Claim> claims;
  std::deque<Block> sources;
  in::Failure failure;
  bool up = false;
  bool paused = false;
  bool garbled = false;
};

}  // namespace fuzz
