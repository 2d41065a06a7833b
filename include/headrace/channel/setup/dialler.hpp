#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "headrace/channel/setup/rigger.hpp"

namespace headrace::detail {

/// The dialling end's decisions: which rails to ask for, when the channel starts, and when to try again
/// for a rail or an address that was lost.
class Dialler {
 public:
  using Transports = std::span<const TransportSlot* const>;
  enum class Progress : std::uint8_t { waiting, hopeless, lone, striped };

  Dialler(Engine& engine, Bundle& bundle, Rigger& rigger, Paths& paths, Task& service) noexcept
      : engine_{engine}, bundle_{bundle}, rigger_{rigger}, paths_{paths}, service_{service} {}

  /// An exclusive transport is tried first, and alone. If it fails, every other is tried on every path.
  /// Once it gives `lone` or `striped`, the peer has been told to start.
  Progress choose_rails(Transports shared) {
    const Lanes& lanes = bundle_.lanes();
    const auto exclusive = [](const auto& lane) {
      return lane->capabilities.exclusive && lane->state != Lane::State::down;
    };
    const auto pending = [](const auto& lane) {
      return lane->state != Lane::State::down && !connected(lane);
    };
    bool waiting = false;
    bool missing = false;
    for (std::size_t index = 0; index < paths_.size(); ++index) {
      Path& path = *paths_[index];
      const bool ready = path.has_terms && path.state() == Path::State::open;
      if (ready && !std::exchange(tried_exclusive_, true)) ask_for_rails(index, shared, true);
      if (std::any_of(lanes.begin(), lanes.end(), exclusive)) continue;
      if (ready && !std::exchange(path.has_rails, true)) ask_for_rails(index, shared, false);
      waiting |= !ready && path.state() != Path::State::ended;
      missing |= !ready;
    }
    waiting |= std::any_of(lanes.begin(), lanes.end(), pending);
    const auto count = std::count_if(lanes.begin(), lanes.end(), connected);
    if (count == 0) return waiting ? Progress::waiting : Progress::hopeless;
    if (waiting && patient()) return Progress::waiting;

    // What is missing now may join later.
    const bool striped =
        (count > 1 || waiting || missing) && std::none_of(lanes.begin(), lanes.end(), exclusive);
    // On one path, so that the notes arrive in order.
    Path& path = *paths_[(*std::find_if(lanes.begin(), lanes.end(), connected))->path];
    for (const auto& lane : lanes) {
      if (!connected(lane)) continue;
      rigger_.serve(*lane);
      path.send({.type = ControlMessage::Type::use, .serial = lane->run.serial});
    }
    path.send({.type = ControlMessage::Type::start, .code = striped});
    timer_.stop();
    return striped ? Progress::striped : Progress::lone;
  }

  /// Keeps trying for what a striped channel lacks. `reopen` dials a path again.
  template <class Reopen>
  void redial(Transports shared, Reopen reopen) {
    timer_.stop();
    now_ = engine_.timers().now();
    for (std::size_t index = 0; index < paths_.size(); ++index) {
      Path& path = *paths_[index];
      if (path.state() == Path::State::connecting && reached(path.began + attempt_time)) {
        path.end({system_code(ETIMEDOUT), "cannot connect to " + path.target.name + ": no answer"});
      }
      if (path.state() == Path::State::ended && reached(path.redial.due(now_, longest_wait))) {
        reopen(path);
        path.redial.on_try(now_);
        reached(now_ + attempt_time);
      }
      if (path.state() != Path::State::open || !path.has_terms) continue;
      for (const TransportSlot* const slot : shared) {
        if (!slot->capabilities.exclusive) redial(rigger_.lane_for(index, *slot));
      }
    }
  }

 private:
  /// A healed link is found within the sum of this and the kernel's second between SYNs.
  static constexpr Duration longest_wait = std::chrono::milliseconds{500};
  static constexpr Duration attempt_time = std::chrono::milliseconds{2100};

  static bool connected(const std::unique_ptr<Lane>& lane) noexcept {
    return lane->state == Lane::State::up && lane->run.peer_up;
  }

  void on_timer() noexcept { engine_.schedule(service_); }

  /// Whether the time has come. If not, there is another look when it does.
  bool reached(Instant time) {
    if (now_ < time && time < timer_.due()) timer_.set(time);
    return now_ >= time;
  }

  /// A dead address or device must not hold up the rails that work.
  bool patient() {
    now_ = engine_.timers().now();
    if (patient_until_ == never) {
      patient_until_ =
          now_ + std::min<Duration>(engine_.options.handshake_timeout / 4, std::chrono::seconds{10});
    }
    return !reached(patient_until_);
  }

  void ask_for_rails(std::size_t path, Transports shared, bool exclusive) {
    for (const TransportSlot* const slot : shared) {
      if (slot->capabilities.exclusive == exclusive) rigger_.ask(rigger_.lane_for(path, *slot));
    }
  }

  void redial(Lane& lane) {
    if (lane.state == Lane::State::up && lane.run.peer_up) {
      rigger_.serve(lane);
      // It may take over from a last rail that has just failed.
      engine_.schedule(service_);
    }
    // Only once there is a rail: until then it is the peer that has yet to poll.
    if (lane.state <= Lane::State::up && lane.rail && reached(lane.run.began + attempt_time)) {
      rigger_.give_up(lane, "the rail to " + lane.address + " did not connect in time");
    }
    // One that has never worked most likely never will.
    if (lane.state == Lane::State::down &&
        reached(lane.redial.due(now_, lane.served ? longest_wait : std::chrono::seconds{30}))) {
      lane.redial.on_try(now_);
      rigger_.ask(lane);
    }
  }

  Engine& engine_;
  Bundle& bundle_;
  Rigger& rigger_;
  Paths& paths_;
  Task& service_;
  bool tried_exclusive_ = false;
  Instant now_;
  Instant patient_until_ = never;
  Timer timer_{engine_.timers(), Callback<>::to<&Dialler::on_timer>(this)};
};

}  // namespace headrace::detail
