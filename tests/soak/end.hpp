// One end of a route: channel after channel, each of which must close cleanly or die for a reason.
#pragma once

#include <memory>
#include <optional>

#include "soak/round.hpp"

namespace test::soak {

// A channel from its greeting to its close.
template <class Host>
class Conversation {
 public:
  // The listener learns the generation from the greeting, and until then knows only the least it can be.
  explicit Conversation(Line<Host> line)
      : line_{std::move(line)}, window_{line_.channel.expose(line_.stock.window)} {
    said_ = {line_.generation, window_.token().to_bytes(), line_.stock.areas_window.to_bytes(),
             line_.stock.areas_offset};
    out_ = line_.channel.send(control_tag, bytes_of(said_));
    in_ = line_.channel.recv(control_tag, bytes_of(heard_));
  }

  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;

  // The channel goes first, so that its requests end at once.
  ~Conversation() { line_.channel = {}; }

  [[nodiscard]] std::uint64_t generation() const { return line_.generation; }

  // False once the channel has ended.
  bool advance(bool may_post) {
    try {
      if (closing_) return !finish_closing();
      if (!round_ && !finish_greeting()) return true;
      if (may_post && drops()) return false;
      if (round_->advance(may_post)) finish_round();
      return true;
    } catch (const Broken& broken) {
      explain(broken.error);
      return false;
    } catch (const Violation& violation) {
      throw Violation{violation.what() + where()};
    }
  }

  void check_inert() {
    if (line_.channel.flush().wait().error != hr::Errc::forked)
      throw Violation{"a forked child could use its parent's channel"};
  }

 private:
  struct Greeting {
    std::uint64_t generation = 0;
    hr::WindowToken::Bytes window{};
    hr::WindowToken::Bytes areas_window{};
    std::uint64_t areas_offset = 0;
  };

  [[nodiscard]] RouteBoard& shared() const { return board->route[line_.route]; }

  [[nodiscard]] std::string where() const {
    return " (" + route_name(line_.route) + ", channel " + std::to_string(line_.generation) + ", round " +
           std::to_string(rounds_) + (closing_ ? ", closing)" : ")");
  }

  bool finish_greeting() {
    if (!has_ended(in_) || !has_ended(out_)) return false;
    require_success(in_.wait());
    if (line_.side == 1) line_.generation = heard_.generation;
    require_success(out_.wait());
    line_.peers_window = hr::WindowToken::from_bytes(heard_.window);
    line_.peers_areas_window = hr::WindowToken::from_bytes(heard_.areas_window);
    line_.peers_areas_offset = heard_.areas_offset;
    round_.emplace(line_, 0);
    if (line_.side == 0) ++board->channels;
    return true;
  }

  bool drops() {
    if (sabotaged(Sabotage::death)) return true;
    if (routes[line_.route].steady || !random_.one_in(3000)) return false;
    shared().excuse(line_.generation);
    board->count(Fault::drop);
    return true;
  }

  void finish_round() {
    ++shared().progress;
    count_rails();
    if (!round_->last()) {
      round_.emplace(line_, ++rounds_);
      return;
    }
    closing_ = true;
    line_.cuts_at_start = shared().cuts_over();
    in_ = line_.channel.recv(hr::any_tag, line_.stock.pool);
    out_ = line_.channel.close();
  }

  bool finish_closing() {
    if (!has_ended(out_)) return false;
    if (!in_.cancel().error) throw Violation{"doubled message: one was left after the last round"};
    require_success(out_.wait());
    if (line_.side == 0) ++board->closes;
    return true;
  }

  void count_rails() {
    std::array<std::uint64_t, transport_names.size()> bytes{};
    std::uint64_t failovers = 0;
    for (const hr::RailStats& rail : line_.channel.stats().rails) {
      for (std::size_t kind = 0; kind < bytes.size(); ++kind) {
        if (rail.transport == transport_names[kind]) bytes[kind] += rail.bytes_received;
      }
      failovers += rail.failovers;
    }
    for (std::size_t kind = 0; kind < bytes.size(); ++kind)
      board->transport_bytes[kind] += bytes[kind] - std::exchange(counted_bytes_[kind], bytes[kind]);
    if (line_.side == 0) board->failovers += failovers - std::exchange(counted_failovers_, failovers);
  }

  void explain(std::error_code error) const {
    const hr::ChannelStats stats = line_.channel.stats();
    // A channel is promised failover only once it is set up.
    if (line_.side == 0 && !round_ && shared().cuts != line_.cuts_at_start) shared().excuse(line_.generation);
    // A reset may destroy the peer's last word, which leaves a close in doubt.
    if (closing_ && shared().cuts != line_.cuts_at_start && error == hr::Errc::peer_lost) return;
    // No fault here explains any other code, such as protocol_violation.
    const bool fitting = error == hr::Errc::peer_lost || error == hr::Errc::host_lost ||
                         error == hr::Errc::aborted || error == hr::Errc::closed ||
                         (!round_ && error != hr::Errc::protocol_violation);
    const bool explained = shared().explains(line_.generation);
    if (fitting && explained) return;
    std::string text =
        explained ? "a channel died with the wrong code: " : "a channel died with no fault to explain it: ";
    text += error.message() + ": " + stats.reason;
    for (const hr::Fallback& fallback : stats.fallbacks)
      text += "; " + fallback.what + ": " + fallback.reason;
    throw Violation{text + where()};
  }

  Line<Host> line_;
  WindowOf<Host> window_;
  Random random_ = random_for({line_.route, line_.generation, line_.side});
  Greeting said_;
  Greeting heard_;
  RequestOf<Host> in_;
  RequestOf<Host> out_;
  std::optional<Round<Host>> round_;
  std::uint64_t rounds_ = 0;
  bool closing_ = false;
  std::array<std::uint64_t, transport_names.size()> counted_bytes_{};
  std::uint64_t counted_failovers_ = 0;
};

template <class Host>
class End {
 public:
  End(Host& host, std::size_t route, std::size_t side)
      : host_{host}, route_{route}, side_{side}, stock_{host} {
    if (side == 1) listener_ = once_port_is_free([&] { return host.listen(addresses_of(route)); });
  }

  [[nodiscard]] bool idle() const { return !conversation_; }
  Stock<Host>& stock() { return stock_; }

  void advance(bool may_post) {
    if (!conversation_ && may_post) side_ == 0 ? dial() : accept();
    if (!conversation_ || conversation_->advance(may_post)) return;
    generation_ = conversation_->generation();
    conversation_.reset();
    stock_.wipe();
  }

  void check_inert() {
    if (conversation_) conversation_->check_inert();
  }

 private:
  void dial() {
    RouteBoard& shared = board->route[route_];
    if (board->phase != Phase::running) shared.closed = true;
    // A channel dialled during a fatal fault would be excused for all its life.
    if (shared.closed || shared.doomed != 0) return;
    const std::uint64_t generation = ++shared.generation;
    // An engine dials at once.
    const std::uint64_t cuts = shared.cuts_over();
    begin(host_.connect(addresses_of(route_)), generation, cuts);
  }

  // One at a time, so an end that never learns of a channel's death shows as a hang.
  void accept() {
    if (auto channel = listener_.try_accept())
      begin(std::move(*channel), generation_ + 1, board->route[route_].cuts_over());
  }

  void begin(ChannelOf<Host> channel, std::uint64_t generation, std::uint64_t cuts) {
    stock_.check_wiped();
    conversation_.emplace(Line<Host>{host_, stock_, route_, side_, generation, cuts, std::move(channel)});
  }

  Host& host_;
  std::size_t route_;
  std::size_t side_;
  Stock<Host> stock_;
  ListenerOf<Host> listener_;
  std::uint64_t generation_ = 0;
  std::optional<Conversation<Host>> conversation_;
};

}  // namespace test::soak
