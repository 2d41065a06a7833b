// The fixture for death and freeze: a node in this process, with each of its peers in a process of its own.
#pragma once

#include "support/child.hpp"
#include "support/link.hpp"

namespace test {

// A peer as it sees itself. Its channel is ready.
struct Remote {
  // Polls until the parent speaks, or kills this process.
  void serve() { parent.hear(node); }

  // Sends a window's token to the hub.
  void share(hr::Window& window);

  hr::AnyNode node;
  hr::Channel channel;
  const Line& parent;
};

// A peer as the hub sees it.
struct Peer {
  // The token that the peer shared.
  hr::WindowToken token();

  Child process;
  hr::Channel channel;
};

struct Hub {
  explicit Hub(Backend chosen);

  // Starts a process that connects to this hub and then runs `body`.
  Peer spawn(const std::function<void(Remote&)>& body);

  // Starts a peer that only polls.
  Peer spawn_idle();

  // Polls until a pattern has begun to land in `destination`.
  void poll_until_touched(hr::ConstSlice destination);

  Backend backend;
  hr::AnyNode node;
  hr::Listener listener;
};

// Blocks for the listener's next peer, but not for ever.
hr::Channel accept_from(hr::Listener& listener);

// The two halves of an exchange of a small and a large message each way, with every byte checked.
void ask_echo(hr::AnyNode& node, hr::Channel& channel);
void give_echo(hr::AnyNode& node, hr::Channel& channel);

}  // namespace test
