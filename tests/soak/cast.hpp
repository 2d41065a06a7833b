// Who takes part, and over which addresses.
#pragma once

#include <array>
#include <cstddef>
#include <string>

namespace test::soak {

enum class Role { peer, engine, worker, loader };

// Every node has Tcp. This is what it has besides.
enum class Extra { none, shm, dpdk, both };

struct Actor {
  const char* name;
  Role role;
  Extra extra;
  bool lasting;  // never killed, so its memory and descriptors must stay flat
};

inline constexpr std::array<Actor, 16> actors{{
    {"lasting-shm", Role::peer, Extra::shm, true},
    {"lasting-tcp", Role::peer, Extra::none, true},
    {"lasting-dpdk", Role::peer, Extra::dpdk, true},
    {"lasting-all", Role::peer, Extra::both, true},
    {"brief-shm", Role::peer, Extra::shm, false},
    {"brief-tcp", Role::peer, Extra::none, false},
    {"brief-dpdk", Role::peer, Extra::dpdk, false},
    {"lasting-loader", Role::loader, Extra::shm, true},
    {"brief-loader", Role::loader, Extra::shm, false},
    {"lasting-shm-worker", Role::worker, Extra::shm, true},
    {"lasting-tcp-worker", Role::worker, Extra::none, true},
    {"brief-shm-worker", Role::worker, Extra::shm, false},
    {"brief-tcp-worker", Role::worker, Extra::none, false},
    {"lasting-engine", Role::engine, Extra::shm, true},
    {"brief-shm-engine", Role::engine, Extra::shm, false},
    {"brief-tcp-engine", Role::engine, Extra::none, false},
}};

inline constexpr std::size_t lasting_loader = 7;
inline constexpr std::size_t reconnecting_peer = 3;
inline constexpr std::size_t reconnecting_engine = 15;
// The only channel that a reset may end: it has a lone Tcp rail, and neither end reconnects.
inline constexpr std::size_t fragile_route = 7;

// One channel at a time runs on a route. Both loaders dial a worker's.
struct Route {
  std::size_t dialler;
  std::size_t listener;
  std::size_t addresses;
  bool steady;  // nothing sets out to end its channel, so what leaks within one adds up
};

inline constexpr std::array<Route, 21> routes{{
    {3, 0, 1, true},   // Shm
    {1, 0, 2, true},   // two Tcp
    {1, 3, 1, true},   // lone Tcp that reconnects
    {2, 3, 2, true},   // Dpdk and Tcp
    {2, 1, 3, false},  // three Tcp
    {4, 0, 1, false},  // Shm
    {3, 4, 1, false},  // Shm
    {5, 1, 1, false},  // lone Tcp
    {0, 5, 2, false},  // two Tcp
    {6, 2, 2, false},  // Dpdk and Tcp
    {2, 6, 1, false},  // Dpdk and Tcp
    {4, 5, 2, false},  // two Tcp
    {lasting_loader, 9, 1, false},
    {lasting_loader, 10, 2, false},
    {lasting_loader, 11, 1, false},
    {lasting_loader, 12, 1, false},
    {0, 13, 1, true},    // Shm, from a node to an engine
    {13, 5, 2, false},   // two Tcp, from an engine to a node
    {14, 13, 1, false},  // Shm, between engines
    {13, 15, 2, false},  // two Tcp, between engines
    {15, 14, 1, false},  // lone Tcp that reconnects, between engines
}};

inline bool is_feed(std::size_t route) { return routes[route].dialler == lasting_loader; }

inline bool touches(std::size_t route, std::size_t actor) {
  return routes[route].dialler == actor || routes[route].listener == actor;
}

// Each route has loopback addresses of its own, so that a cut hits no other.
inline std::string host_of(std::size_t route, std::size_t address) {
  return "127.1." + std::to_string(route) + "." + std::to_string(address + 1);
}

inline std::string addresses_of(std::size_t route) {
  std::string list;
  for (std::size_t address = 0; address < routes[route].addresses; ++address)
    list += (address == 0 ? "" : ",") + host_of(route, address) + ":7000";
  return list;
}

inline std::string route_name(std::size_t route) {
  return std::string{actors[routes[route].dialler].name} + " to " + actors[routes[route].listener].name;
}

}  // namespace test::soak
