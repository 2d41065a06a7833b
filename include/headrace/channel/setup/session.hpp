#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/channel/protocol/sender.hpp"
#include "headrace/channel/rails/bundle.hpp"
#include "headrace/channel/setup/path.hpp"

namespace headrace::detail {

/// A channel's set-up sockets, and the handshake over them. The dialling end decides which rails to try
/// and when the channel starts; the accepting end answers.
class Session {
 public:
  /// How the peer went, and how many messages it said had arrived.
  struct Farewell {
    Failure failure;
    std::optional<std::uint64_t> arrived;
  };

  /// The dialling end.
  Session(Engine& engine, Link& link, Bundle& bundle, Task& service, std::vector<Target> targets)
      : Session{engine, link, bundle, service, make_secret(), true} {
    for (Target& target : targets)
      paths_.push_back(std::make_unique<Path>(engine_, service_, std::move(target)));
  }

  /// The accepting end.
  Session(Engine& engine, Link& link, Bundle& bundle, Task& service, const Secret& secret)
      : Session{engine, link, bundle, service, secret, false} {
    engine_.sessions.insert(secret_[0], this);
    deadline_.set_in(engine_.options.handshake_timeout);
  }

  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  ~Session() {
    if (!dials_) engine_.sessions.erase(secret_[0]);
  }

  [[nodiscard]] bool started() const noexcept { return started_; }
  [[nodiscard]] const Terms& peers_terms() const noexcept { return peers_terms_; }
  [[nodiscard]] const std::optional<Farewell>& farewell() const noexcept { return farewell_; }
  [[nodiscard]] const std::vector<Fallback>& fallbacks() const noexcept { return fallbacks_; }

  /// What the handshake is waiting for.
  [[nodiscard]] const char* phase() const noexcept {
    if (!bundle_.lanes.empty()) return "setting up the rails";
    const bool reached = std::any_of(paths_.begin(), paths_.end(), [](const auto& path) {
      return path->state() == Path::State::greeting || path->state() == Path::State::open;
    });
    return reached ? "waiting for its answer to the handshake" : "connecting";
  }

  /// Takes a connection whose hello names this session. False if it has no place here.
  bool join(const Hello& hello, Fd socket) {
    if (!same_secret(hello.secret, secret_) || farewell_) return false;
    if (hello.kind == Hello::Kind::rail) {
      Lane* const lane = bundle_.find(hello.serial);
      if (lane == nullptr || lane->state != Lane::State::connecting) return false;
      lane->rail->adopt(std::move(socket));
      return true;
    }
    if (paths_.size() >= max_addresses) return false;
    Path& path = *paths_.emplace_back(std::make_unique<Path>(engine_, service_, Target{}));
    path.accept(std::move(socket));
    path.target.name = path.remote.text();
    send_terms(path);
    return true;
  }

  /// Acts on whatever is new on the paths and the lanes.
  void advance() {
    if (farewell_) return;
    if (dials_ && paths_.front()->state() == Path::State::idle) dial_paths();
    for (std::size_t index = 0; index < paths_.size() && !farewell_; ++index) {
      while (const auto received = paths_[index]->take()) {
        if (!farewell_ && !on_note(index, received->note, received->text))
          part(bad_record("an invalid set-up note"));
      }
    }
    if (!farewell_) tend_lanes();
    if (!farewell_ && dials_ && !started_) choose_rails();
    const auto ended = [](const auto& path) { return path->state() == Path::State::ended; };
    if (!farewell_ && std::all_of(paths_.begin(), paths_.end(), ended)) part(paths_.front()->failure);
    // Last, since what has arrived in time may have been read only now.
    if (expired_ && !started_) {
      part({Errc::handshake_timeout,
            "the handshake timed out after " + format_duration(engine_.options.handshake_timeout)});
    }
  }

  void say_bye(const Failure& why, std::uint64_t arrived) {
    const bool own_code = why.code.category() == error_category;
    const auto code =
        static_cast<std::uint8_t>(own_code ? why.code.value() : static_cast<int>(Errc::peer_lost));
    for (const auto& path : paths_)
      path->send({.type = Note::Type::bye, .code = code, .words = {arrived}}, why.reason);
  }

 private:
  static constexpr std::size_t max_lanes = 4 * max_addresses;

  Session(Engine& engine, Link& link, Bundle& bundle, Task& service, const Secret& secret, bool dials)
      : engine_{engine}, link_{link}, bundle_{bundle}, service_{service}, secret_{secret}, dials_{dials} {}

  void part(Failure why, std::optional<std::uint64_t> arrived = {}) {
    if (!farewell_) farewell_ = {std::move(why), arrived};
    engine_.schedule(service_);
  }

  void on_deadline() {
    expired_ = true;
    engine_.schedule(service_);
  }

  void on_patience_over() {
    impatient_ = true;
    engine_.schedule(service_);
  }

  void dial_paths() {
    deadline_.set_in(engine_.options.handshake_timeout);
    for (const auto& path : paths_) {
      path->dial(secret_);
      send_terms(*path);
    }
  }

  void send_terms(Path& path) {
    std::string names;
    for (const TransportSlot& slot : engine_.transports()) {
      if (slot.driver) append_item(names, slot.capabilities.name);
    }
    path.send({.type = Note::Type::terms,
               .words = {engine_.options.unread_bytes, engine_.options.max_announcements}},
              names);
  }

  /// False for an invalid note.
  bool on_note(std::size_t index, const Note& note, const std::string& text) {
    Path& path = *paths_[index];
    if (note.type == Note::Type::bye) {
      on_bye(note, printable(text));
      return true;
    }
    if (note.type == Note::Type::terms || !path.has_terms) return on_terms(path, note, text);
    Lane* const lane = bundle_.find(note.serial);
    if (note.type == Note::Type::dial)
      return !dials_ && lane == nullptr && offer_rail(index, note.serial, text);
    if (note.type == Note::Type::start) return !dials_ && !started_ && start();
    if (lane == nullptr) return false;
    if (lane->state == Lane::State::down) return true;
    switch (note.type) {
      case Note::Type::offer: return dials_ && !lane->rail && connect_rail(*lane, text);
      case Note::Type::rail_up: return lane->peer_up = dials_;
      case Note::Type::rail_down:
        // A rail in service is drained to its own end.
        if (!lane->served) drop(*lane, printable(text));
        return true;
      case Note::Type::use:
        if (dials_ || started_ || lane->state != Lane::State::up) return false;
        serve(*lane);
        return true;
      default: return false;
    }
  }

  void on_bye(const Note& note, const std::string& text) {
    const auto code = static_cast<Errc>(note.code);
    const bool passed_on = code == Errc::aborted || code == Errc::protocol_violation ||
                           code == Errc::no_transport || code == Errc::handshake_timeout;
    if (code == Errc::closed) return part({code, "it closed the channel"}, note.words[0]);
    part({passed_on ? code : Errc::peer_lost, "it ended the channel, saying: " + text});
  }

  bool on_terms(Path& path, const Note& note, const std::string& text) {
    if (note.type != Note::Type::terms || std::exchange(path.has_terms, true)) return false;
    if (first_path_ != nullptr) {
      if (!same_secret(path.peer, first_path_->peer)) {
        part({Errc::bad_address, first_path_->target.name + " and " + path.target.name +
                                     " are different nodes, and a list must name addresses of one"});
      }
      return true;
    }
    first_path_ = &path;
    peers_terms_ = {note.words[0], note.words[1]};
    const std::vector<std::string_view> offered = split_list(text);
    for (const TransportSlot& slot : engine_.transports()) {
      const std::string name{slot.capabilities.name};
      if (!slot.driver) {
        fallbacks_.push_back({name, slot.why_not.reason});
      } else if (std::find(offered.begin(), offered.end(), name) == offered.end()) {
        fallbacks_.push_back({name, "the peer has only " + printable(text)});
      } else {
        shared_.push_back(&slot);
      }
    }
    return true;
  }

  [[nodiscard]] RailPlan plan_for(const Lane& lane) const {
    const Path& path = *paths_[lane.path];
    return {path.local, path.remote, secret_, {}, {}};
  }

  Lane& add_lane(std::size_t path, const Capabilities& capabilities, std::uint32_t serial) {
    Lane& lane = *bundle_.lanes.emplace_back(std::make_unique<Lane>(link_, capabilities, serial, path));
    lane.address = paths_[path]->remote.text();
    return lane;
  }

  bool offer_rail(std::size_t path, std::uint32_t serial, const std::string& transport) {
    TransportSlot* const slot = engine_.find_transport(transport);
    if (slot == nullptr || bundle_.lanes.size() >= max_lanes) return false;
    Lane& lane = add_lane(path, slot->capabilities, serial);
    try {
      std::string offer;
      lane.rail = slot->driver->offer(lane, plan_for(lane), offer);
      paths_[path]->send({.type = Note::Type::offer, .serial = serial}, offer);
    } catch (const Error& error) {
      give_up(lane, error.what());
    }
    return true;
  }

  bool connect_rail(Lane& lane, const std::string& offer) {
    RailPlan plan = plan_for(lane);
    plan.offer = offer;
    const Hello hello{.kind = Hello::Kind::rail, .serial = lane.serial, .secret = secret_};
    plan.preamble.assign(reinterpret_cast<const char*>(&hello), sizeof hello);
    try {
      lane.rail = engine_.find_transport(lane.capabilities.name)->driver->dial(lane, plan);
    } catch (const Error& error) {
      give_up(lane, error.what());
    }
    return true;
  }

  void drop(Lane& lane, std::string why) {
    lane.close();
    add_fallback(fallbacks_, {std::string{lane.capabilities.name}, std::move(why)});
  }

  void give_up(Lane& lane, const std::string& why) {
    paths_[lane.path]->send({.type = Note::Type::rail_down, .serial = lane.serial}, why);
    drop(lane, why);
  }

  static void serve(Lane& lane) noexcept {
    lane.state = Lane::State::in_service;
    lane.served = true;
  }

  void tend_lanes() {
    for (const auto& lane : bundle_.lanes) {
      const Failure& of_path = paths_[lane->path]->failure;
      if (lane->served && of_path.code == Errc::host_lost) return part(of_path);
      if (lane->served || lane->state == Lane::State::down) continue;
      if (lane->failure && !(lane->told && !started_)) {
        give_up(*lane, lane->failure.reason);
      } else if (paths_[lane->path]->state() == Path::State::ended && dials_) {
        drop(*lane, paths_[lane->path]->failure.reason);
      } else if (lane->state == Lane::State::up && !dials_ && !std::exchange(lane->told, true)) {
        paths_[lane->path]->send({.type = Note::Type::rail_up, .serial = lane->serial});
      }
    }
  }

  void ask_for_rails(std::size_t path, bool exclusive) {
    for (const TransportSlot* const slot : shared_) {
      if (slot->capabilities.exclusive != exclusive) continue;
      const Lane& lane = add_lane(path, slot->capabilities, ++last_serial_);
      paths_[path]->send({.type = Note::Type::dial, .serial = lane.serial}, slot->capabilities.name);
    }
  }

  /// An exclusive transport is tried first, and alone. If it fails, every other is tried on every path.
  void choose_rails() {
    const auto connected = [](const auto& lane) { return lane->state == Lane::State::up && lane->peer_up; };
    const auto exclusive = [](const auto& lane) {
      return lane->capabilities.exclusive && lane->state != Lane::State::down;
    };
    const auto& lanes = bundle_.lanes;
    bool waiting = false;
    for (std::size_t index = 0; index < paths_.size(); ++index) {
      Path& path = *paths_[index];
      if (path.state() == Path::State::ended) continue;
      if (path.has_terms && !std::exchange(tried_exclusive_, true)) ask_for_rails(index, true);
      if (std::any_of(lanes.begin(), lanes.end(), exclusive)) continue;
      if (path.has_terms && !std::exchange(path.has_rails, true)) ask_for_rails(index, false);
      waiting |= !path.has_terms;
    }
    const auto ready = static_cast<std::size_t>(std::count_if(lanes.begin(), lanes.end(), connected));
    waiting |= ready + bundle_.count(Lane::State::down) < lanes.size();
    if (ready == 0) return waiting || first_path_ == nullptr ? void() : fail_for_want_of_rails();
    if (waiting && !impatient_) {
      // A dead address or device must not hold up the rails that work.
      if (!patience_.running())
        patience_.set_in(std::min<Duration>(engine_.options.handshake_timeout / 4, std::chrono::seconds{3}));
      return;
    }
    // On one path, so that they arrive in order.
    Path& path = *paths_[(*std::find_if(lanes.begin(), lanes.end(), connected))->path];
    for (const auto& lane : lanes) {
      if (!connected(lane)) continue;
      serve(*lane);
      path.send({.type = Note::Type::use, .serial = lane->serial});
    }
    path.send({.type = Note::Type::start});
    start();
  }

  void fail_for_want_of_rails() {
    if (first_path_->state() == Path::State::ended) return part(first_path_->failure);
    std::string reasons;
    for (const Fallback& fallback : fallbacks_)
      append_item(reasons, fallback.what + ": " + fallback.reason, "; ");
    part({Errc::no_transport, "no rail could be set up (" + reasons + ")"});
  }

  bool start() {
    if (bundle_.count(Lane::State::in_service) == 0) return false;
    for (const auto& lane : bundle_.lanes) {
      if (!lane->served && lane->state != Lane::State::down)
        drop(*lane, "the rail to " + lane->address + " did not connect in time");
    }
    for (const auto& path : paths_) {
      if (path->failure && path->state() == Path::State::ended)
        fallbacks_.push_back({path->target.name, path->failure.reason});
    }
    // Nothing is faster than an exclusive rail.
    const auto exclusive = [](const auto& lane) { return lane->served && lane->capabilities.exclusive; };
    if (std::any_of(bundle_.lanes.begin(), bundle_.lanes.end(), exclusive)) fallbacks_.clear();
    deadline_.stop();
    patience_.stop();
    return started_ = true;
  }

  Engine& engine_;
  Link& link_;
  Bundle& bundle_;
  Task& service_;
  const Secret secret_;
  const bool dials_;
  std::vector<std::unique_ptr<Path>> paths_;
  /// The one that the peer's terms first came on.
  const Path* first_path_ = nullptr;
  std::vector<const TransportSlot*> shared_;
  Terms peers_terms_;
  std::uint32_t last_serial_ = 0;
  bool tried_exclusive_ = false;
  bool impatient_ = false;
  bool expired_ = false;
  bool started_ = false;
  std::optional<Farewell> farewell_;
  std::vector<Fallback> fallbacks_;
  Timer deadline_{engine_.timers(), Callback<>::to<&Session::on_deadline>(this)};
  Timer patience_{engine_.timers(), Callback<>::to<&Session::on_patience_over>(this)};
};

}  // namespace headrace::detail
