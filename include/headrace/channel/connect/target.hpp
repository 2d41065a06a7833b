#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/address.hpp"
#include "headrace/core/random.hpp"

namespace headrace::detail {

/// Holds one address of the peer, as the user named it.
struct Target {
  std::string name;
  /// A host name may have several addresses. `ConnectRace` starts on them in this order.
  struct Route {
    SocketAddress remote;
    SocketAddress local;
  };
  std::vector<Route> routes;
};

/// Holds all that the dialling end of a channel starts from.
struct Dialling {
  std::vector<Target> targets;
  /// Every connection of the channel shows this.
  Secret secret = make_secret();
  /// An engine adds these to the text of the channel's `terms`.
  std::string features{};  // NOLINT(readability-redundant-member-init): so that it may be left out
};

/// Holds each address given to `listen`, with what it resolves to.
struct ListenAddresses {
  std::vector<std::pair<Endpoint, std::vector<SocketAddress>>> resolved;
};

inline ListenAddresses resolve_listen_addresses(std::string_view addresses) {
  ListenAddresses found;
  for (const Endpoint& endpoint : parse_endpoints(addresses))
    found.resolved.emplace_back(endpoint, resolve(endpoint));
  return found;
}

/// Makes IPv6 and IPv4 take turns, so that a family that does not work delays the other only once.
inline void interleave_families(std::vector<Target::Route>& routes) {
  for (auto next = routes.begin(); next != routes.end();) {
    const int family = next->remote.family();
    ++next;
    const auto other =
        std::find_if(next, routes.end(), [&](const auto& route) { return route.remote.family() != family; });
    if (other != routes.end()) std::rotate(next, other, other + 1);
  }
}

/// Reads and resolves the addresses given to `connect`, and pairs them with the local ones.
inline std::vector<Target> resolve_targets(std::string_view addresses, std::string_view local_hosts) {
  const std::vector<Endpoint> endpoints = parse_endpoints(addresses);
  const auto locals = trim(local_hosts).empty() ? std::vector<std::string_view>{} : split_list(local_hosts);
  if (locals.size() > 1 && locals.size() != endpoints.size()) {
    throw Error{Errc::bad_option,
                "Options::local_address must name one address, or one for each that is dialled"};
  }
  std::vector<Target> targets;
  for (const Endpoint& endpoint : endpoints) {
    if (endpoint.port == 0) {
      throw Error{Errc::bad_address,
                  "cannot connect to port 0 of " + endpoint.host + "; use the listener's address()"};
    }
    std::vector<SocketAddress> sources(1);
    if (!locals.empty()) {
      const std::string_view typed = locals[locals.size() > 1 ? targets.size() : 0];
      if (typed.empty() || std::count(typed.begin(), typed.end(), ':') == 1) {
        throw Error{Errc::bad_address,
                    "Options::local_address takes a host with no port, not " + in_quotes(typed)};
      }
      sources = resolve({std::string{without_brackets(typed)}, 0});
    }
    Target& target = targets.emplace_back(Target{endpoint.text(), {}});
    for (const SocketAddress& remote : resolve(endpoint)) {
      const auto suits = [&](const SocketAddress& local) {
        return !local || local.family() == remote.family();
      };
      const auto source = std::find_if(sources.begin(), sources.end(), suits);
      if (source != sources.end()) target.routes.push_back({remote, *source});
    }
    if (target.routes.empty()) {
      throw Error{Errc::bad_address,
                  target.name + " and Options::local_address are not both IPv4 or both IPv6"};
    }
    interleave_families(target.routes);
  }
  return targets;
}

}  // namespace headrace::detail
