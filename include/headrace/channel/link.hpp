#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "headrace/channel/protocol/receiver.hpp"
#include "headrace/channel/protocol/sender.hpp"
#include "headrace/channel/protocol/windows.hpp"
#include "headrace/channel/setup/session.hpp"

namespace headrace::detail {

/// What a channel is: its parts, and its life from the handshake to the end.
class Link {
 public:
  Link(Engine& engine, std::vector<Target> targets) : Link{engine, true} {
    for (const Target& target : targets) append_item(peer_, target.name, ",");
    session_.emplace(engine, *this, bundle_, setup_, std::move(targets));
    engine.schedule(setup_);
  }

  /// The accepting end. `on_settled` is scheduled when the handshake is over, one way or the other.
  Link(Engine& engine, const Hello& hello, Fd socket, Task& on_settled) : Link{engine, false} {
    peer_ = remote_address(socket).text();
    on_settled_ = &on_settled;
    session_.emplace(engine, *this, bundle_, setup_, hello.secret);
    session_->join(hello, std::move(socket));
  }

  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { abandon(); }

  [[nodiscard]] bool started() const noexcept { return started_; }
  [[nodiscard]] bool ended() const noexcept { return static_cast<bool>(ending_); }
  [[nodiscard]] const Failure& ending() const noexcept { return ending_; }

  bool try_send(std::uint64_t tag, ConstBytes bytes) {
    return state_ == ChannelState::open && sender_.try_send(tag, bytes);
  }

  void receive(Op& op) { receiver_.submit(op); }

  /// Takes a send, a write or a read.
  void submit(Op& op) noexcept {
    if (state_ <= ChannelState::open) return sender_.submit(op);
    engine_.end(op, ended() ? ending_.code : make_error_code(Errc::closed));
  }

  void await_ready(Op& op) noexcept {
    if (!started_ && !ended()) return waiters_.push_back(op);
    engine_.end(op, state_ == ChannelState::failed || !started_ ? ending_.code : no_error());
  }

  void flush(Op& op) noexcept { ended() ? engine_.end(op, delivery_) : sender_.submit(op); }

  void close(Op& op) {
    if (ended()) return engine_.end(op, delivery_);
    waiters_.push_back(op);
    if (std::exchange(closing_, true)) return;
    state_ = ChannelState::closing;
    receiver_.stop(Errc::cancelled, Errc::closed);
    receiver_.refuse_announcements();
    windows_.refuse_all();
    engine_.schedule(service_);
  }

  void expose(Exposure& exposure) {
    if (!ended()) windows_.add(exposure);
  }

  void revoke(Exposure& exposure) {
    windows_.remove(exposure);
    give_grace([&] { return exposure.users.empty(); }, "a window was revoked during a transfer");
  }

  /// Returns with the op ended.
  void cancel(Op& op) {
    // A grant alone begins nothing: the op is still in line for its first chunk.
    if (op.stage == Op::Stage::moving && op.started == 0 && op.Hook<Queued>::linked())
      op.stage = Op::Stage::announced;
    if (op.stage == Op::Stage::moving || op.kind == Op::Kind::close) {
      give_grace([&] { return op.ended(); }, "a request was cancelled after its transfer had begun", &op);
    } else if (op.kind == Op::Kind::recv) {
      receiver_.end_waiting(op, Errc::cancelled);
    } else {
      sender_.cancel(op);
    }
  }

  [[nodiscard]] Stats stats() const {
    Stats stats;
    stats.peer = peer_;
    stats.state = state_;
    stats.error = ending_.code;
    stats.reason = session_ && !started_ ? peer_ + ": " + session_->phase() : ending_.reason;
    stats.messages_sent = transfers_.messages_sent;
    stats.messages_received = transfers_.messages_received;
    stats.bytes_copied = stats.bytes_staged = transfers_.bytes_staged;
    stats.fallbacks = session_ ? session_->fallbacks() : fallbacks_;
    bundle_.add_to(stats);
    return stats;
  }

 private:
  friend Lane;

  /// How long the rails may take to deliver what the peer sent before it went.
  static constexpr Duration drain_time = std::chrono::milliseconds{250};

  Link(Engine& engine, bool dials) : engine_{engine}, transfers_{engine, bundle_, service_, dials} {
    engine.at_shutdown(eviction_);
  }

  void abandon() noexcept {
    on_settled_ = nullptr;
    finish({Errc::aborted, "the channel or its node was destroyed"}, {Errc::closed, ""});
  }

  /// Lets the node run until `done`, and takes the channel down if that does not come in time.
  template <class Done>
  void give_grace(Done done, const char* why, Op* cancelled = nullptr) {
    if (done()) return;
    const auto harmless = [&] {
      return cancelled != nullptr && cancelled->kind == Op::Kind::recv &&
             cancelled->stage == Op::Stage::waiting;
    };
    engine_.wait([&](bool) { return done() || harmless(); }, engine_.options.cancel_grace, false);
    // The peer may have withdrawn the message that a receive had matched.
    if (harmless()) receiver_.end_waiting(*cancelled, Errc::cancelled);
    if (done()) return;
    finish({Errc::aborted, why});
    if (cancelled != nullptr && cancelled->error) cancelled->error = Errc::cancelled;
  }

  /// Notes a fault seen inside a rail's callback, where the rail cannot be destroyed.
  [[gnu::noinline, gnu::cold]] bool violate(const char* what) {
    if (!fault_) fault_ = bad_record(what);
    engine_.schedule(setup_);
    return false;
  }

  bool on_frame(Lane& lane, FrameHead head, ConstBytes body) {
    if (!started_ || fault_) [[unlikely]] {
      // The peer's `start` note is still on its way.
      engine_.poller().check_soon();
      return false;
    }
    if (type_of(head) != FrameType::message) return on_control(lane, head, body);
    if (body.size() > ArrivalStore::max_payload || peer_closing_)
      return violate("a message that it must not");
    const Receiver::Verdict verdict = receiver_.on_message(head.word, body);
    if (verdict != Receiver::Verdict::taken)
      return verdict == Receiver::Verdict::invalid && violate("more than its credit");
    lane.frame_bytes_received += body.size();
    return true;
  }

  [[gnu::noinline]] bool on_control(Lane& lane, FrameHead head, ConstBytes body) {
    // The replies that the peer does not read must not pile up without bound.
    const std::uint64_t transfers = std::uint64_t{engine_.options.max_announcements} + transfers_.announced();
    if (bundle_.backlog_bytes() > 256 * transfers + 16 * mib)
      return violate("requests without reading the replies");
    if (!dispatch(head, body)) return violate("an invalid frame");
    if (type_of(head) == FrameType::payload) lane.frame_bytes_received += body.size();
    if (type_of(head) == FrameType::write_inline)
      lane.frame_bytes_received += body.size() - sizeof(WindowRange);
    ++controls_received_;
    if (state_ == ChannelState::closing) engine_.schedule(service_);
    return true;
  }

  bool dispatch(FrameHead head, ConstBytes body) {
    switch (type_of(head)) {
      case FrameType::announce: {
        const auto message = body_as<Announcement>(body);
        return message && !peer_closing_ && receiver_.on_announce(head.word, *message);
      }
      case FrameType::grant: return sender_.on_grant(head.word);
      case FrameType::payload: return transfers_.on_payload(head.word, body);
      case FrameType::withdraw: return receiver_.on_withdraw(head.word);
      case FrameType::write:
      case FrameType::write_inline:
      case FrameType::read: return windows_.on_frame(type_of(head), head.word, body);
      case FrameType::done: return sender_.on_done(head.word, code_of(head));
      case FrameType::credit: return sender_.on_credit(head.word);
      case FrameType::flush:
        bundle_.post(frame_head(FrameType::done, head.word));
        return transfers_.admit(head.word);
      case FrameType::closing:
        peer_closing_ = true;
        state_ = ChannelState::closing;
        sender_.on_closing();
        receiver_.stop(Errc::closed, Errc::closed);
        return true;
      case FrameType::drained: return peer_drained_ = said_closing_;
      default: return false;
    }
  }

  /// The warm path: sends whatever has been waiting.
  void service() {
    if (!started_ || ended()) return;
    bundle_.send_backlog();
    sender_.send_backlog();
    bundle_.send_chunks();
    // Unprompted, so that the peer's close ends even if this end stops polling after its last message.
    if (peer_closing_ && !transfers_.expects_chunks() && !receiver_.holds_announcements() &&
        !std::exchange(said_drained_, true)) {
      bundle_.post(frame_head(FrameType::drained, 0));
    }
    if (closing_) advance_close();
  }

  void advance_close() {
    if (!sender_.drained()) return;
    if (!std::exchange(said_closing_, true)) bundle_.post(frame_head(FrameType::closing, 0));
    if (peer_drained_ && transfers_.empty()) finish({Errc::closed, "the channel was closed"}, {}, true);
  }

  /// The cold path: acts on news of the session and the rails.
  void tend_setup() {
    if (ended()) return;
    if (fault_) return finish(fault_);
    session_->advance();
    if (session_->started() && !started_) start();
    const auto& farewell = session_->farewell();
    const auto failed = [](const auto& lane) { return lane->served && lane->failure; };
    const auto& lanes = bundle_.lanes;
    if (!farewell && std::none_of(lanes.begin(), lanes.end(), failed)) return;
    // The set-up socket and the rails end in any order, and each may have more to tell.
    const bool drained = std::all_of(lanes.begin(), lanes.end(),
                                     [&](const auto& lane) { return !lane->served || failed(lane); });
    if (farewell && (drained || !started_ || farewell->failure.code == Errc::host_lost)) return conclude();
    if (!drain_->running()) drain_->set_in(drain_time);
  }

  void start() {
    started_ = true;
    if (state_ == ChannelState::connecting) state_ = ChannelState::open;
    bundle_.start();
    sender_.start(session_->peers_terms());
    waiters_.for_each([&](Op& op) {
      if (op.kind == Op::Kind::ready) engine_.end(op, no_error());
    });
    engine_.schedule(service_);
    settle();
  }

  void settle() noexcept {
    if (on_settled_ != nullptr) engine_.schedule(*std::exchange(on_settled_, nullptr));
  }

  void on_drain_over() {
    // A caller who polls seldom is still owed what has arrived.
    const std::uint64_t progress = transfers_.messages_received + controls_received_ + stats().bytes_copied;
    if (std::exchange(drain_progress_, progress) != progress) return drain_->set_in(drain_time);
    conclude();
  }

  void conclude() {
    const auto& farewell = session_->farewell();
    const auto& lanes = bundle_.lanes;
    const auto broken = std::find_if(lanes.begin(), lanes.end(),
                                     [](const auto& lane) { return lane->served && lane->failure; });
    if (!farewell || (broken != lanes.end() && (*broken)->failure.code != Errc::peer_lost)) {
      const Lane& lane = **broken;
      return finish({lane.failure.code,
                     "the " + std::string{lane.capabilities.name} + " rail failed: " + lane.failure.reason});
    }
    finish(farewell->failure, {}, farewell->arrived == sender_.messages_posted());
  }

  /// Ends the channel and every request on it. The peer is told `why`, or `told` if that is set.
  void finish(Failure why, const Failure& told = {}, bool all_arrived = false) noexcept {
    if (ended()) return;
    session_->say_bye(told ? told : why, transfers_.messages_received);
    why.reason = peer_ + ": " + why.reason + (started_ ? "" : std::string{", while "} + session_->phase());
    // From here on nothing touches any op's memory.
    bundle_.close();
    fallbacks_ = session_->fallbacks();
    session_.reset();
    drain_.reset();
    eviction_.unlink();
    ending_ = std::move(why);
    const std::error_code code = ending_.code;
    state_ = code == Errc::closed ? ChannelState::closed : ChannelState::failed;

    sender_.end_all(code, all_arrived);
    for (Op* const op : transfers_.all()) transfers_.end(*op, code);
    receiver_.stop(code, code);
    receiver_.refuse_announcements();
    windows_.remove_all();
    delivery_ = all_arrived && !sender_.lost_any() ? no_error() : code;
    waiters_.for_each([&](Op& op) { engine_.end(op, op.kind == Op::Kind::close ? delivery_ : code); });
    service_.unlink();
    setup_.unlink();
    settle();
  }

  Engine& engine_;
  ChannelState state_ = ChannelState::connecting;
  bool started_ = false;
  bool closing_ = false;
  bool said_closing_ = false;
  bool peer_closing_ = false;
  bool said_drained_ = false;
  bool peer_drained_ = false;
  Failure fault_;
  Task service_{Callback<>::to<&Link::service>(this)};
  Task setup_{Callback<>::to<&Link::tend_setup>(this)};
  Task eviction_{Callback<>::to<&Link::abandon>(this)};
  Bundle bundle_{engine_, service_};
  Transfers transfers_;
  Sender sender_{engine_, bundle_, transfers_, service_};
  Receiver receiver_{engine_, bundle_, transfers_};
  Windows windows_{engine_, bundle_, transfers_, *this};
  /// These two refer to the node's poller, and go when the channel ends.
  std::optional<Session> session_;
  std::optional<Timer> drain_{std::in_place, engine_.timers(), Callback<>::to<&Link::on_drain_over>(this)};
  std::uint64_t controls_received_ = 0;
  std::uint64_t drain_progress_ = 0;
  /// `ready` and `close` requests.
  List<Op, Queued> waiters_;
  Task* on_settled_ = nullptr;
  std::string peer_;
  Failure ending_;
  /// What a flush or a close gives once the channel has ended.
  std::error_code delivery_;
  std::vector<Fallback> fallbacks_;
};

inline void Lane::on_up() {
  state = State::up;
  link.engine_.schedule(link.setup_);
}

inline void Lane::on_down(Failure why) {
  failure = std::move(why);
  link.engine_.schedule(link.setup_);
}

inline bool Lane::on_frame(FrameHead head, ConstBytes body) { return link.on_frame(*this, head, body); }

inline const Segments* Lane::claim(ChunkPlace place, std::size_t length) {
  Op* const op = length != 0 && !link.fault_ ? link.transfers_.claim(place, length) : nullptr;
  if (op == nullptr) {
    link.violate("a chunk that has no place");
    return nullptr;
  }
  claimed.push({op, place.offset, length});
  return &op->memory;
}

inline void Lane::on_placed() {
  const Chunk chunk = claimed.pop();
  chunk_bytes_received += chunk.length;
  link.transfers_.placed(*chunk.op, chunk.length);
}

inline void Lane::on_released() {
  const Chunk chunk = posted.pop();
  chunk_bytes_sent += chunk.length;
  link.transfers_.sent(*chunk.op, chunk.length);
}

inline void Lane::on_room() { link.engine_.schedule(link.service_); }

inline bool Lane::expects_chunks() const noexcept { return link.transfers_.expects_chunks(); }

inline bool Lane::expects_more() noexcept {
  return !claimed.empty() && (link.transfers_.receiving() > 1 || claimed.back().op->started < claimed.back().op->size);
}

}  // namespace headrace::detail
