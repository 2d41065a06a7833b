#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/connect/connection_tuner.hpp"
#include "headrace/channel/connect/dialler.hpp"
#include "headrace/channel/connect/peer_monitor.hpp"

namespace headrace::detail {

/// Owns a channel's set-up sockets. It runs the handshake over them within its deadline, routes the control
/// messages, and records when and why the peer was lost.
class ControlPlane {
 public:
  /// Says why the control plane has ended.
  struct Disconnect {
    Failure failure;
    /// A peer that closed the channel in order says how many messages had arrived.
    std::optional<std::uint64_t> messages_arrived;
  };

  /// Makes the dialler's end, which starts to dial in its first `progress`.
  ControlPlane(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, SinkFactory& sinks, Dialling dialling)
      : ControlPlane{node, tasks, rails, sinks, dialling.secret, Role::dialler} {
    own_features_ = std::move(dialling.features);
    for (Target& target : dialling.targets)
      sockets_.push_back(std::make_unique<ControlSocket>(node_, tasks_, std::move(target)));
    dialler_.emplace(node_, tasks_, rails_, connector_, nic_lanes_, sockets_);
  }

  /// Makes the acceptor's end, of the channel with this secret.
  ControlPlane(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, SinkFactory& sinks, const Secret& secret)
      : ControlPlane{node, tasks, rails, sinks, secret, Role::acceptor} {
    node_.control_planes.insert(secret_[0], this);
    deadline_.set_in(node_.options.handshake_timeout);
  }

  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;

  ~ControlPlane() {
    if (!dialler_) node_.control_planes.erase(secret_[0]);
  }

  /// Tells whether the handshake has succeeded.
  [[nodiscard]] bool started() const noexcept { return connector_.started(); }
  [[nodiscard]] const Terms& peers_terms() const noexcept { return negotiation_.peers_terms(); }
  /// This is the text of the peer's `terms`. It is kept only if the node has features of its own.
  [[nodiscard]] const std::string& peers_features() const noexcept { return peers_features_; }
  [[nodiscard]] const std::optional<Disconnect>& disconnect() const noexcept { return disconnect_; }

  /// Tells whether a close must wait for a set-up socket, on which to say `bye`.
  bool holds_up_close() { return peer_monitor_.holds_up_close(); }

  /// Lists the transports and the addresses that give no rails.
  [[nodiscard]] std::vector<Fallback> fallbacks() const {
    std::vector<Fallback> all = negotiation_.unshared();
    for (const auto& socket : sockets_) {
      if (socket && !socket->has_terms() && socket->failure())
        all.push_back({socket->name(), socket->failure().reason});
    }
    tuner_.add_fallback_to(all);
    return all;
  }

  /// Says what the handshake is waiting for.
  [[nodiscard]] std::string handshake_step() const {
    if (!rails_.lanes().empty()) return "setting up the rails";
    std::string dialled;
    for (const auto& socket : sockets_) {
      if (!socket) continue;
      if (socket->state() == SocketState::authenticating || socket->state() == SocketState::open)
        return "waiting for its answer to the handshake";
      if (socket->state() == SocketState::connecting) append_item(dialled, socket->describe_dialling());
    }
    return dialled.empty() ? "connecting" : "connecting to " + dialled;
  }

  [[nodiscard]] AddressKind address_kind() const noexcept {
    if (any_socket(sockets_, [](const ControlSocket& socket) { return socket.rejoin.balanced(); }))
      return AddressKind::balanced;
    return negotiation_.translated() ? AddressKind::translated : AddressKind::direct;
  }

  // The next two take a connection whose hello names this channel. They give false if it has no place here.

  /// If `failure` is set, the rail is given up, and the peer is told why.
  bool accept_rail(const Hello& hello, Fd socket, const Failure& failure) {
    if (!same_secret(hello.secret, secret_) || disconnect_) return false;
    Lane* const lane = rails_.find(hello.serial);
    if (lane == nullptr || lane->state() != Lane::State::connecting ||
        !same_secret(hello.proof, lane->setup.secret))
      return false;
    lane->adopt_socket(std::move(socket));
    if (failure) lane->fail(failure);
    if (Failure shortage = connector_.descriptor_shortage(*lane)) lane->fail(std::move(shortage));
    return true;
  }

  bool accept_socket(const Hello& hello, const Hello& welcome, Fd accepted) {
    if (!same_secret(hello.secret, secret_) || disconnect_ || hello.serial >= max_addresses) return false;
    if (hello.serial >= sockets_.size()) sockets_.resize(hello.serial + 1);
    // It replaces one that the dialler has lost, whether or not this end has noticed.
    std::unique_ptr<ControlSocket>& socket = sockets_[hello.serial];
    socket = std::make_unique<ControlSocket>(node_, tasks_, Target{});
    socket->accept(std::move(accepted), welcome);
    send_terms(*socket);
    return true;
  }

  /// It gives false for an invalid frame.
  bool on_control_frame(std::uint64_t word, ConstBytes body) { return rail_messages_.on_frame(word, body); }

  /// Call this when chunks may have been posted.
  void on_payload() { tuner_.on_payload(); }

  /// Tells whether the peer has answered the last ping to this address, and sends another.
  bool ping(std::size_t address_index) { return sockets_[address_index]->ping(); }

  /// Acts on whatever is new on the sockets and the lanes.
  void progress() {
    if (disconnect_) return;
    if (dialler_ && sockets_.front()->state() == SocketState::idle) dial_all();
    read_messages();
    if (disconnect_) return;
    const bool resumes = negotiation_.peer_resumes();
    if (Failure gone = started() ? peer_monitor_.review(resumes) : peer_monitor_.review_handshake())
      return set_disconnect(std::move(gone));
    if (!connector_.progress()) return on_invalid_message();
    if (rails_.stall()) return set_disconnect(rails_.stall());
    if (dialler_ && !started()) choose_rails();
    tuner_.progress();
    nic_lanes_.add_crossing();
    if (dialler_ && started()) redial();
    rail_messages_.progress(resumes);
    // This comes last, since what arrived in time may have been read only now.
    if (deadline_passed_ && !started()) {
      set_disconnect({Errc::handshake_timeout,
                      "the handshake timed out after " + format_duration(node_.options.handshake_timeout)});
    }
  }

  void send_bye(const Failure& why, std::uint64_t messages_arrived) {
    const bool own_code = is_errc(why.code);
    const auto code =
        static_cast<std::uint8_t>(own_code ? why.code.value() : static_cast<int>(Errc::peer_lost));
    for (const auto& socket : sockets_) {
      if (socket) socket->send({.type = Type::bye, .code = code, .words = {messages_arrived}}, why.reason);
    }
  }

 private:
  using Type = ControlMessage::Type;
  using SocketState = ControlSocket::State;

  ControlPlane(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, SinkFactory& sinks, const Secret& secret,
               Role role)
      : node_{node},
        tasks_{tasks},
        rails_{rails},
        secret_{secret},
        rail_messages_{node, tasks, rails, sockets_, role},
        connector_{node, rails, sinks, sockets_, rail_messages_, negotiation_, secret_, role},
        nic_lanes_{node, rails, connector_, rail_messages_, negotiation_, role},
        tuner_{node, tasks, rails, negotiation_, rail_messages_, role} {}

  /// The first reason is the one that counts.
  void set_disconnect(Failure why, std::optional<std::uint64_t> messages_arrived = {}) {
    if (!disconnect_) disconnect_ = {std::move(why), messages_arrived};
  }

  void on_invalid_message() { set_disconnect(protocol_error("an invalid set-up note")); }

  void on_deadline() noexcept {
    deadline_passed_ = true;
    tasks_.request_control("the handshake's time is up");
  }

  void dial_all() {
    deadline_.set_in(node_.options.handshake_timeout);
    for (std::size_t index = 0; index < sockets_.size(); ++index) dial(index);
  }

  void dial(std::size_t index) {
    sockets_[index]->dial({.kind = started() ? Hello::Kind::rejoin : Hello::Kind::join,
                           .serial = static_cast<std::uint32_t>(index),
                           .secret = secret_});
    send_terms(*sockets_[index]);
  }

  void redial() {
    dialler_->redial(negotiation_.shared(), [&](std::size_t index) { dial(index); });
    dialler_->adjust_connections(tuner_.wanted());
    if (!connector_.replaces_last_rail() || !dialler_->has_given_up()) return;
    set_disconnect({Errc::peer_lost, "no rail is left, and none could be made within " +
                                         format_duration(node_.options.host_timeout) + " (" +
                                         why_rails_are_down({}) + ")"});
  }

  [[nodiscard]] std::string why_rails_are_down(std::string reasons) const {
    for (const auto& lane : rails_.lanes()) {
      if (!lane->extra()) append_item(reasons, lane->name() + ": " + lane->why_down(), "; ");
    }
    return reasons;
  }

  void send_terms(ControlSocket& socket) {
    std::string text = negotiation_.own_text(dialler_ ? SocketAddress{} : socket.local());
    if (!node_.features.empty()) append_item(text, node_.features);
    if (!own_features_.empty()) append_item(text, own_features_);
    socket.send(negotiation_.own_terms(), text);
  }

  /// A node that is not the peer must have no say in a channel that has started.
  [[nodiscard]] bool is_stranger(const ControlSocket& socket) const noexcept {
    return socket.was_welcomed() && peer_identity_ && !same_secret(socket.peer_identity(), *peer_identity_);
  }

  void read_messages() {
    for (const auto& socket : sockets_) {
      if (socket && started() && is_stranger(*socket))
        socket->refuse({Errc::bad_address, "another node answers there"});
      while (socket && !disconnect_) {
        const auto received = socket->take();
        if (!received) break;
        if (!on_message(*socket, received->message, received->text)) on_invalid_message();
      }
    }
    // A copy may come ahead of the `start`, on a quicker socket.
    while (started() && !disconnect_) {
      const auto received = rail_messages_.take();
      if (!received) break;
      if (!on_rail_message(received->message, received->text)) on_invalid_message();
    }
  }

  /// It gives false for an invalid message.
  bool on_rail_message(const ControlMessage& message, const std::string& text) {
    if (!rails_.striped() && negotiation_.most_connections() == 1) return false;
    if (message.type == Type::want_pair) return nic_lanes_.on_want_pair(message);
    return message.type == Type::connections ? tuner_.on_message(message)
                                             : connector_.on_message(message, text);
  }

  /// This and the calls that it makes give false for an invalid message.
  bool on_message(ControlSocket& socket, const ControlMessage& message, const std::string& text) {
    if (text.size() > ControlMessage::max_text) return false;
    if (message.type == Type::bye) {
      on_bye(message, printable(text));
      return true;
    }
    if (!socket.has_terms()) return message.type == Type::terms && on_terms(socket, message, text);
    if (const auto number = std::exchange(socket.announced_copy(), std::nullopt))
      return rail_messages_.on_copy(*number, message, text);
    switch (message.type) {
      case Type::terms: return false;
      case Type::copy:
        socket.announced_copy() = message.words[0];
        return rail_messages_.on_acknowledged(message.words[1]);
      case Type::keepalive: return true;
      case Type::ping: socket.send({.type = Type::pong}); return true;
      case Type::pong: socket.on_pong(); return true;
      default: break;
    }
    // A slower socket may still bring messages about the rails that the start dropped.
    if (started()) return true;
    return message.type == Type::start ? on_start(message.code != 0) : connector_.on_message(message, text);
  }

  bool on_terms(ControlSocket& socket, const ControlMessage& terms, const std::string& text) {
    socket.on_terms();
    if (started()) tasks_.request_transmit("a set-up socket is back");
    if (!peer_identity_) {
      peer_identity_ = socket.peer_identity();
      negotiation_.on_terms(terms, text, socket.remote());
      if (!node_.features.empty()) peers_features_ = text;
    } else if (is_stranger(socket)) {
      set_disconnect(
          {Errc::bad_address,
           socket.name() + " is another node than the rest, and a list must name addresses of one"});
    }
    return true;
  }

  bool on_start(bool striped) {
    const auto in_service = std::count_if(rails_.lanes().begin(), rails_.lanes().end(), [](const auto& lane) {
      return lane->state() == Lane::State::in_service && !lane->extra();
    });
    if (dialler_ || in_service == 0 || (in_service > 1 && !striped)) return false;
    start(striped);
    return true;
  }

  void on_bye(const ControlMessage& bye, const std::string& text) {
    const auto code = static_cast<Errc>(bye.code);
    if (code == Errc::closed) return set_disconnect({code, "it closed the channel"}, bye.words[0]);
    const bool passed_on = code == Errc::aborted || code == Errc::protocol_violation ||
                           code == Errc::no_transport || code == Errc::handshake_timeout;
    set_disconnect({passed_on ? code : Errc::peer_lost, "it ended the channel, saying: " + text});
  }

  void choose_rails() {
    const Dialler::Outcome outcome =
        dialler_->choose_rails(negotiation_.shared(), negotiation_.reconnects(), tuner_.wanted());
    if (outcome == Dialler::Outcome::waiting) return;
    if (outcome != Dialler::Outcome::no_rail) return start(outcome == Dialler::Outcome::striped);
    std::string reasons;
    for (const Fallback& fallback : fallbacks())
      append_item(reasons, fallback.what + ": " + fallback.reason, "; ");
    set_disconnect({Errc::no_transport, "no rail could be set up (" + why_rails_are_down(reasons) + ")"});
  }

  void start(bool striped) {
    deadline_.stop();
    connector_.start(striped && negotiation_.peer_resumes());
    std::size_t eager_limit =
        striped ? negotiation_.striped_eager_limit() : std::numeric_limits<std::size_t>::max();
    for (const auto& lane : rails_.lanes()) {
      if (lane->has_served()) eager_limit = std::min(eager_limit, lane->capabilities.eager_limit);
    }
    rails_.scheduler().configure(negotiation_.schedule_mode(), negotiation_.cpu_budget(),
                                 node_.timers().now());
    if (striped && negotiation_.has_cpu_budget()) node_.time_cpu_rails();
    rails_.start(striped, eager_limit);
    if (striped && !negotiation_.peers_nics().empty()) rails_.steering().start_describing();
    tuner_.start();
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  /// The dialler chooses this, and every connection of the channel shows it.
  const Secret secret_;
  ControlSockets sockets_;
  Negotiation negotiation_{node_.options, node_.transports(), node_.nics.listed()};
  PeerMonitor peer_monitor_{node_, tasks_, rails_, sockets_};
  RailMessages rail_messages_;
  RailConnector connector_;
  NicLanes nic_lanes_;
  ConnectionTuner tuner_;
  /// Only the dialling end has one.
  std::optional<Dialler> dialler_;
  /// This is the listener's identity, once the peer's first terms have come.
  std::optional<Secret> peer_identity_;
  std::string own_features_;
  std::string peers_features_;
  bool deadline_passed_ = false;
  std::optional<Disconnect> disconnect_;
  Timer deadline_{node_.timers(), Callback<>::to<&ControlPlane::on_deadline>(this)};
};

}  // namespace headrace::detail
