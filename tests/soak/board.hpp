// What all the processes share, in memory that outlives any of them. Nothing here goes through the library.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "soak/cast.hpp"
#include "support/time.hpp"

namespace test::soak {

using Count = std::atomic<std::uint64_t>;

enum class Fault {
  kill,
  freeze,
  short_hole,
  long_hole,
  overlap,
  small_mtu,
  reset,
  reset_all,
  sever,
  fork,
  drop,
  abort,
  batch_throws,
  batch_sticks,
  batch_crashes,
  cancel
};
inline constexpr std::array fault_names{"kill and restart",
                                        "freeze and thaw",
                                        "short black hole",
                                        "long black hole",
                                        "overlapping black holes",
                                        "large packets dropped",
                                        "one address reset",
                                        "every connection reset",
                                        "cut for longer than host_timeout",
                                        "fork",
                                        "channel dropped",
                                        "aborting cancel",
                                        "batch that throws",
                                        "batch that sticks",
                                        "batch that kills its worker",
                                        "harmless cancel"};

// A deliberate error, to show that a check can fail.
enum class Sabotage {
  none,
  byte,
  loss,
  repeat,
  death,
  hang,
  memory,
  descriptors,
  batch_byte,
  batch_loss,
  notice
};
inline constexpr std::array<std::string_view, 11> sabotage_names{
    "none",   "byte",        "loss",       "repeat",     "death", "hang",
    "memory", "descriptors", "batch-byte", "batch-loss", "notice"};

inline constexpr std::array<std::string_view, 3> transport_names{"shm", "tcp", "dpdk"};

enum class Phase { running, closing, over };

struct RouteBoard {
  Count progress;
  Count generation;  // counts the channels that have been dialled
  Count cuts;        // odd during one
  // What explains a channel's end: a fatal fault under way, one that is over, or a cancel at either end.
  Count doomed;
  Count excused;  // up to this generation
  std::array<Count, 2> cancelling;
  std::atomic<bool> closed;

  // It differs from `cuts` during a cut, and for good once another has begun.
  [[nodiscard]] std::uint64_t cuts_over() const { return cuts & ~std::uint64_t{1}; }

  void excuse(std::uint64_t up_to) {
    for (std::uint64_t old = excused; old < up_to && !excused.compare_exchange_weak(old, up_to);) {
    }
  }

  // `excused` is read last, since it is set before the others are cleared.
  [[nodiscard]] bool explains(std::uint64_t ended) const {
    return doomed != 0 || cancelling[0] == ended || cancelling[1] == ended || excused >= ended;
  }
};

struct ActorBoard {
  Count progress;
  Count forks_due;
  Count heap;
  std::atomic<bool> listening;
  std::atomic<bool> crashing;  // a worker waits to be killed, as by the batch that it is making
  // A loader's batches so far, and its place after an even and an odd number, since a kill may tear one.
  Count taken;
  std::array<std::uint64_t, 2> next_numbers;
  std::array<std::array<char, 512>, 2> states;
};

struct Board {
  std::uint64_t seed = 0;
  Sabotage sabotage = Sabotage::none;
  std::atomic<Phase> phase;
  std::atomic<std::int64_t> cpu_credit;  // nanoseconds
  Count messages, reads, writes, lists, bytes, batches, lent_batches, batch_bytes, channels, closes,
      failovers;
  std::array<Count, transport_names.size()> transport_bytes;
  std::array<Count, fault_names.size()> faults;
  std::array<RouteBoard, routes.size()> route;
  std::array<ActorBoard, actors.size()> actor;
  std::atomic<bool> failed;
  std::array<char, 2048> cause;  // the first one

  void count(Fault fault) { ++faults[static_cast<std::size_t>(fault)]; }

  void fail(const std::string& why) {
    if (!failed.exchange(true)) why.copy(cause.data(), cause.size() - 1);
  }
};

// Set once, before the first fork.
inline Board* board = nullptr;

// A check has failed.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Only once traffic is flowing, so that the check is seen to pass first.
inline bool sabotaged(Sabotage kind) { return board->sabotage == kind && board->messages > 1000; }

}  // namespace test::soak
