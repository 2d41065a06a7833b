#pragma once

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/impl/channel_impl.hpp"

namespace headrace::detail {

/// Implements a listener. It owns the listening sockets, the connections that have yet to say who they are,
/// and the channels that have yet to be accepted.
class ListenerImpl {
 public:
  ListenerImpl(NodeImpl& node, const ListenAddresses& addresses) : node_{node} {
    for (const auto& [endpoint, found] : addresses.resolved) {
      for (const SocketAddress& address : found) {
        if (address.loopback() || node.options.key || node.options.trust_network) continue;
        throw Error{Errc::untrusted_network, "refusing to listen on " + endpoint.text() +
                                                 ", which is beyond loopback: anyone who reaches " +
                                                 "the port could connect; set Options::key, or "
                                                 "Options::trust_network if the network is trusted"};
      }
    }
    for (const auto& [endpoint, found] : addresses.resolved) open(found, endpoint.port);
    reserve_descriptor();
    node.at_shutdown(on_node_shutdown_);
  }

  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] const ListenerStats& stats() const noexcept { return stats_; }
  [[nodiscard]] bool has_channel() const noexcept { return !ready_.empty(); }

  std::unique_ptr<ChannelImpl> take_channel() noexcept {
    std::unique_ptr<ChannelImpl> channel = std::move(ready_.front());
    ready_.pop_front();
    ++stats_.accepted;
    return channel;
  }

  // channel/extension.hpp describes these two.

  void route_connections(std::function<bool(const Hello&, Fd&)> route) noexcept { route_ = std::move(route); }

  void adopt_connection(const Hello& hello, Fd socket) {
    if (Connection* const connection = add_connection(std::move(socket))) on_hello(*connection, hello);
  }

 private:
  static constexpr std::size_t least_connections = 4;
  static constexpr std::size_t max_connections = 4096;
  static constexpr std::size_t max_unaccepted = 4096;

  struct Connection;

  struct ListenSocket {
    ListenSocket(ListenerImpl& owner, Fd listening) : listener{owner}, socket{std::move(listening)} {
      resume();
    }

    void resume() { watch.set(socket.get(), EPOLLIN); }

    void on_resume() {
      try {
        resume();
      } catch (const Error&) {
        pause.set_in(retry_time);
      }
    }

    void on_readable(std::uint32_t /*events*/) {
      for (int count = 0; count < 16; ++count) {
        Fd connection = listener.accept_connection(socket);
        if (connection) {
          if (Connection* const added = listener.add_connection(std::move(connection)))
            listener.read_hello(*added);
        } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
          // The connection stays queued in the kernel, and watching it meanwhile would spin.
          listener.stats_.last_refusal = system_failure("cannot accept a connection").what();
          watch.stop();
          return pause.set_in(retry_time);
        } else {
          return;
        }
      }
    }

    static constexpr Duration retry_time = std::chrono::milliseconds{100};
    ListenerImpl& listener;
    Fd socket;
    Watch watch{listener.node_.poller(), Callback<std::uint32_t>::to<&ListenSocket::on_readable>(this)};
    Timer pause{listener.node_.timers(), Callback<>::to<&ListenSocket::on_resume>(this)};
  };

  /// Holds a connection that is yet to be admitted. Nothing past its hellos is read here.
  struct Connection {
    Connection(ListenerImpl& owner, Fd accepted) : listener{owner}, socket{std::move(accepted)} {}

    void on_bytes(std::uint32_t /*events*/) { listener.read_hello(*this); }
    void on_deadline() {
      listener.refuse(
          *this, "it sent no handshake within " + format_duration(listener.node_.options.handshake_timeout));
    }

    ListenerImpl& listener;
    Fd socket;
    SocketAddress from = remote_address(socket);
    std::array<std::byte, sizeof(Hello)> hello{};
    std::size_t received = 0;
    AcceptorAuth auth;
    std::list<Connection>::iterator position;
    Watch watch{listener.node_.poller(), Callback<std::uint32_t>::to<&Connection::on_bytes>(this)};
    Timer deadline{listener.node_.timers(), Callback<>::to<&Connection::on_deadline>(this)};
  };

  /// Listens on every address of one host, on one port.
  void open(const std::vector<SocketAddress>& addresses, std::uint16_t port) {
    std::optional<Error> failure;
    bool any = false;
    for (const SocketAddress& address : addresses) {
      try {
        sockets_.emplace_back(*this, listen_tcp(address.with_port(port)));
        const SocketAddress bound = local_address(sockets_.back().socket);
        port = bound.port();
        if (!any) append_item(address_, bound.text(), ",");
        any = true;
      } catch (const Error& error) {
        // A name such as "localhost" may have an IPv6 address on a host that lacks IPv6.
        if (error.code() != std::errc::address_not_available &&
            error.code() != std::errc::address_family_not_supported)
          throw;
        failure = error;
      }
    }
    if (!any) throw failure.value_or(Error{Errc::unknown_host});
  }

  /// It gives false if the process has no descriptor left.
  bool reserve_descriptor() {
    if (!reserved_descriptor_) reserved_descriptor_ = Fd::open([] { return ::eventfd(0, EFD_CLOEXEC); });
    return static_cast<bool>(reserved_descriptor_);
  }

  /// The result is empty, with `errno` set, when there is none to take.
  Fd accept_connection(const Fd& listening) {
    reserve_descriptor();
    Fd connection = accept_socket(listening);
    if (connection || errno != EMFILE || !reserved_descriptor_) return connection;
    reserved_descriptor_.reset();
    connection = accept_socket(listening);
    const int number = errno;
    reserve_descriptor();
    errno = number;
    return connection;
  }

  /// Limits the unadmitted connections, since strangers must not take the descriptors that open channels
  /// need.
  bool has_room_for(const Fd& socket) {
    const std::size_t limit = descriptor_limit();
    if (connections_.empty()) connection_limit_ = std::clamp(limit / 2, least_connections, max_connections);
    // The kernel gives the lowest free number, so a high one shows that few are left.
    if (static_cast<std::size_t>(socket.get()) + std::min<std::size_t>(limit / 8, 256) >= limit)
      connection_limit_ = std::clamp(connections_.size(), least_connections, connection_limit_);
    return connections_.size() < connection_limit_;
  }

  /// It gives null if the connection is refused.
  Connection* add_connection(Fd socket) {
    if (!has_room_for(socket)) refuse(connections_.front(), Shortage::handshakes);
    Connection& connection = connections_.emplace_back(*this, std::move(socket));
    connection.position = std::prev(connections_.end());
    connection.deadline.set_in(node_.options.handshake_timeout);
    try {
      connection.watch.set(connection.socket.get(), EPOLLIN);
    } catch (const Error& error) {
      refuse(connection, error.what());
      return nullptr;
    }
    return &connection;
  }

  void read_hello(Connection& connection) {
    const ssize_t count = ::recv(connection.socket.get(), &connection.hello[connection.received],
                                 sizeof(Hello) - connection.received, MSG_DONTWAIT);
    if (count < 0 && would_block(errno)) return;
    if (count <= 0) return refuse(connection, "it hung up before the handshake");
    connection.received += static_cast<std::size_t>(count);
    if (const Failure wrong = check_hello(std::span{connection.hello}.first(connection.received))) {
      // The dialler can then name the cause too.
      if (wrong.code == Errc::version_mismatch) reply(connection, {.kind = Hello::Kind::refusal});
      return refuse(connection, wrong.reason);
    }
    if (connection.received < sizeof(Hello)) return;
    connection.received = 0;
    const auto hello = load<Hello>(connection.hello.data());
    if (route_ && !connection.auth.awaits_response()) return route(connection, hello);
    on_hello(connection, hello);
  }

  void route(Connection& connection, const Hello& hello) {
    // The thread that takes the socket may close it at once.
    Fd socket = std::move(connection.socket);
    connections_.erase(connection.position);
    if (!route_(hello, socket)) adopt_connection(hello, std::move(socket));
  }

  /// A new socket has room for a hello.
  static void reply(const Connection& connection, const Hello& hello) noexcept {
    ::send(connection.socket.get(), &hello, sizeof hello, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  void on_hello(Connection& connection, const Hello& hello) {
    if (!connection.auth.awaits_response()) {
      // A rail has had its challenge over its channel.
      if (hello.kind == Hello::Kind::rail) return admit(connection, hello, {});
      if ((hello.kind != Hello::Kind::join && hello.kind != Hello::Kind::rejoin) ||
          hello.serial >= max_addresses)
        return refuse(connection, "its handshake is malformed");
    }
    AuthStep step;
    try {
      step = connection.auth.on_hello(hello, node_.options.key, node_.identity);
    } catch (const Error& error) {
      step.failure = Failure{error};
    }
    if (step.admitted) return admit(connection, connection.auth.hello(), *step.reply);
    if (step.reply) reply(connection, *step.reply);
    if (step.failure) refuse(connection, step.failure.reason);
  }

  void admit(Connection& connection, const Hello& hello, const Hello& welcome) {
    connection.watch.stop();
    const Failure shortage = reserve_descriptor() ? Failure{} : shortage_failure(Shortage::descriptors);
    // A rail's socket carries no answer, so its channel gives that.
    if (shortage && hello.kind != Hello::Kind::rail) return refuse(connection, Shortage::descriptors);
    if (ControlPlane* const known = node_.control_planes.find(hello.secret[0])) {
      const bool accepted = hello.kind == Hello::Kind::rail
                                ? known->accept_rail(hello, std::move(connection.socket), shortage)
                                : known->accept_socket(hello, welcome, std::move(connection.socket));
      if (!accepted) return refuse(connection, "its channel has no place for it");
    } else if (hello.kind != Hello::Kind::join) {
      return refuse(connection, "it belongs to no known channel");
    } else if (handshaking_.size() + ready_.size() >= max_unaccepted) {
      return refuse(connection, Shortage::channels);
    } else {
      handshaking_.push_back(
          std::make_unique<ChannelImpl>(node_, hello, welcome, std::move(connection.socket), collect_));
    }
    connections_.erase(connection.position);
  }

  void refuse(Connection& connection, const std::string& why) {
    ++stats_.refused;
    stats_.last_refusal = connection.from.text() + ": " + why;
    connections_.erase(connection.position);
    reserve_descriptor();
  }

  void refuse(Connection& connection, Shortage shortage) {
    reply(connection, {.kind = Hello::Kind::refusal, .serial = static_cast<std::uint32_t>(shortage)});
    refuse(connection, shortage_failure(shortage).reason);
  }

  /// Takes the channels whose handshake is over. One that opened is handed out even if it has ended since, as
  /// it may hold messages.
  void collect_handshakes() {
    for (auto at = handshaking_.begin(); at != handshaking_.end();) {
      const auto channel = at++;
      if ((*channel)->has_opened()) {
        ready_.splice(ready_.end(), handshaking_, channel);
      } else if ((*channel)->has_ended()) {
        ++stats_.refused;
        stats_.last_refusal = (*channel)->error().reason;
        handshaking_.erase(channel);
        reserve_descriptor();
      }
    }
  }

  void close() noexcept {
    sockets_.clear();
    reserved_descriptor_.reset();
    connections_.clear();
    handshaking_.clear();
    ready_.clear();
  }

  NodeImpl& node_;
  std::string address_;
  ListenerStats stats_;
  std::function<bool(const Hello&, Fd&)> route_;
  /// It is given up when descriptors run out, so that a dialler can be accepted and told why it is refused.
  Fd reserved_descriptor_;
  /// No more connections than this may wait. It only falls, until none does.
  std::size_t connection_limit_ = max_connections;
  Task collect_{Callback<>::to<&ListenerImpl::collect_handshakes>(this)};
  Task on_node_shutdown_{Callback<>::to<&ListenerImpl::close>(this)};
  std::list<std::unique_ptr<ChannelImpl>> handshaking_;
  std::list<std::unique_ptr<ChannelImpl>> ready_;
  std::list<Connection> connections_;
  std::list<ListenSocket> sockets_;
};

}  // namespace headrace::detail
