// Random two-way traffic of every kind on one channel, which checks all that the contracts promise.
#pragma once

#include "sim/harness/world.hpp"

namespace test::sim {

// `mixed` makes one transfer in eight urgent.
enum class Priorities : std::uint8_t { mixed, only_bulk };

// Each check throws. The memory of a request is overwritten the moment it ends, so that a rail which reads
// it later delivers wrong bytes, and one which writes it later leaves a mark.
class Traffic {
 public:
  // The calls are spread over `length`. Unless the channel is `doomed`, every one must succeed. `scale`
  // multiplies the sizes of the larger transfers.
  Traffic(World& world, Pair& pair, Random& random, Duration length, bool doomed, std::size_t scale = 1,
          Priorities priorities = Priorities::mixed);
  Traffic(const Traffic&) = delete;
  Traffic& operator=(const Traffic&) = delete;
  ~Traffic();

  // A host makes its calls when it is polled, so the world must not run past this.
  [[nodiscard]] Instant next_call() const;
  [[nodiscard]] bool over() const;
  [[nodiscard]] std::string unfinished() const;
  void check_memory() const;

 private:
  enum class Kind : std::uint8_t { send, recv, write, read, flush, close, spare_recv };

  struct Transfer {
    std::uint64_t seed = 0;
    hr::Tag tag;
    hr::Priority priority = hr::Priority::bulk;
    Bytes source;
    Bytes destination;
    bool retired = false;  // the destination is the user's again
    hr::Window window;
  };

  struct Call {
    Kind kind;
    Instant due;
    Transfer* transfer = nullptr;
    bool ended = false;
  };

  struct End {
    std::vector<Call> calls;
    std::vector<hr::Request> requests;  // of the calls made so far
    std::uint64_t completions = 0;
    bool closing = false;
  };

  void plan(std::size_t side, Duration length);
  Transfer& add_transfer();
  bool run(std::size_t side);
  [[nodiscard]] bool may_close(std::size_t side) const;
  hr::Request make(std::size_t side, const Call& call);
  std::vector<std::span<std::byte>> cut_up(Bytes& bytes);
  void check(std::size_t side, std::size_t index, const hr::Result& result);
  void check_arrived(std::size_t side, std::size_t calls) const;

  World& world_;
  Pair& pair_;
  Random& random_;
  bool doomed_;
  std::size_t scale_;
  Priorities priorities_;
  std::array<bool, 2> closes_{};
  Bytes spare_ = Bytes(16 * kib);
  std::deque<Transfer> transfers_;
  std::array<End, 2> ends_;
  Program dialling_{*pair_.hosts[dialler], [this] { return run(dialler); }};
  Program accepting_{*pair_.hosts[acceptor], [this] { return run(acceptor); }};
};

}  // namespace test::sim
