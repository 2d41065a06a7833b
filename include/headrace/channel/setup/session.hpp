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

#include "headrace/channel/protocol/sender.hpp"
#include "headrace/channel/setup/dialler.hpp"

namespace headrace::detail {

/// A channel's set-up sockets: the handshake over them, and what they tell of the peer's end.
class Session {
 public:
  /// How the peer went, and how many messages it said had arrived.
  struct Farewell {
    Failure failure;
    std::optional<std::uint64_t> arrived;
  };

  /// The dialling end.
  Session(Engine& engine, ChannelImpl& link, Bundle& bundle, Task& service, std::vector<Target> targets)
      : Session{engine, link, bundle, service, make_secret(), true} {
    for (Target& target : targets)
      paths_.push_back(std::make_unique<Path>(engine_, service_, std::move(target)));
    dialler_.emplace(engine_, bundle_, rigger_, paths_, service_);
  }

  /// The accepting end.
  Session(Engine& engine, ChannelImpl& link, Bundle& bundle, Task& service, const Secret& secret)
      : Session{engine, link, bundle, service, secret, false} {
    engine_.sessions.insert(secret_[0], this);
    deadline_.set_in(engine_.options.handshake_timeout);
  }

  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  ~Session() {
    if (!dialler_) engine_.sessions.erase(secret_[0]);
  }

  [[nodiscard]] bool started() const noexcept { return rigger_.started(); }
  [[nodiscard]] const Terms& peers_terms() const noexcept { return peers_terms_; }
  [[nodiscard]] const std::optional<Farewell>& farewell() const noexcept { return farewell_; }

  /// The transports and the addresses that give no rails.
  [[nodiscard]] std::vector<Fallback> fallbacks() const {
    std::vector<Fallback> all = unshared_;
    for (const auto& path : paths_) {
      if (path && !path->has_terms && path->failure) all.push_back({path->target.name, path->failure.reason});
    }
    return all;
  }

  /// What the handshake is waiting for.
  [[nodiscard]] const char* phase() const noexcept {
    if (!bundle_.lanes().empty()) return "setting up the rails";
    const bool reached = any_path([](const Path& path) {
      return path.state() == Path::State::greeting || path.state() == Path::State::open;
    });
    return reached ? "waiting for its answer to the handshake" : "connecting";
  }

  /// These two take a connection whose hello names this session. False if it has no place here.
  /// With `trouble` the rail is given up, and the peer told why.
  bool join_rail(const Hello& hello, Fd socket, const Failure& trouble) {
    Lane* const lane =
        same_secret(hello.secret, secret_) && !farewell_ ? bundle_.find(hello.serial) : nullptr;
    if (lane == nullptr || lane->state != Lane::State::connecting ||
        !same_secret(hello.proof, lane->run.secret))
      return false;
    lane->rail->adopt_socket(std::move(socket));
    if (trouble) lane->on_down(trouble);
    return true;
  }

  bool join(const Hello& hello, const Hello& welcome, Fd socket) {
    if (!same_secret(hello.secret, secret_) || farewell_ || hello.serial >= max_addresses) return false;
    if (hello.serial >= paths_.size()) paths_.resize(hello.serial + 1);
    // It replaces one that the dialler has lost, whether or not this end has noticed.
    Path& path = *(paths_[hello.serial] = std::make_unique<Path>(engine_, service_, Target{}));
    path.accept(std::move(socket), welcome);
    send_terms(path);
    return true;
  }

  /// Takes a note that came as a frame. It is acted on later, outside the rail's callback.
  bool queue_note(ConstBytes body) {
    const std::optional<ControlMessage> note =
        body.size() >= sizeof(ControlMessage) ? body_as<ControlMessage>(body.first(sizeof(ControlMessage)))
                                              : std::nullopt;
    if (!note || note->length > ControlMessage::max_text ||
        body.size() != sizeof(ControlMessage) + note->length || notes_.size() > mib)
      return false;
    notes_.append(body);
    engine_.schedule(service_);
    return true;
  }

  /// Whether the peer answered the last roll call on this path. It makes another.
  bool peer_has_polled(std::size_t index) {
    Path& path = *paths_[index];
    if (path.state() == Path::State::open && !std::exchange(path.called, true))
      path.send({.type = ControlMessage::Type::roll_call});
    return std::exchange(path.present, false);
  }

  /// Acts on whatever is new on the paths and the lanes.
  void advance() {
    if (farewell_) return;
    if (dialler_ && paths_.front()->state() == Path::State::idle) {
      deadline_.set_in(engine_.options.handshake_timeout);
      for (const auto& path : paths_) dial(*path);
    }
    read_notes();
    if (!any_path([&](const Path& path) {
          return started() ? path.state() == Path::State::open : path.state() != Path::State::ended;
        })) {
      part(last_failure());
    }
    if (farewell_) return;
    if (started()) knock_after_closings();
    if (!rigger_.tend()) return part(bad_record("an invalid set-up note"));
    if (dialler_ && !started()) choose_rails();
    if (dialler_ && bundle_.striped()) dialler_->redial(shared_, [&](Path& path) { dial(path); });
    // Last, since what has arrived in time may have been read only now.
    if (expired_ && !started()) {
      part({Errc::handshake_timeout,
            "the handshake timed out after " + format_duration(engine_.options.handshake_timeout)});
    }
  }

  void say_bye(const Failure& why, std::uint64_t arrived) {
    const bool own_code = is_errc(why.code);
    const auto code =
        static_cast<std::uint8_t>(own_code ? why.code.value() : static_cast<int>(Errc::peer_lost));
    for (const auto& path : paths_) {
      if (path) path->send({.type = ControlMessage::Type::bye, .code = code, .words = {arrived}}, why.reason);
    }
  }

 private:
  Session(Engine& engine, ChannelImpl& link, Bundle& bundle, Task& service, const Secret& secret, bool dials)
      : engine_{engine},
        bundle_{bundle},
        service_{service},
        secret_{secret},
        rigger_{engine, link, bundle, paths_, secret_, dials} {}

  template <class Test>
  [[nodiscard]] bool any_path(Test test) const {
    return std::any_of(paths_.begin(), paths_.end(), [&](const auto& path) { return path && test(*path); });
  }

  /// The most telling of the paths' ends: the peer's own closing beats a silence or a refusal.
  [[nodiscard]] Failure last_failure() const {
    // The path that the peer closed has been dialled again since, and no longer tells of it.
    if (any_path([](const Path& path) { return path.knocked && path.lost_host(); }))
      return {Errc::peer_lost, "it closed the connection"};
    Failure chosen{Errc::host_lost, "none of its addresses answers"};
    int rank = 0;
    for (const auto& path : paths_) {
      const int own = !path || !path->failure                               ? 0
                      : path->failure.code == Errc::wrong_key && !started() ? 4
                      : path->failure.code == Errc::peer_lost               ? 3
                      : path->has_terms                                     ? 2
                                                                            : !started();
      if (own > rank) chosen = path->failure;
      rank = std::max(rank, own);
    }
    return chosen;
  }

  void part(Failure why, std::optional<std::uint64_t> arrived = {}) {
    if (!farewell_) farewell_ = {std::move(why), arrived};
  }

  void knock_after_closings() {
    for (const auto& path : paths_) {
      if (!path || path->state() != Path::State::ended || std::exchange(path->mourned, true)) continue;
      if (!path->has_terms || path->failure.code != Errc::peer_lost) continue;
      for (const auto& other : paths_) {
        if (other) other->knock();
      }
    }
  }

  void on_deadline() noexcept {
    expired_ = true;
    engine_.schedule(service_);
  }

  void dial(Path& path) {
    const auto index =
        std::find_if(paths_.begin(), paths_.end(), [&](const auto& other) { return other.get() == &path; }) -
        paths_.begin();
    path.dial({.kind = started() ? Hello::Kind::rejoin : Hello::Kind::path,
               .serial = static_cast<std::uint32_t>(index),
               .secret = secret_});
    send_terms(path);
  }

  void send_terms(Path& path) {
    std::string names;
    for (const TransportSlot& slot : engine_.transports()) {
      if (slot.driver) append_item(names, slot.capabilities.name);
    }
    const Options& options = engine_.options;
    path.send({.type = ControlMessage::Type::terms,
               .code = options.schedule.mode == ScheduleMode::offload_first,
               .serial = static_cast<std::uint32_t>(options.schedule.cpu_budget * 1e6),
               .words = {options.max_unread_bytes, options.max_announcements}},
              names);
  }

  void read_notes() {
    bool valid = true;
    for (const auto& path : paths_) {
      while (const auto received = path && valid && !farewell_ ? path->take() : std::nullopt)
        valid = on_note(*path, received->note, received->text);
    }
    while (const auto received = valid && !farewell_ ? take_control_message(notes_) : std::nullopt) {
      valid = bundle_.striped() && rigger_.on_note(received->note, received->text);
    }
    if (!valid) part(bad_record("an invalid set-up note"));
  }

  /// False for an invalid note.
  bool on_note(Path& path, const ControlMessage& note, const std::string& text) {
    if (text.size() > ControlMessage::max_text) return false;
    if (note.type == ControlMessage::Type::bye) {
      on_bye(note, printable(text));
      return true;
    }
    if (note.type == ControlMessage::Type::terms || !path.has_terms) return on_terms(path, note, text);
    if (note.type == ControlMessage::Type::roll_call) path.send({.type = ControlMessage::Type::present});
    if (note.type == ControlMessage::Type::present) path.present = std::exchange(path.called, false);
    const bool only_a_sign =
        note.type >= ControlMessage::Type::knock && note.type <= ControlMessage::Type::present;
    // A slower path may still bring notes about the rails that the start dropped.
    if (started() || only_a_sign) return true;
    if (note.type != ControlMessage::Type::start) return rigger_.on_note(note, text);
    const auto serving = std::count_if(bundle_.lanes().begin(), bundle_.lanes().end(), [](const auto& lane) {
      return lane->state == Lane::State::in_service;
    });
    if (dialler_ || serving == 0 || (serving > 1 && note.code == 0)) return false;
    start(note.code != 0);
    return true;
  }

  void on_bye(const ControlMessage& note, const std::string& text) {
    const auto code = static_cast<Errc>(note.code);
    const bool passed_on = code == Errc::aborted || code == Errc::protocol_violation ||
                           code == Errc::no_transport || code == Errc::handshake_timeout;
    if (code == Errc::closed) return part({code, "it closed the channel"}, note.words[0]);
    part({passed_on ? code : Errc::peer_lost, "it ended the channel, saying: " + text});
  }

  bool on_terms(Path& path, const ControlMessage& note, const std::string& text) {
    if (note.type != ControlMessage::Type::terms || std::exchange(path.has_terms, true)) return false;
    if (peer_) {
      if (!same_secret(path.peer, *peer_)) {
        part({Errc::bad_address,
              path.target.name + " is another node than the rest, and a list must name addresses of one"});
      }
      return true;
    }
    peer_ = path.peer;
    peers_terms_ = {note.words[0], note.words[1]};
    if (note.code != 0) peers_cpu_budget_ = note.serial / 1e6;
    const std::vector<std::string_view> offered = split_list(text);
    for (const TransportSlot& slot : engine_.transports()) {
      const std::string name{slot.capabilities.name};
      if (!slot.driver) {
        unshared_.push_back({name, slot.why_not.reason});
      } else if (std::find(offered.begin(), offered.end(), name) == offered.end()) {
        unshared_.push_back({name, "the peer has only " + printable(text)});
      } else {
        shared_.push_back(&slot);
      }
    }
    return true;
  }

  void choose_rails() {
    const Dialler::Progress progress = dialler_->choose_rails(shared_);
    if (progress == Dialler::Progress::waiting) return;
    if (progress != Dialler::Progress::hopeless) return start(progress == Dialler::Progress::striped);
    std::string reasons;
    for (const Fallback& fallback : fallbacks())
      append_item(reasons, fallback.what + ": " + fallback.reason, "; ");
    for (const auto& lane : bundle_.lanes())
      append_item(reasons, std::string{lane->capabilities.name} + ": " + lane->why_down, "; ");
    part({Errc::no_transport, "no rail could be set up (" + reasons + ")"});
  }

  void start(bool striped) {
    deadline_.stop();
    rigger_.start();
    // A frame of a striped channel may have to move to any rail that it will ever have.
    std::size_t eager_limit = std::numeric_limits<std::size_t>::max();
    for (const auto& lane : bundle_.lanes()) {
      if (lane->served) eager_limit = std::min(eager_limit, lane->capabilities.eager_limit);
    }
    for (const TransportSlot* const slot : shared_) {
      if (striped && !slot->capabilities.exclusive)
        eager_limit = std::min(eager_limit, slot->capabilities.eager_limit);
    }
    // The receiver's cores may be the precious ones, so its wish to spare them counts too.
    const ScheduleOptions& own = engine_.options.schedule;
    const ScheduleMode mode =
        own.mode == ScheduleMode::fastest && peers_cpu_budget_ ? ScheduleMode::offload_first : own.mode;
    const double own_budget = own.mode == ScheduleMode::offload_first ? own.cpu_budget : 1;
    bundle_.scheduler().configure(mode, std::min(own_budget, peers_cpu_budget_.value_or(1)),
                                  engine_.timers().now());
    if (striped && (own.mode == ScheduleMode::offload_first || peers_cpu_budget_)) engine_.time_cpu_rails();
    bundle_.start(striped, eager_limit);
  }

  Engine& engine_;
  Bundle& bundle_;
  Task& service_;
  const Secret secret_;
  Paths paths_;
  Rigger rigger_;
  std::optional<Dialler> dialler_;
  /// Notes that came as frames.
  ByteQueue notes_;
  /// The listener's identity, once the peer's terms have come.
  std::optional<Secret> peer_;
  Terms peers_terms_;
  /// Set if the peer runs `ScheduleMode::offload_first`.
  std::optional<double> peers_cpu_budget_;
  std::vector<const TransportSlot*> shared_;
  std::vector<Fallback> unshared_;
  bool expired_ = false;
  std::optional<Farewell> farewell_;
  Timer deadline_{engine_.timers(), Callback<>::to<&Session::on_deadline>(this)};
};

}  // namespace headrace::detail
