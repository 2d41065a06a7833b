#pragma once

#include <algorithm>
#include <bitset>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "headrace/channel/connect/nic_lanes.hpp"

namespace headrace::detail {

/// Makes the dialling end's decisions: which rails to ask for, when the channel starts, and when to try again
/// for a rail or an address that was lost.
class Dialler {
 public:
  enum class Outcome : std::uint8_t { waiting, no_rail, lone, striped };

  Dialler(NodeImpl& node, ChannelTasks& tasks, RailSet& rails, RailConnector& connector, NicLanes& nic_lanes,
          const ControlSockets& sockets) noexcept
      : node_{node},
        tasks_{tasks},
        rails_{rails},
        connector_{connector},
        nic_lanes_{nic_lanes},
        sockets_{sockets} {}

  /// An exclusive transport is tried first, and alone. If it fails, every other is tried on every address.
  /// Once this gives `lone` or `striped`, the peer has been told to start.
  Outcome choose_rails(Negotiation::Transports shared, bool reconnects, std::uint32_t connections) {
    const Lanes& lanes = rails_.lanes();
    bool waiting = false;
    bool address_missing = false;
    for (std::size_t index = 0; index < sockets_.size(); ++index) {
      const ControlSocket& socket = *sockets_[index];
      const bool ready = socket.ready();
      if (ready && !tried_exclusive_) {
        tried_exclusive_ = true;
        dial_rails(index, shared, true);
      }
      if (has_exclusive_rail()) continue;
      if (ready && !tried_others_[index]) {
        tried_others_[index] = true;
        dial_rails(index, shared, false);
      }
      waiting |= !ready && socket.state() != ControlSocket::State::ended;
      address_missing |= !ready;
    }
    if (!waiting && !has_exclusive_rail()) add_nic_lanes();
    add_extra_lanes(connections);
    bool waiting_for_extra = false;
    bool waiting_for_nics = false;
    std::size_t count = 0;
    for (const auto& lane : lanes) {
      if (lane->extra() && is_untried(*lane)) connector_.dial(*lane);
      const bool connecting = lane->state() != Lane::State::down && !is_connected(*lane);
      (lane->extra()                   ? waiting_for_extra
       : is_one_of_several_nics(*lane) ? waiting_for_nics
                                       : waiting) |= connecting;
      if (!lane->extra() && is_connected(*lane)) ++count;
    }
    if (count == 0) return waiting || waiting_for_nics ? Outcome::waiting : Outcome::no_rail;
    const bool waits = waiting || waiting_for_extra || (waiting_for_nics && may_wait_for_nics(count));
    if (waits && may_wait_for_more()) return Outcome::waiting;

    // What is missing now may join later.
    const bool lacks_some = waiting || waiting_for_nics || address_missing;
    const bool striped = (count > 1 || lacks_some || reconnects) && !has_exclusive_rail();
    send_start(striped);
    return striped ? Outcome::striped : Outcome::lone;
  }

  /// Keeps trying for what a striped channel lacks, and for a set-up socket of any channel that was reset.
  /// `reopen` dials the set-up socket of the index that it gets.
  template <class Reopen>
  void redial(Negotiation::Transports shared, Reopen reopen) {
    timer_.stop();
    now_ = node_.timers().now();
    if (has_answered_rail()) outage_ = {};
    for (std::size_t index = 0; index < sockets_.size(); ++index) {
      ControlSocket& socket = *sockets_[index];
      if (!rails_.striped() && !socket.rejoin.was_reset()) continue;
      if (socket.state() == ControlSocket::State::connecting && is_due(socket.dialled_at() + attempt_time))
        socket.end({system_code(ETIMEDOUT), "cannot connect to " + socket.name() + ": no answer"});
      if (socket.state() == ControlSocket::State::ended && is_time_to_reopen(socket)) {
        reopen(index);
        socket.redial.on_attempt(now_);
        wake_at(now_ + attempt_time);
      }
      if (!socket.ready() || !rails_.striped()) continue;
      for (const TransportSlot* const slot : shared) {
        if (!slot->capabilities.exclusive) redial(connector_.lane_for(index, *slot));
      }
    }
    if (!rails_.striped()) return;
    add_nic_lanes();
    for (const auto& lane : rails_.lanes()) {
      if (lane->chosen_nics && (lane->state() != Lane::State::down || take_ready_address(*lane)))
        redial(*lane);
    }
  }

  /// Opens or closes extra connections, so that each address has `connections`. Call it after `redial`.
  void adjust_connections(std::uint32_t connections) {
    add_extra_lanes(connections);
    for (const auto& lane : rails_.lanes()) {
      if (!lane->extra()) continue;
      if (lane->connection < connections) {
        keep_open(*lane);
      } else {
        give_back(*lane);
      }
    }
  }

  /// Tells whether the channel has had no rail for too long, though the peer has answered each `dial`.
  [[nodiscard]] bool has_given_up() const noexcept {
    return outage_.length > outage_limit(node_.options.host_timeout) && !rails_.has_healthy_lane();
  }

 private:
  /// A healed link is found within the sum of this and the kernel's second between SYNs.
  static constexpr Duration longest_backoff = std::chrono::milliseconds{500};
  /// A lane that has never worked most likely never will.
  static constexpr Duration longest_backoff_if_never_served = std::chrono::seconds{30};
  static constexpr Duration attempt_time = std::chrono::milliseconds{2100};
  /// NICs that cannot reach each other say so only when their retries end, after seconds.
  static constexpr Duration wait_for_next_nic = std::chrono::milliseconds{200};

  /// Measures a time with no rail. A gap between attempts counts only as far as the network can explain it,
  /// since either end may have been too busy to poll.
  struct Outage {
    Duration length{};
    Instant last_attempt = never;

    void on_attempt(Instant now) noexcept {
      if (last_attempt != never) length += std::min(now - last_attempt, attempt_time + longest_backoff);
      last_attempt = now;
    }
  };

  [[nodiscard]] bool has_answered_rail() const noexcept {
    return std::ranges::any_of(rails_.lanes(), [](const auto& lane) {
      return !lane->extra() && lane->healthy() && lane->schedule.usable;
    });
  }

  bool is_time_to_reopen(ControlSocket& socket) {
    const bool hopeless = socket.rejoin.turned_away() && !rails_.striped();
    return socket.redials_at_once() ||
           is_due(socket.redial.due(now_, hopeless ? longest_backoff_if_never_served : longest_backoff));
  }

  static bool is_connected(const Lane& lane) noexcept {
    return lane.state() == Lane::State::up && lane.setup.acceptor_is_up;
  }

  /// Tells whether the lane is down with no failure behind it.
  static bool is_untried(const Lane& lane) noexcept {
    return lane.state() == Lane::State::down && lane.why_down().empty();
  }

  [[nodiscard]] bool has_exclusive_rail() const noexcept {
    return std::any_of(rails_.lanes().begin(), rails_.lanes().end(), [](const auto& lane) {
      return lane->capabilities.exclusive && lane->state() != Lane::State::down;
    });
  }

  void on_timer() noexcept { tasks_.request_control("it is time to dial"); }

  void wake_at(Instant time) {
    if (time < timer_.due()) timer_.set(time);
  }

  /// Tells whether the time has come. If it has not, there is another control pass when it does.
  bool is_due(Instant time) {
    if (now_ < time) wake_at(time);
    return now_ >= time;
  }

  /// A dead address or device must not hold up for long the rails that work.
  bool may_wait_for_more() {
    now_ = node_.timers().now();
    if (start_by_ == never)
      start_by_ = now_ + std::min<Duration>(node_.options.handshake_timeout / 4, std::chrono::seconds{10});
    return !is_due(start_by_);
  }

  /// `connected` counts the rails so far. The wait starts again with each.
  bool may_wait_for_nics(std::size_t connected) {
    now_ = node_.timers().now();
    if (connected > most_connected_) last_connected_at_ = now_;
    most_connected_ = std::max(most_connected_, connected);
    return !is_due(last_connected_at_ + wait_for_next_nic);
  }

  [[nodiscard]] bool is_one_of_several_nics(const Lane& lane) const noexcept {
    return lane.nics() && std::ranges::any_of(rails_.lanes(), [](const auto& other) {
             return other->chosen_nics.has_value();
           });
  }

  [[nodiscard]] std::optional<std::size_t> ready_address() const noexcept {
    const auto ready = std::ranges::find_if(sockets_, [](const auto& socket) { return socket->ready(); });
    if (ready == sockets_.end()) return std::nullopt;
    return static_cast<std::size_t>(ready - sockets_.begin());
  }

  /// It gives false if there is none.
  bool take_ready_address(Lane& lane) const noexcept {
    const auto index = ready_address();
    if (index) lane.address_index = *index;
    return index.has_value();
  }

  void add_nic_lanes() {
    const auto index = ready_address();
    if (!index) return;
    nic_lanes_.add_aligned(*sockets_[*index]);
    for (const auto& lane : rails_.lanes()) {
      if (lane->chosen_nics && is_untried(*lane) && take_ready_address(*lane)) connector_.dial(*lane);
    }
  }

  void dial_rails(std::size_t address_index, Negotiation::Transports shared, bool exclusive) {
    for (const TransportSlot* const slot : shared) {
      if (slot->capabilities.exclusive == exclusive)
        connector_.dial(connector_.lane_for(address_index, *slot));
    }
  }

  /// All of these messages go on one socket, so that they arrive in order.
  void send_start(bool striped) {
    ControlSocket* socket = nullptr;
    for (const auto& lane : rails_.lanes()) {
      if (!is_connected(*lane)) continue;
      if (socket == nullptr) socket = sockets_[lane->address_index].get();
      connector_.use(*lane);
      socket->send({.type = ControlMessage::Type::use, .serial = lane->setup.serial});
    }
    socket->send({.type = ControlMessage::Type::start, .code = striped});
    timer_.stop();
  }

  /// An address gets extra connections only once its first works.
  void add_extra_lanes(std::uint32_t connections) {
    // NOLINTNEXTLINE(modernize-loop-convert): the list grows behind the index.
    for (std::size_t index = 0; index < rails_.lanes().size(); ++index) {
      const Lane& first = *rails_.lanes()[index];
      if (first.extra() || !first.capabilities.parallel_connections) continue;
      if (!first.healthy() && !is_connected(first)) continue;
      for (std::uint32_t connection = 1; connection < connections; ++connection)
        connector_.extra_lane_for(first, connection);
    }
  }

  void keep_open(Lane& extra) {
    advance_setup(extra);
    if (extra.state() != Lane::State::down || !extra.first->healthy() ||
        !sockets_[extra.address_index]->ready())
      return;
    if (!is_untried(extra) && !is_due(extra.redial.due(now_, longest_backoff_if_never_served))) return;
    extra.redial.on_attempt(now_);
    connector_.dial(extra);
  }

  void give_back(Lane& extra) {
    extra.redial = {};
    if (extra.in_setup()) connector_.time_out(extra);
    if (extra.healthy() && !extra.retiring()) rails_.start_retiring(extra);
  }

  void advance_setup(Lane& lane) {
    if (is_connected(lane)) {
      connector_.use(lane);
      // It may take over from a last rail that has just failed.
      tasks_.request_control("a rail came into service");
    }
    // The time counts only once there is a rail. Until then it is the peer that has yet to poll.
    if (lane.in_setup() && lane.has_rail() && is_due(lane.setup.began + attempt_time))
      connector_.time_out(lane);
  }

  void redial(Lane& lane) {
    advance_setup(lane);
    const bool has_rail = rails_.has_healthy_lane();
    const Duration longest =
        lane.has_served() || !has_rail ? longest_backoff : longest_backoff_if_never_served;
    if (lane.state() == Lane::State::down && is_due(lane.redial.due(now_, longest))) {
      lane.redial.on_attempt(now_);
      if (!has_rail) outage_.on_attempt(now_);
      connector_.dial(lane);
    }
  }

  NodeImpl& node_;
  ChannelTasks& tasks_;
  RailSet& rails_;
  RailConnector& connector_;
  NicLanes& nic_lanes_;
  const ControlSockets& sockets_;
  bool tried_exclusive_ = false;
  /// This marks the addresses to which the other transports have been dialled.
  std::bitset<max_addresses> tried_others_;
  Outage outage_;
  Instant now_;
  Instant start_by_ = never;
  std::size_t most_connected_ = 0;
  Instant last_connected_at_;
  Timer timer_{node_.timers(), Callback<>::to<&Dialler::on_timer>(this)};
};

}  // namespace headrace::detail
