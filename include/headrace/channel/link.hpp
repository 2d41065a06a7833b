#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "headrace/channel/gpu/ipc.hpp"
#include "headrace/channel/protocol/receiver.hpp"
#include "headrace/channel/protocol/sender.hpp"
#include "headrace/channel/protocol/windows.hpp"
#include "headrace/channel/rails/lane_stats.hpp"
#include "headrace/channel/rails/monitor.hpp"
#include "headrace/channel/rails/pacer.hpp"
#include "headrace/channel/setup/session.hpp"

namespace headrace::detail {

/// What a channel is: its parts, and its life from the handshake to the end.
class ChannelImpl {
 public:
  ChannelImpl(Engine& engine, std::vector<Target> targets) : ChannelImpl{engine, true} {
    for (const Target& target : targets) append_item(peer_, target.name, ",");
    session_.emplace(engine, *this, bundle_, setup_, std::move(targets));
    engine.schedule(setup_);
  }

  /// The accepting end. `on_settled` is scheduled when the handshake is over, one way or the other.
  ChannelImpl(Engine& engine, const Hello& hello, const Hello& welcome, Fd socket, Task& on_settled)
      : ChannelImpl{engine, false} {
    peer_ = remote_address(socket).text();
    on_settled_ = &on_settled;
    session_.emplace(engine, *this, bundle_, setup_, hello.secret);
    session_->join(hello, welcome, std::move(socket));
  }

  ChannelImpl(const ChannelImpl&) = delete;
  ChannelImpl& operator=(const ChannelImpl&) = delete;
  ~ChannelImpl() { abandon(); }

  [[nodiscard]] bool started() const noexcept { return started_; }
  [[nodiscard]] bool ended() const noexcept { return static_cast<bool>(ending_); }
  [[nodiscard]] const Failure& ending() const noexcept { return ending_; }

  bool try_send(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    if (state_ != ChannelState::open) return false;
    return priority == Priority::urgent ? try_send_urgently(tag, bytes)
                                        : sender_.try_send(tag, bytes, Priority::bulk);
  }

  void set_flow(const Flow& flow) { pacer_.set_flow(flow); }

  /// Whether the peer can map this node's buffers.
  [[nodiscard]] bool shares_memory() const noexcept {
    return bundle_.lead() != nullptr && bundle_.lead()->capabilities.maps_buffers;
  }

  /// Lets the peer `view` the region, from the next message on. False if it cannot.
  bool export_region(Region& region) {
    return shares_memory() && bundle_.lead()->rail->export_region(region);
  }
  /// Read-only, and valid whatever becomes of the peer. Empty if the peer has freed the region.
  BlockRef import_region(std::uint64_t region) {
    return shares_memory() ? bundle_.lead()->rail->import_region(region) : BlockRef{};
  }

  void receive(Op& op) { receiver_.submit(op); }

  /// Takes a send, a write or a read.
  void submit(Op& op) noexcept {
    if (state_ <= ChannelState::open) return sender_.submit(op);
    engine_.end(op, ended() ? ending_.code : make_error_code(Errc::closed));
  }

  void await_ready(Op& op) noexcept {
    if (!started_ && !ended()) return waiters_.push_back(op);
    engine_.end(op, state_ == ChannelState::failed || !started_ ? ending_.code : success);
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
    if (ipc_) ipc_->stop_caching();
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

  [[nodiscard]] ChannelStats stats() const {
    ChannelStats stats;
    stats.peer = peer_;
    stats.state = state_;
    stats.error = ending_.code;
    stats.reason = session_ && !started_ ? peer_ + ": " + session_->phase() : ending_.reason;
    stats.messages_sent = transfers_.messages_sent;
    stats.messages_received = transfers_.messages_received;
    stats.bytes_copied = stats.bytes_staged = transfers_.bytes_staged;
    stats.fallbacks = session_ ? session_->fallbacks() : fallbacks_;
    add_rail_stats(bundle_, stats);
    gpu_.add_to(stats);
    return stats;
  }

 private:
  friend Lane;

  /// How long the rails may take to deliver what the peer sent before it went.
  static constexpr Duration drain_time = std::chrono::milliseconds{250};

  ChannelImpl(Engine& engine, bool dials)
      : engine_{engine}, transfers_{engine, bundle_, gpu_, service_, dials} {
    engine.at_shutdown(eviction_);
  }

  [[gnu::noinline]] bool try_send_urgently(std::uint64_t tag, ConstBytes bytes) {
    bundle_.note_urgent();
    return sender_.try_send(tag, bytes, Priority::urgent);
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
    // The rails have had their time.
    for (const auto& lane : bundle_.lanes()) {
      if (lane->rail) lane->rail->abandon();
    }
    finish({Errc::aborted, why});
    if (cancelled != nullptr && cancelled->error) cancelled->error = Errc::cancelled;
  }

  // What comes in from the rails: see intake.hpp.
  bool violate(const char* what);
  bool on_frame(Lane& lane, FrameHeader head, ConstBytes body);
  bool on_rail_frame(Lane& lane, FrameHeader head, ConstBytes body);
  bool on_numbered_frame(Lane& lane, FrameHeader head, ConstBytes body);
  bool deliver(Lane& lane, FrameHeader head, ConstBytes body);
  bool on_control(Lane& lane, FrameHeader head, ConstBytes body);
  bool dispatch(FrameHeader head, ConstBytes body);
  // Device memory: see gpu/staging.hpp.
  Ipc& ipc();
  void offer_ipc(FrameHeader head);
  void tend_gpu();
  void land_uploads();

  /// The warm path: sends whatever has been waiting.
  void service() {
    if (!started_ || ended()) return;
    if (gpu_.in_use()) tend_gpu();
    monitor_->send_due();
    bundle_.send_frames();
    sender_.send_backlog();
    // Unprompted, so that the peer's close ends even if this end stops polling after its last message.
    if (peer_closing_ && !transfers_.expects_chunks() && !receiver_.holds_announcements() &&
        !std::exchange(said_drained_, true)) {
      bundle_.post(frame_header(FrameType::drained, 0));
    }
    if (closing_ && sender_.drained() && !std::exchange(said_closing_, true))
      bundle_.post(frame_header(FrameType::closing, 0));
    bundle_.send_frames();
    bundle_.send_chunks();
    monitor_->watch();
    if (!peer_drained_ || !transfers_.empty()) return;
    // One round later, when the last acknowledgements have left.
    std::exchange(all_said_, true) ? finish({Errc::closed, "the channel was closed"}, {}, true)
                                   : engine_.schedule(service_);
  }

  /// The cold path: acts on news of the session and the rails.
  void tend_setup() {
    if (ended()) return;
    if (fault_ || gpu_.fault()) return finish(fault_ ? fault_ : gpu_.fault());
    session_->advance();
    if (session_->started() && !started_) start();
    const auto& farewell = session_->farewell();
    if (!farewell && (!started_ || broken_lane() == nullptr)) {
      if (bundle_.striped()) monitor_->probe_new_lanes();
      return drain_->stop();
    }
    // The set-up socket and the rails end in any order, and each may have more to tell.
    if (farewell && (bundle_.count_healthy() == 0 || !started_ || farewell->failure.code == Errc::host_lost))
      return conclude();
    // A peer that has finished closing shuts its rails, and only its farewell tells that from a failure.
    const bool awaits_farewell =
        !farewell && said_drained_ && broken_lane()->run.failure.code == Errc::peer_lost;
    if (!drain_->running()) drain_->set_in(awaits_farewell ? engine_.options.host_timeout : drain_time);
  }

  /// One that has failed, and whose work no other can take over.
  [[nodiscard]] const Lane* broken_lane() const noexcept {
    const Lane* found = nullptr;
    for (const auto& lane : bundle_.lanes()) {
      if (lane->state != Lane::State::in_service || !lane->run.failure) continue;
      if (found == nullptr || found->run.failure.code == Errc::peer_lost) found = lane.get();
    }
    return found;
  }

  void start() {
    started_ = true;
    direct_ = !bundle_.striped();
    if (state_ == ChannelState::connecting) state_ = ChannelState::open;
    if (bundle_.striped()) monitor_->start_acknowledging();
    pacer_.start();
    sender_.start(session_->peers_terms());
    waiters_.for_each([&](Op& op) {
      if (op.kind == Op::Kind::ready) engine_.end(op, success);
    });
    engine_.schedule(service_);
    settle();
  }

  void settle() noexcept {
    if (on_settled_ != nullptr) engine_.schedule(*std::exchange(on_settled_, nullptr));
  }

  void on_drain_over() {
    // A caller who polls seldom is still owed what has arrived.
    const std::uint64_t progress = transfers_.messages_received + controls_received_ + stats().bytes_received;
    if (std::exchange(drain_progress_, progress) != progress) return drain_->set_in(drain_time);
    conclude();
  }

  void conclude() {
    const auto& farewell = session_->farewell();
    const Lane* const broken = broken_lane();
    // The peer's own word says more than a rail that ended with it, or that it could do without.
    const auto telling = [&](std::error_code code) {
      if (bundle_.striped() && farewell->arrived) return code == Errc::protocol_violation;
      return code != Errc::peer_lost && code != Errc::host_lost;
    };
    if (broken != nullptr && (!farewell || telling(broken->run.failure.code))) {
      const std::string which =
          bundle_.striped() && bundle_.count_healthy() == 0 ? "no rail is left: the " : "the ";
      return finish({broken->run.failure.code, which + std::string{broken->capabilities.name} +
                                                   " rail failed: " + broken->run.failure.reason});
    }
    if (!farewell) return;
    finish(farewell->failure, {}, farewell->arrived == sender_.messages_posted());
  }

  /// Ends the channel and every request on it. The peer is told `why`, or `told` if that is set.
  void finish(Failure why, const Failure& told = {}, bool all_arrived = false) noexcept {
    if (ended()) return;
    // What has left the rails has arrived, though a GPU has yet to take it.
    if (gpu_.in_use()) land_uploads();
    if (ipc_) ipc_->close_views();
    session_->say_bye(told ? told : why, transfers_.messages_received);
    why.reason = peer_ + ": " + why.reason + (started_ ? "" : std::string{", while "} + session_->phase());
    // From here on nothing touches any op's memory.
    bundle_.close();
    ipc_.reset();
    fallbacks_ = session_->fallbacks();
    session_.reset();
    drain_.reset();
    monitor_.reset();
    pacer_.stop();
    eviction_.unlink();
    ending_ = std::move(why);
    const std::error_code code = ending_.code;
    state_ = code == Errc::closed ? ChannelState::closed : ChannelState::failed;

    sender_.end_all(code, all_arrived);
    for (Op* const op : transfers_.all()) transfers_.end(*op, code);
    receiver_.stop(code, code);
    receiver_.refuse_announcements();
    windows_.remove_all();
    delivery_ = all_arrived && !sender_.lost_any() ? success : code;
    waiters_.for_each([&](Op& op) { engine_.end(op, op.kind == Op::Kind::close ? delivery_ : code); });
    service_.unlink();
    setup_.unlink();
    settle();
  }

  Engine& engine_;
  ChannelState state_ = ChannelState::connecting;
  bool started_ = false;
  /// Messages may go straight to the receiver: the channel has one rail, and has no cause to refuse them.
  bool direct_ = false;
  bool closing_ = false;
  bool said_closing_ = false;
  bool peer_closing_ = false;
  bool said_drained_ = false;
  bool peer_drained_ = false;
  bool all_said_ = false;
  Failure fault_;
  Task service_{Callback<>::to<&ChannelImpl::service>(this)};
  Task setup_{Callback<>::to<&ChannelImpl::tend_setup>(this)};
  Task eviction_{Callback<>::to<&ChannelImpl::abandon>(this)};
  Bundle bundle_{engine_, service_};
  GpuLedger gpu_{engine_, setup_};
  Transfers transfers_;
  Sender sender_{engine_, bundle_, transfers_, service_};
  Receiver receiver_{engine_, bundle_, transfers_};
  Windows windows_{engine_, bundle_, transfers_, *this};
  Pacer pacer_{engine_, bundle_};
  /// These three refer to the node's poller, and go when the channel ends.
  std::optional<Monitor> monitor_{std::in_place, engine_, bundle_, service_, setup_};
  std::optional<Session> session_;
  std::optional<Timer> drain_{std::in_place, engine_.timers(),
                              Callback<>::to<&ChannelImpl::on_drain_over>(this)};
  std::unique_ptr<Ipc> ipc_;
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

}  // namespace headrace::detail
