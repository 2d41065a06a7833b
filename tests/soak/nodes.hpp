// Each actor's node or engine.
#pragma once

#include <headrace/auth.hpp>
#include <headrace/engine.hpp>
#include <headrace/transport/shm.hpp>
#include <headrace/transport/tcp.hpp>
#include <thread>
#ifdef HEADRACE_TOOLS_DPDK
#include <headrace/transport/dpdk.hpp>
#endif

#include "soak/tape.hpp"

namespace hr = headrace;

namespace test::soak {

inline hr::Options options_of(std::size_t actor, Random& random) {
  const bool feeds = actors[actor].role == Role::worker || actors[actor].role == Role::loader;
  hr::Options options;
  options.key = hr::make_key("the key that all of the soak's nodes share");
  options.max_spin = 10us;
  options.handshake_timeout = 60s;  // the peer may be frozen, or starved
  options.cancel_grace = 5s;
  options.reconnect = actor == reconnecting_peer || actor == reconnecting_engine || feeds;
  options.wait_at_max_announcements = !feeds;
  // Every rail is then sure to be in use when it is cut.
  if (actor % 2 == 0) options.schedule.mode = hr::ScheduleMode::weighted;
  if (!actors[actor].lasting) {
    options.cancel_grace = random.pick<Millis>({0ms, 20ms, 200ms});
    options.tcp.io = random.pick({hr::TcpIo::automatic, hr::TcpIo::epoll});
    options.tcp.zero_copy = random.pick({hr::TcpZeroCopy::automatic, hr::TcpZeroCopy::always});
    if (random.one_in(2)) options.max_unread_bytes = std::size_t{64} << 10;
    if (!feeds && random.one_in(3)) options.max_announcements = 8;
    if (random.one_in(3)) options.tcp.connections = 3;
  }
  return options;
}

inline hr::AnyNode node_of(std::size_t actor, const hr::Options& options) {
  const Extra extra = actors[actor].extra;
#ifdef HEADRACE_TOOLS_DPDK
  if (extra == Extra::dpdk) return hr::Node<hr::Dpdk, hr::Tcp>{options};
  if (extra == Extra::both) return hr::Node<hr::Shm, hr::Dpdk, hr::Tcp>{options};
#endif
  if (extra == Extra::shm || extra == Extra::both) return hr::Node<hr::Shm, hr::Tcp>{options};
  return hr::Node<hr::Tcp>{options};
}

inline hr::AnyNode make_node(std::size_t actor, Random& random) {
  return node_of(actor, options_of(actor, random));
}

inline hr::AnyEngine make_engine(std::size_t actor, Random& random) {
  hr::EngineOptions engine_options;
  engine_options.threads = !actors[actor].lasting && random.one_in(3) ? 1 : 2;
  return hr::AnyEngine{[actor](const hr::Options& options) { return node_of(actor, options); },
                       options_of(actor, random), engine_options};
}

// A killed process's child holds its port until that child first runs.
template <class Listen>
auto once_port_is_free(Listen listen) {
  for (;; std::this_thread::sleep_for(20ms)) {
    try {
      return listen();
    } catch (const hr::Error& error) {
      if (error.code() != std::errc::address_in_use) throw;
    }
  }
}

}  // namespace test::soak
