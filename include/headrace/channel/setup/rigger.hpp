#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/channel/rails/bundle.hpp"
#include "headrace/channel/setup/path.hpp"

namespace headrace::detail {

/// By the place of the address in the dialler's list. The acceptor may lack some.
using Paths = std::vector<std::unique_ptr<Path>>;

/// Brings rails up and takes them down, in step with the peer. In the handshake its notes go over the
/// set-up sockets; afterwards they go as frames, which any surviving rail can carry.
class Rigger {
 public:
  Rigger(Engine& engine, ChannelImpl& link, Bundle& bundle, const Paths& paths, const Secret& secret,
         bool dials) noexcept
      : engine_{engine}, link_{link}, bundle_{bundle}, paths_{paths}, secret_{secret}, dials_{dials} {}

  [[nodiscard]] bool started() const noexcept { return started_; }

  /// The handshake is over, and rails that it left half made are dropped at both ends.
  void start() {
    for (const auto& lane : bundle_.lanes()) {
      if (lane->state < Lane::State::in_service)
        drop(*lane, "the rail to " + lane->address + " did not connect in time");
    }
    started_ = true;
  }

  Lane& lane_for(std::size_t path, const TransportSlot& slot) {
    const auto& slots = engine_.transports();
    const auto position = path * slots.size() + static_cast<std::size_t>(&slot - slots.data());
    for (const auto& lane : bundle_.lanes()) {
      if (lane->position == position) return *lane;
    }
    Lane& lane = bundle_.add(std::make_unique<Lane>(link_, slot.capabilities, path, position));
    // The user's shares leave out the exclusive transports, which never share.
    const auto shares = [](const TransportSlot& other) { return !other.capabilities.exclusive; };
    const auto index = path * static_cast<std::size_t>(std::count_if(slots.begin(), slots.end(), shares)) +
                       static_cast<std::size_t>(std::count_if(slots.data(), &slot, shares));
    if (const auto& given = engine_.options.schedule.shares; index < given.size())
      lane.schedule.share = given[index];
    return lane;
  }

  /// The dialler asks for a rail.
  void ask(Lane& lane) {
    begin(lane, ++last_serial_);
    lane.run.dialled = true;
    send(lane, {.type = ControlMessage::Type::dial, .words = {lane.path}}, lane.capabilities.name);
  }

  /// The dialler puts a rail that both ends have up into service. Before the start, the caller tells the
  /// peer.
  void serve(Lane& lane) {
    lane.state = Lane::State::in_service;
    lane.served = true;
    lane.why_down.clear();
    if (dials_ && started_) send(lane, {.type = ControlMessage::Type::use});
  }

  void give_up(Lane& lane, const std::string& why) {
    send(lane, {.type = ControlMessage::Type::rail_down}, why);
    drop(lane, why);
  }

  /// False for an invalid note. One about a rail that is gone crossed the news of that.
  bool on_note(const ControlMessage& note, const std::string& text) {
    Lane* const lane = bundle_.find(note.serial);
    if (note.type == ControlMessage::Type::dial) return !dials_ && lane == nullptr && offer(note, text);
    if (lane == nullptr) return true;
    switch (note.type) {
      case ControlMessage::Type::offer:
        return dials_ && lane->state == Lane::State::connecting && !lane->rail &&
               connect(*lane, note.words, text);
      case ControlMessage::Type::rail_up: return lane->run.peer_up = dials_;
      case ControlMessage::Type::rail_down:
        if (lane->state >= Lane::State::in_service) return false;
        drop(*lane, printable(text));
        return true;
      case ControlMessage::Type::use:
        if (dials_ || lane->state != Lane::State::up) return false;
        serve(*lane);
        return true;
      case ControlMessage::Type::fence: return on_fence(*lane, note.words[0], printable(text));
      default: return false;
    }
  }

  /// Acts on what the rails have reported. False if a note that had to wait proves invalid.
  bool tend() {
    for (const auto& lane : bundle_.lanes()) {
      const Path& path = *paths_[lane->path];
      if (lane->state < Lane::State::in_service) {
        tend_setup(*lane, path);
      } else if (lane->state == Lane::State::in_service) {
        if (!lane->run.failure && path.lost_host()) lane->run.failure = path.failure;
        // The last rail's failure is the channel's, and so is a broken protocol.
        const bool survivable =
            started_ && bundle_.count_healthy() > 0 && lane->run.failure.code != Errc::protocol_violation;
        if (lane->run.failure && survivable && !fence(*lane, lane->run.failure.reason)) return false;
      }
    }
    return true;
  }

 private:
  void begin(Lane& lane, std::uint32_t serial) {
    lane.begin(serial, engine_.timers().now());
    lane.address = paths_[lane.path]->remote.text();
  }

  void send(const Lane& lane, ControlMessage note, std::string_view text = {}) {
    note.serial = lane.run.serial;
    if (!started_) return paths_[lane.path]->send(note, text);
    ByteQueue body;
    append_control_message(body, note, text);
    bundle_.post(frame_header(FrameType::note, 0), body.content());
  }

  [[nodiscard]] RailParams plan_for(const Lane& lane) const {
    const Path& path = *paths_[lane.path];
    return {path.local, path.remote, lane.run.secret, {}, {}};
  }

  bool offer(const ControlMessage& note, const std::string& transport) {
    TransportSlot* const slot = engine_.find_transport(transport);
    const std::uint64_t path = note.words[0];
    if (slot == nullptr || path >= paths_.size() || !paths_[path]) return false;
    Lane& lane = lane_for(path, *slot);
    if (lane.state != Lane::State::down ||
        (started_ && slot->capabilities.eager_limit < bundle_.eager_limit()))
      return false;
    begin(lane, note.serial);
    try {
      std::string offer;
      const Secret challenge = make_secret();
      lane.run.secret = rail_secret(engine_.options.key, secret_, note.serial, challenge);
      lane.rail = slot->driver->offer(lane, plan_for(lane), offer);
      send(lane, {.type = ControlMessage::Type::offer, .words = challenge}, offer);
    } catch (const Error& error) {
      give_up(lane, error.what());
    }
    return true;
  }

  bool connect(Lane& lane, const Secret& challenge, const std::string& offer) {
    lane.run.began = engine_.timers().now();
    try {
      lane.run.secret = rail_secret(engine_.options.key, secret_, lane.run.serial, challenge);
      RailParams plan = plan_for(lane);
      plan.offer = offer;
      const Hello hello{
          .kind = Hello::Kind::rail, .serial = lane.run.serial, .secret = secret_, .proof = plan.secret};
      plan.preamble.assign(reinterpret_cast<const char*>(&hello), sizeof hello);
      lane.rail = engine_.find_transport(lane.capabilities.name)->driver->dial(lane, plan);
    } catch (const Error& error) {
      give_up(lane, error.what());
    }
    return true;
  }

  void tend_setup(Lane& lane, const Path& path) {
    // Once told that this end is up, the dialler may use the rail, and only it can take that back.
    if (lane.run.told) return;
    if (lane.run.failure) {
      give_up(lane, lane.run.failure.reason);
    } else if (dials_ && path.state() == Path::State::ended) {
      give_up(lane, path.failure.reason);
    } else if (!dials_ && lane.state == Lane::State::up) {
      lane.run.told = true;
      send(lane, {.type = ControlMessage::Type::rail_up});
    }
  }

  static void drop(Lane& lane, std::string why) {
    if (lane.rail) lane.rail->abandon();
    lane.close();
    lane.why_down = std::move(why);
  }

  bool fence(Lane& lane, const std::string& why) {
    lane.why_down = "the rail to " + lane.address + " failed: " + why;
    bundle_.fence(lane);
    send(lane, {.type = ControlMessage::Type::fence, .words = {lane.run.chunks_in}}, why);
    return !lane.run.placed_by_peer || bundle_.on_peer_fenced(lane, *lane.run.placed_by_peer);
  }

  bool on_fence(Lane& lane, std::uint64_t placed, const std::string& why) {
    if (!started_ || lane.state < Lane::State::in_service) return false;
    if (lane.state == Lane::State::fenced) return bundle_.on_peer_fenced(lane, placed);
    if (!lane.run.failure) lane.run.failure = {Errc::peer_lost, why};
    // The last rail is not fenced, but another may yet come into service.
    lane.run.placed_by_peer = placed;
    return bundle_.count_healthy() == 0 || fence(lane, why);
  }

  Engine& engine_;
  ChannelImpl& link_;
  Bundle& bundle_;
  const Paths& paths_;
  const Secret& secret_;
  const bool dials_;
  bool started_ = false;
  std::uint32_t last_serial_ = 0;
};

}  // namespace headrace::detail
