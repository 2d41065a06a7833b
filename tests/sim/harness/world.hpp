// Real nodes and channels on simulated rails, in virtual time. Only the set-up sockets are real.
#pragma once

#include <functional>
#include <list>

#include "sim/harness/transport.hpp"
#include "support/expect.hpp"
#include "support/socket.hpp"

namespace test::sim {

enum class Transports : std::uint8_t { cpu, offload_and_cpu };

struct Host {
  // Goes up whenever a request ends. Asking the request itself would poll the node.
  [[nodiscard]] std::uint64_t completions() const { return hr::detail::Internals::of(node)->completions(); }

  Machine machine;
  hr::AnyNode node;
  Transports transports = Transports::cpu;
  Instant away_until;
  Duration poll_interval{};
  // The user's code, run after each poll. Each tells whether it did anything.
  std::list<std::function<bool()>> programs;
};

// Keeps a program running on a host.
class Program {
 public:
  Program(Host& host, std::function<bool()> code)
      : host_{host}, place_{host.programs.insert(host.programs.end(), std::move(code))} {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { host_.programs.erase(place_); }

 private:
  Host& host_;
  std::list<std::function<bool()>>::iterator place_;
};

// The two ends of a channel.
struct Pair {
  [[nodiscard]] hr::RailStats rail(std::size_t index, std::size_t side = dialler) const {
    return ends.at(side).stats().rails.at(index);
  }

  // At both ends.
  [[nodiscard]] bool in_service(std::size_t index) const;
  [[nodiscard]] std::uint64_t failovers() const;

  void reset_sockets() const;

  std::array<Host*, 2> hosts{};
  std::vector<Cable*> cables;  // in the order of the rails
  hr::Listener listener;
  std::optional<Socket> closed_port;
  std::array<hr::Channel, 2> ends;
};

// What the last address or cable is like when the channel is dialled.
enum class LastRail : std::uint8_t { sound, refuses, silent };

class World {
 public:
  using Cables = std::vector<CableSpec>;

  explicit World(std::uint64_t seed = 1);

  [[nodiscard]] Instant now() const { return now_; }

  Host& add_host(hr::Options options = {}, Transports transports = Transports::cpu,
                 std::vector<hr::detail::Nic> nics = {});

  // Opens a channel with a rail on each cable. With two transports, each address takes two cables.
  Pair& connect(Host& from, Host& to, const Cables& cables, LastRail last = LastRail::sound);

  // The same, between two new hosts.
  Pair& connect(const Cables& cables, const hr::Options& options = {},
                Transports transports = Transports::cpu);

  void run_for(Duration length);
  // False if `limit` passes first.
  bool run_until(const std::function<bool()>& done, Duration limit);

  Network network;

 private:
  bool take_turn(Host& host);
  void settle();
  void advance(Instant limit);
  [[nodiscard]] Instant next_turn(const Host& host) const;
  Wire* next_wire();
  void shake_hands(Pair& pair);
  // Gives the kernel real time to deliver what was written to a set-up socket.
  bool await_sockets();

  Instant now_{1h};
  unsigned turns_at_once_ = 0;
  std::string subnet_;
  int addresses_ = 0;
  std::deque<Host> hosts_;
  std::deque<Pair> pairs_;
};

}  // namespace test::sim
