// A peer's host is a node or an engine. This is all in which the traffic tells them apart.
#pragma once

#include <concepts>
#include <thread>
#include <utility>

#include "soak/nodes.hpp"

namespace test::soak {

template <class Host>
inline constexpr bool is_engine = std::same_as<Host, hr::AnyEngine>;

template <class Host>
using ListenerOf = decltype(std::declval<Host&>().listen(""));
template <class Host>
using ChannelOf = decltype(std::declval<Host&>().connect(""));
template <class Host>
using WindowOf = decltype(std::declval<Host&>().expose(hr::Slice{}));
template <class Host>
using RequestOf = decltype(std::declval<ChannelOf<Host>&>().flush());

template <class Host>
Host make_host(std::size_t actor, Random& random) {
  if constexpr (is_engine<Host>) {
    return make_engine(actor, random);
  } else {
    return make_node(actor, random);
  }
}

inline bool has_ended(hr::Request& request) { return request.test(); }
inline bool has_ended(const hr::EngineRequest& request) { return request.done(); }

// Lets transfers move for up to this long. True if it returned early, because something happened.
inline bool progress(hr::AnyNode& node, Clock::duration time) { return node.poll(time); }

inline bool progress(hr::AnyEngine& /*engine*/, Clock::duration time) {
  std::this_thread::sleep_for(time);
  return false;
}

}  // namespace test::soak
