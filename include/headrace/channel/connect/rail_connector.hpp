#pragma once

#include <sys/eventfd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/connect/negotiation.hpp"
#include "headrace/channel/connect/rail_messages.hpp"

namespace headrace::detail {

inline constexpr const char* few_descriptors =
    "half of a process's descriptors are in use; raise `ulimit -n`";

/// Connections that nobody asked for leave half of the descriptors to the program. The kernel gives the
/// lowest free number.
inline bool has_spare_descriptors() {
  const Fd lowest = Fd::open([] { return ::eventfd(0, EFD_CLOEXEC); });
  return lowest && static_cast<std::size_t>(lowest.get()) < descriptor_limit() / 2;
}

/// Makes the sink that a lane's rails deliver into. The channel implements this, and owns the sinks.
class SinkFactory {
 public:
  /// The sink outlives every rail of the lane.
  virtual RailSink& sink_for(Lane& lane) = 0;

 protected:
  ~SinkFactory() = default;
};

/// Brings rails up and takes them down, in step with the peer. In the handshake its messages go over the
/// set-up sockets. Afterwards `RailMessages` carries them.
class RailConnector {
 public:
  RailConnector(NodeImpl& node, RailSet& rails, SinkFactory& sinks, const ControlSockets& sockets,
                RailMessages& messages, const Negotiation& negotiation, const Secret& channel_secret,
                Role role) noexcept
      : node_{node},
        rails_{rails},
        sinks_{sinks},
        sockets_{sockets},
        messages_{messages},
        negotiation_{negotiation},
        channel_secret_{channel_secret},
        role_{role} {}

  /// Tells whether the handshake is over.
  [[nodiscard]] bool started() const noexcept { return started_; }

  [[nodiscard]] bool replaces_last_rail() const noexcept { return replaces_last_rail_; }

  /// Ends the handshake. Both ends drop the rails that it left half made. With `replaces_last_rail`, the
  /// channel goes on when it has no rail.
  void start(bool replaces_last_rail) {
    replaces_last_rail_ = replaces_last_rail;
    for (const auto& lane : rails_.lanes()) {
      if (lane->in_setup()) lane->drop(too_slow(*lane));
    }
    started_ = true;
  }

  /// Finds or adds the lane of this transport to this address.
  Lane& lane_for(std::size_t address_index, const TransportSlot& slot) {
    const auto& slots = node_.transports();
    const auto position = address_index * slots.size() + static_cast<std::size_t>(&slot - slots.data());
    if (Lane* const known = rails_.find_at(position, 0)) return *known;
    Lane& lane = rails_.add_lane(slot.capabilities, address_index, position);
    // The user's shares leave out the exclusive transports, which never share.
    const auto shares = [](const TransportSlot& other) { return !other.capabilities.exclusive; };
    const auto index =
        address_index * static_cast<std::size_t>(std::count_if(slots.begin(), slots.end(), shares)) +
        static_cast<std::size_t>(std::count_if(slots.data(), &slot, shares));
    if (const auto& given = node_.options.schedule.shares; index < given.size()) lane.share = given[index];
    return lane;
  }

  /// Finds or adds the lane of an extra connection.
  Lane& extra_lane_for(const Lane& first, std::uint32_t connection) {
    Lane* const known = rails_.find_at(first.position, connection);
    return known != nullptr ? *known : rails_.add_extra_lane(first, connection);
  }

  /// Finds or adds the lane between two NICs. It gives null if the channel has too many such.
  Lane* lane_between(NicPair nics) {
    const std::size_t position = max_addresses * node_.transports().size() + nics.own * max_nics + nics.peers;
    if (Lane* const known = rails_.find_at(position, 0)) return known;
    const auto is_between_nics = [](const auto& lane) { return lane->chosen_nics.has_value(); };
    if (std::ranges::count_if(rails_.lanes(), is_between_nics) == max_lanes_between_nics) return nullptr;
    const TransportSlot& slot = *node_.find_transport(node_.nics.all()[nics.own].transport);
    Lane& lane = rails_.add_lane(slot.capabilities, 0, position);
    lane.chosen_nics = nics;
    return &lane;
  }

  /// Says why the lane must not take a descriptor now, if it must not.
  [[nodiscard]] Failure descriptor_shortage(const Lane& lane) const {
    if (!lane.extra() || negotiation_.fixed_connections() || has_spare_descriptors()) return {};
    return {system_code(EMFILE), few_descriptors};
  }

  /// The dialler asks the peer to prepare a rail.
  void dial(Lane& lane) {
    ++last_serial_;
    begin(lane, last_serial_);
    send(lane,
         {.type = lane.chosen_nics ? ControlMessage::Type::dial_pair : ControlMessage::Type::dial,
          .code = version_code(lane),
          .words = {lane.address_index, lane.chosen_nics ? word_of(*lane.chosen_nics) : lane.connection}},
         lane.capabilities.name);
  }

  /// The dialler puts a rail that both ends have up into service. Before the start, the caller tells the
  /// peer.
  void use(Lane& lane) {
    lane.put_in_service();
    if (started_) send(lane, {.type = ControlMessage::Type::use});
  }

  /// The dialler gives up a rail that has had its time to connect.
  void time_out(Lane& lane) { give_up(lane, too_slow(lane)); }

  /// It gives false for an invalid message. One about a rail that is gone has crossed the news of that.
  bool on_message(const ControlMessage& message, const std::string& text) {
    Lane* const lane = rails_.find(message.serial);
    if (message.type == ControlMessage::Type::dial || message.type == ControlMessage::Type::dial_pair)
      return lane == nullptr && on_dial(message, text);
    if (lane == nullptr) return true;
    switch (message.type) {
      case ControlMessage::Type::offer: return on_offer(*lane, message, text);
      case ControlMessage::Type::answer: return on_answer(*lane, text);
      case ControlMessage::Type::on_nic: return on_peers_nic(*lane, message.words[0]);
      case ControlMessage::Type::rail_up:
        if (role_ != Role::dialler) return false;
        lane->setup.acceptor_is_up = true;
        return true;
      case ControlMessage::Type::rail_down:
        if (!lane->in_setup()) return false;
        // A lane with no reason would count as untried, and be dialled again at once.
        lane->drop(text.empty() ? "the peer gave no reason" : printable(text));
        return true;
      case ControlMessage::Type::use:
        if (role_ != Role::acceptor || lane->state() != Lane::State::up) return false;
        lane->put_in_service();
        return true;
      case ControlMessage::Type::fence: return on_fence(*lane, message.words[0], printable(text));
      case ControlMessage::Type::retire: return on_retire(*lane);
      default: return false;
    }
  }

  /// Acts on what the rails have reported. It gives false if a message that had to wait proves invalid.
  bool progress() {
    for (const auto& lane : rails_.lanes()) {
      if (lane->in_setup()) {
        progress_setup(*lane);
      } else if (lane->state() == Lane::State::in_service && !progress_service(*lane)) {
        return false;
      }
    }
    return true;
  }

 private:
  /// This allows a rail from each of eight NICs to each of the peer's eight, or three for each of 32.
  static constexpr std::ptrdiff_t max_lanes_between_nics = 96;

  static std::string too_slow(const Lane& lane) {
    return "the rail to " + lane.address() + " did not connect in time";
  }

  static std::uint8_t version_code(const Lane& lane) noexcept {
    return static_cast<std::uint8_t>(lane.capabilities.version - 1);
  }

  [[nodiscard]] ControlSocket& socket_of(const Lane& lane) const { return *sockets_[lane.address_index]; }

  [[nodiscard]] RailParams params_for(const Lane& lane) const {
    RailParams params{socket_of(lane).local(), socket_of(lane).remote(), lane.setup.secret, {}, {}};
    if (lane.chosen_nics) params.nic = node_.nics.all()[lane.chosen_nics->own].name;
    return params;
  }

  void attach(Lane& lane, std::unique_ptr<AnyRail> rail) {
    lane.attach(std::move(rail));
    if (lane.nics() && !lane.chosen_nics && !negotiation_.peers_nics().empty())
      send(lane, {.type = ControlMessage::Type::on_nic, .words = {lane.nics()->own}});
  }

  bool on_peers_nic(Lane& lane, std::uint64_t index) noexcept {
    if (lane.chosen_nics || index >= negotiation_.peers_nics().size()) return false;
    lane.on_peers_nic(static_cast<std::uint8_t>(index));
    return true;
  }

  // The next two find the lane that the peer asks for. They give null if it may not.

  Lane* dialled_lane(const TransportSlot& slot, std::size_t address_index, std::uint64_t connection) {
    if (connection >= (slot.capabilities.parallel_connections ? negotiation_.most_connections() : 1))
      return nullptr;
    if (started_ && !rails_.striped() && connection == 0) return nullptr;
    Lane& first = lane_for(address_index, slot);
    return connection == 0 ? &first : &extra_lane_for(first, static_cast<std::uint32_t>(connection));
  }

  Lane* dialled_pair(const TransportSlot& slot, std::uint64_t word) {
    const auto nics = nic_pair_in(word, node_.nics.listed(), negotiation_.peers_nics());
    if (!nics || node_.nics.all()[nics->own].transport != slot.capabilities.name) return nullptr;
    return started_ && !rails_.striped() ? nullptr : lane_between(*nics);
  }

  void begin(Lane& lane, std::uint32_t serial) {
    lane.begin(serial, socket_of(lane).remote().text(), node_.timers().now());
  }

  void send(const Lane& lane, ControlMessage message, std::string_view text = {}) {
    message.serial = lane.setup.serial;
    if (!started_) return socket_of(lane).send(message, text);
    messages_.send(message, text);
  }

  void give_up(Lane& lane, const std::string& why) {
    send(lane, {.type = ControlMessage::Type::rail_down}, why);
    lane.drop(why);
  }

  /// It gives up the lane if not.
  bool may_take_descriptor(Lane& lane) {
    const Failure shortage = descriptor_shortage(lane);
    if (shortage) give_up(lane, shortage.reason);
    return !shortage;
  }

  /// It gives up the lane if not. Both ends show the reason, so it names them by their roles.
  bool has_same_version(Lane& lane, const ControlMessage& from_peer) {
    if (from_peer.code == version_code(lane)) return true;
    const std::string own = std::to_string(lane.capabilities.version);
    const std::string peers = std::to_string(from_peer.code + 1);
    const bool dials = role_ == Role::dialler;
    give_up(lane, "the dialler speaks version " + (dials ? own : peers) + " of the " +
                      std::string{lane.capabilities.name} + " wire format and the listener version " +
                      (dials ? peers : own) + "; use the same release at both ends");
    return false;
  }

  bool on_dial(const ControlMessage& message, const std::string& transport) {
    TransportSlot* const slot = node_.find_transport(transport);
    const std::uint64_t address_index = message.words[0];
    if (role_ != Role::acceptor || slot == nullptr) return false;
    if (address_index >= sockets_.size() || !sockets_[address_index]) return false;
    // Direct windows know a rail by its serial, so a later rail must not pass for one that is gone. Only in
    // the handshake may dials overtake each other.
    if (started_ && message.serial <= last_serial_) return false;
    last_serial_ = std::max(last_serial_, message.serial);
    Lane* const dialled = message.type == ControlMessage::Type::dial
                              ? dialled_lane(*slot, address_index, message.words[1])
                              : dialled_pair(*slot, message.words[1]);
    if (dialled == nullptr || dialled->state() != Lane::State::down) return false;
    Lane& lane = *dialled;
    lane.address_index = address_index;
    if (started_ && slot->capabilities.eager_limit < rails_.eager_limit()) return false;
    begin(lane, message.serial);
    if (!has_same_version(lane, message) || !may_take_descriptor(lane)) return true;
    try {
      std::string offer;
      const Secret challenge = make_secret();
      lane.setup.secret = rail_secret(node_.options.key, channel_secret_, message.serial, challenge);
      attach(lane, slot->driver->offer(sinks_.sink_for(lane), params_for(lane), offer));
      send(lane, {.type = ControlMessage::Type::offer, .code = version_code(lane), .words = challenge},
           offer);
    } catch (const Error& error) {
      give_up(lane, error.what());
    }
    return true;
  }

  bool on_offer(Lane& lane, const ControlMessage& message, const std::string& offer) {
    if (role_ != Role::dialler || lane.state() != Lane::State::connecting || lane.has_rail()) return false;
    if (!has_same_version(lane, message) || !may_take_descriptor(lane)) return true;
    RailSetup& setup = lane.setup;
    setup.began = node_.timers().now();
    try {
      setup.secret = rail_secret(node_.options.key, channel_secret_, setup.serial, message.words);
      RailParams params = params_for(lane);
      params.offer = offer;
      const Hello hello{.kind = Hello::Kind::rail,
                        .serial = setup.serial,
                        .secret = channel_secret_,
                        .proof = setup.secret};
      params.preamble.assign(reinterpret_cast<const char*>(&hello), sizeof hello);
      attach(lane, node_.find_transport(lane.capabilities.name)->driver->dial(sinks_.sink_for(lane), params));
      send_answer(lane);
    } catch (const Error& error) {
      give_up(lane, error.what());
    }
    return true;
  }

  void send_answer(Lane& lane) {
    const std::string answer = lane.answer();
    lane.setup.answered = !answer.empty();
    if (lane.setup.answered) send(lane, {.type = ControlMessage::Type::answer}, answer);
  }

  bool on_answer(Lane& lane, const std::string& answer) {
    if (role_ != Role::acceptor || !lane.in_setup() || lane.setup.answered) return false;
    lane.setup.answered = true;
    try {
      lane.take_answer(answer);
    } catch (const Error& error) {
      lane.fail(Failure{error});
    }
    return true;
  }

  /// A listener hangs up on a rail of a channel that it does not know.
  [[nodiscard]] bool has_strayed(const Lane& lane) const noexcept {
    return role_ == Role::dialler && lane.state() == Lane::State::up && !lane.setup.acceptor_is_up &&
           lane.failure().code == Errc::peer_lost && !lane.capabilities.exclusive && socket_of(lane).ready();
  }

  void dial_again_through_balancer(Lane& lane) {
    socket_of(lane).rejoin.on_other_process_reached();
    const bool tries_left = lane.strays < max_dials_through_balancer;
    give_up(lane, lane.failure().reason + " before the peer saw it, time after time: a load balancer at " +
                      lane.address() + " may be giving a channel's connections to different processes");
    if (!tries_left) return;
    ++lane.strays;
    dial(lane);
  }

  /// Tells whether the channel can go on without this lane, which has failed.
  [[nodiscard]] bool may_fence(const Lane& lane) const noexcept {
    return started_ && lane.failure().code != Errc::protocol_violation &&
           (lane.extra() || replaces_last_rail_ || rails_.has_healthy_lane());
  }

  void progress_setup(Lane& lane) {
    // Once it is told that this end is up, the dialler may use the rail, and only it can take that back.
    if (role_ == Role::acceptor && lane.setup.acceptor_is_up) return;
    if (has_strayed(lane)) {
      dial_again_through_balancer(lane);
    } else if (lane.failure()) {
      give_up(lane, lane.failure().reason);
    } else if (role_ == Role::dialler && socket_of(lane).state() == ControlSocket::State::ended) {
      give_up(lane, socket_of(lane).failure().reason);
    } else if (role_ == Role::dialler && lane.has_rail() && !lane.setup.answered) {
      send_answer(lane);
    } else if (role_ == Role::acceptor && lane.state() == Lane::State::up) {
      lane.setup.acceptor_is_up = true;
      send(lane, {.type = ControlMessage::Type::rail_up});
    }
  }

  bool progress_service(Lane& lane) {
    if (!lane.failure() && socket_of(lane).lost_host()) lane.fail(socket_of(lane).failure());
    if (!lane.failure()) return progress_retirement(lane);
    // The failure is then the channel's.
    if (!may_fence(lane)) return true;
    return fence(lane, lane.failure().reason);
  }

  bool progress_retirement(Lane& lane) {
    if (lane.setup.retirement != Retirement::draining || lane.has_chunks_in_flight()) return true;
    if (role_ == Role::acceptor) return fence(lane, {});
    lane.setup.retirement = Retirement::requested;
    send(lane, {.type = ControlMessage::Type::retire});
    return true;
  }

  bool on_retire(Lane& lane) {
    if (!started_ || role_ != Role::acceptor || !lane.extra() || lane.in_setup()) return false;
    if (lane.state() == Lane::State::in_service) rails_.start_retiring(lane);
    return true;
  }

  /// It gives false if the peer has fenced the rail already, with a count that is wrong.
  bool fence(Lane& lane, const std::string& why) {
    rails_.fence(lane, lane.retiring() ? "" : "the rail to " + lane.address() + " failed: " + why);
    send(lane, {.type = ControlMessage::Type::fence, .words = {lane.acks.chunks_received}}, why);
    if (!lane.setup.placed_by_peer) return true;
    return rails_.on_peer_fenced(lane, *lane.setup.placed_by_peer);
  }

  bool on_fence(Lane& lane, std::uint64_t placed, const std::string& why) {
    if (!started_ || lane.in_setup() || !(rails_.striped() || lane.extra())) return false;
    if (lane.state() == Lane::State::fenced) return rails_.on_peer_fenced(lane, placed);
    if (!lane.failure()) lane.fail({Errc::peer_lost, why});
    lane.setup.placed_by_peer = placed;
    // Another rail may yet come into service.
    if (!may_fence(lane)) return true;
    return fence(lane, why);
  }

  NodeImpl& node_;
  RailSet& rails_;
  SinkFactory& sinks_;
  const ControlSockets& sockets_;
  RailMessages& messages_;
  const Negotiation& negotiation_;
  const Secret& channel_secret_;
  const Role role_;
  bool started_ = false;
  bool replaces_last_rail_ = false;
  /// This is the highest that has been dialled.
  std::uint32_t last_serial_ = 0;
};

}  // namespace headrace::detail
