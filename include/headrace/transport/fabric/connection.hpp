#pragma once

#include <sched.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/transport/fabric/packet_queue.hpp"
#include "headrace/transport/fabric/read_initiator.hpp"

namespace headrace::detail::fabric {

static_assert(2 * packet_slots + ReadInitiator::max_reads <= Endpoint::max_operations);

enum class End : std::uint8_t { acceptor, dialler };

/// An offer and an answer each hold this, and then the endpoint's address.
struct Introduction {
  std::array<char, 32> provider{};
  /// Its length is zero if the end has no `OpenMark`.
  RemoteRange mark;
};

/// Holds all that one rail has of libfabric's, and introduces it to the peer.
class Connection {
 public:
  /// It may throw.
  Connection(const Provider& provider, std::shared_ptr<Domain> device, const RailParams& params, End end)
      : domain{std::move(device)},
        endpoint{domain, params.secret},
        receives{*domain, endpoint, tag_of(other(end), params)},
        sends{*domain, endpoint, receives, tag_of(end, params)},
        provider_{provider},
        remote_{params.remote},
        peers_tag_{tag_of(other(end), params)} {
    if (endpoint.max_size() < packet_size) {
      throw Error{Errc::no_transport, "the provider " + provider.name() + " sends no more than " +
                                          format_size(endpoint.max_size()) + ", and a packet takes 8 KiB"};
    }
    const bool same_host =
        params.local.with_port(0) == params.remote.with_port(0) || params.remote.loopback();
    if (endpoint.may_be_bypassed() && (same_host || domain->medium() == Medium::shared_memory))
      mark_.emplace(*domain, tag_of(end, params));
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  /// The endpoint goes before the memory that it uses.
  ~Connection() { endpoint.close(); }

  [[nodiscard]] std::string introduction() const {
    const Introduction own{provider_name(), mark_ ? mark_->range() : RemoteRange{}};
    return std::string{reinterpret_cast<const char*>(&own), sizeof own} + endpoint.address();
  }

  /// Takes the peer's introduction, and posts the receives. Throws to say why there can be no rail.
  void meet(const std::string& introduction) {
    const auto peer = offer_as<Introduction>(introduction.substr(0, sizeof(Introduction)));
    if (peer.provider != provider_name()) {
      const std::string_view name{peer.provider.data(),
                                  ::strnlen(peer.provider.data(), peer.provider.size())};
      throw Error{Errc::no_transport, "one end has the provider " + provider_.name() + ", and the other " +
                                          printable(name) + "; set Options::fabric.provider alike"};
    }
    const std::string address = introduction.substr(sizeof peer);
    endpoint.set_peer(provider_.uses_ip() ? on_peers_host(address) : address);
    if (peer.mark.length != 0) initiator.require_mark(peer.mark, peers_tag_);
    receives.post();
  }

  /// Polls until all packets have gone, and returns false if they did not in time. It drops all other
  /// completions, so the connection must be about to close. It may throw.
  bool finish_sends(Duration limit) {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    bool failed = false;
    const auto take = [&](const Completion& completion) {
      failed |= completion.error != 0;
      if (!failed && completion.operation->kind == Operation::Kind::send)
        sends.on_sent(completion.operation->slot);
    };
    for (sends.flush(); sends.has_in_flight() || sends.has_unsent(); sends.flush()) {
      if (failed || std::chrono::steady_clock::now() >= deadline) return false;
      if (!endpoint.poll(take)) ::sched_yield();
    }
    return !failed;
  }

  const std::shared_ptr<Domain> domain;
  Endpoint endpoint;
  ReceiveQueue receives;
  SendQueue sends;
  ReadSource source{*domain};
  ReadInitiator initiator{*domain, endpoint};

 private:
  static End other(End end) noexcept { return end == End::acceptor ? End::dialler : End::acceptor; }
  static std::uint64_t tag_of(End end, const RailParams& params) noexcept {
    return params.secret[end == End::acceptor ? 0 : 1];
  }

  [[nodiscard]] std::array<char, 32> provider_name() const {
    std::array<char, 32> name{};
    provider_.name().copy(name.data(), name.size());
    return name;
  }

  /// Only the port is the peer's to choose, so that it cannot have this end connect to another host.
  [[nodiscard]] std::string on_peers_host(const std::string& address) const {
    const SocketAddress parsed = socket_address_in(address);
    if (!parsed || parsed.port() == 0)
      throw Error{Errc::protocol_violation, "the peer's address is malformed"};
    const SocketAddress target = remote_.with_port(parsed.port());
    return {reinterpret_cast<const char*>(target.get()), target.size()};
  }

  const Provider& provider_;
  const SocketAddress remote_;
  const std::uint64_t peers_tag_;
  std::optional<OpenMark> mark_;
};

}  // namespace headrace::detail::fabric
