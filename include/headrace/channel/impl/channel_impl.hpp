#pragma once

#include <algorithm>
#include <cstdint>
#include <forward_list>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "headrace/channel/impl/rail_sink.hpp"
#include "headrace/channel/rails/rail_stats.hpp"

namespace headrace::detail {

/// Implements a channel. It owns the components, takes the user's requests to them, runs the transmit and
/// control passes, and ends everything in the right order.
class ChannelImpl final : private SinkFactory {
 public:
  /// Makes the dialler's end.
  ChannelImpl(NodeImpl& node, Dialling dialling)
      : ChannelImpl{node, Role::dialler, names_of(dialling.targets)} {
    start_control_plane(std::move(dialling));
    parts_.tasks.request_control("the channel was dialled");
  }

  /// Makes the acceptor's end. `on_handshake_over` is scheduled when the handshake succeeds or fails.
  ChannelImpl(NodeImpl& node, const Hello& hello, const Hello& welcome, Fd socket, Task& on_handshake_over)
      : ChannelImpl{node, Role::acceptor, remote_address(socket).text()} {
    on_handshake_over_ = &on_handshake_over;
    start_control_plane(hello.secret);
    parts_.control_plane->accept_socket(hello, welcome, std::move(socket));
  }

  ChannelImpl(const ChannelImpl&) = delete;
  ChannelImpl& operator=(const ChannelImpl&) = delete;

  /// The channel's requests have ended when this returns.
  ~ChannelImpl() {
    destroy();
    node().await_drain([&] { return !node().draining().holds_any_of(this); });
  }

  /// Tells whether the handshake has succeeded, whatever has happened since.
  [[nodiscard]] bool has_opened() const noexcept {
    return phase_ == Phase::running || phase_ == Phase::ended;
  }
  [[nodiscard]] bool has_ended() const noexcept {
    return phase_ == Phase::ended || phase_ == Phase::never_opened;
  }
  /// Says why the channel has ended. An orderly close gives `Errc::closed`.
  [[nodiscard]] const Failure& error() const noexcept { return error_; }
  [[nodiscard]] const std::string& peer() const noexcept { return parts_.peer; }

  [[nodiscard]] ChannelState state() const noexcept {
    if (has_ended()) return error_.code == Errc::closed ? ChannelState::closed : ChannelState::failed;
    if (parts_.shutdown.has_begun()) return ChannelState::closing;
    return phase_ == Phase::running ? ChannelState::open : ChannelState::connecting;
  }

  [[nodiscard]] ChannelStats stats() const {
    ChannelStats stats;
    stats.peer = parts_.peer;
    stats.state = state();
    stats.error = error_.code;
    const bool handshaking = phase_ == Phase::handshaking && parts_.control_plane;
    stats.reason = handshaking ? parts_.peer + ": " + parts_.control_plane->handshake_step() : error_.reason;
    stats.messages_sent = parts_.transfers.messages_sent;
    stats.messages_received = parts_.transfers.messages_received;
    stats.bytes_copied = parts_.transfers.bytes_staged;
    stats.bytes_staged = parts_.transfers.bytes_staged;
    stats.fallbacks = parts_.control_plane ? parts_.control_plane->fallbacks() : last_fallbacks_;
    if (parts_.sender.peer_lacked_lists()) {
      stats.fallbacks.push_back({"lists",
                                 "a list failed, because the peer speaks wire version 1.0 and lists need "
                                 "1.1, which this end speaks; upgrade the peer"});
    }
    add_rail_stats(parts_.rails, stats);
    parts_.gpu.add_to(stats);
    parts_.grants.add_to(stats);
    parts_.direct.add_to(stats);
    return stats;
  }

  /// Sends a small message at once, with no op. False leaves all as it was.
  bool try_send(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    if (phase_ != Phase::running || parts_.shutdown.has_begun()) return false;
    if (priority == Priority::urgent || parts_.tasks.trace()) [[unlikely]] {
      return try_send_urgent_or_traced(tag, bytes, priority);
    }
    return parts_.sender.try_send(tag, bytes, Priority::bulk);
  }

  // Each of the next six takes a new op, and sees that it ends.

  void receive(Op& op) { parts_.receiver.submit(op); }

  /// Takes a send, a write or a read.
  void submit(Op& op) noexcept {
    if (has_ended()) return node().end(op, error_.code);
    if (parts_.shutdown.has_begun()) return node().end(op, Errc::closed);
    parts_.sender.submit(op);
  }

  /// Takes a write or a read of a list, for a window of this size.
  void submit_list(Op& op, std::uint64_t window_size) noexcept {
    const auto fault = op.list->check(window_size, op.kind == Op::Kind::read);
    if (!fault) return submit(op);
    op.failed_piece = fault->piece;
    node().end(op, fault->code);
  }

  void await_ready(Op& op) noexcept {
    if (phase_ == Phase::handshaking) return waiters_.push_back(op);
    const bool failed = phase_ == Phase::never_opened || state() == ChannelState::failed;
    node().end(op, failed ? error_.code : success);
  }

  void flush(Op& op) noexcept {
    if (has_ended()) return node().end(op, flush_result_);
    parts_.sender.submit(op);
  }

  void close(Op& op) {
    if (has_ended()) return node().end(op, flush_result_);
    waiters_.push_back(op);
    if (parts_.shutdown.local() != Shutdown::Local::open) return;
    parts_.shutdown.on_close_called();
    stop_receiving();
    parts_.windows.refuse_all();
    if (parts_.ipc) parts_.ipc->stop_caching();
  }

  /// Returns with the op settled.
  void cancel(Op& op) {
    if (op.state == Op::State::moving || op.kind == Op::Kind::close) {
      cancel_with_grace(op);
    } else {
      cancel_unstarted(op);
    }
    HEADRACE_ASSERT(op.settled(), "a cancel settles its request");
  }

  void expose(WindowImpl& window) {
    if (!has_ended()) parts_.windows.add(window);
  }

  void make_direct(WindowImpl& window) {
    if (!has_ended()) parts_.grants.add(window);
  }

  /// Lets no new transfer begin in the window.
  static void close_window(WindowImpl& window) {
    window.close();
    window.grants.for_each([](DirectGrant& grant) { grant.channel.end(grant); });
  }

  /// Returns with every transfer in the window settled, on whichever of the node's channels it runs.
  static void revoke(NodeImpl& node, WindowImpl& window) {
    close_window(window);
    const Instant closed_at = window.grants.empty() ? Instant{} : node.timers().now();
    if (window.running_user() != nullptr)
      node.wait_out_grace(*window.users.back(), [&] { return window.running_user() == nullptr; });
    while (const Op* const user = window.running_user())
      user->channel->abort({Errc::aborted, "a window was revoked during a transfer"});
    if (!window.grants.empty()) DirectGrants::await_answers(node, window, closed_at);
  }

  void follow(std::unique_ptr<StreamMark> mark) {
    if (!has_ended() && !parts_.shutdown.has_begun()) parts_.sender.follow(std::move(mark));
  }

  void set_flow(const Flow& flow) {
    parts_.pacer.set_flow(flow);
    parts_.grants.review_all();
  }

  // channel/extension.hpp describes the rest.

  [[nodiscard]] const std::string& peers_features() const noexcept { return peers_features_; }
  void split_messages_by(MessageSplitter& splitter) noexcept { parts_.transfers.splitter = &splitter; }
  void wait_at_max_announcements() noexcept { parts_.sender.wait_at_max_announcements(); }

  void stop_receiving() {
    parts_.receiver.stop(Errc::cancelled, Errc::closed);
    parts_.receiver.refuse_announcements();
    parts_.tasks.request_transmit("the channel is closing");
  }

  /// The rails have had their grace, so they do not linger.
  void abort(Failure why) {
    if (has_ended()) return;
    for (const auto& lane : parts_.rails.lanes()) lane->abandon();
    on_failure(std::move(why), false);
  }

  [[nodiscard]] AddressKind address_kind() const noexcept {
    return parts_.control_plane ? parts_.control_plane->address_kind() : AddressKind::direct;
  }
  [[nodiscard]] bool shares_memory() const noexcept { return parts_.rails.shares_memory(); }
  bool export_region(Region& region) {
    return shares_memory() && parts_.rails.primary()->export_region(region);
  }
  BlockRef import_region(std::uint64_t region) {
    return shares_memory() ? parts_.rails.primary()->import_region(region) : BlockRef{};
  }

 private:
  /// The close handshake has states of its own, in `Shutdown`, since a close may precede the handshake.
  enum class Phase : std::uint8_t { handshaking, running, ended, never_opened };

  ChannelImpl(NodeImpl& node, Role role, std::string peer)
      : parts_{node,
               *this,
               role,
               std::move(peer),
               Callback<>::to<&ChannelImpl::transmit_pass>(this),
               Callback<>::to<&ChannelImpl::control_pass>(this)} {
    node.at_shutdown(on_node_shutdown_);
    TraceTrack& trace = parts_.tasks.trace();
    trace.open(node.tracer().get(), "channel",
               {{"peer", parts_.peer}, {"role", role == Role::dialler ? "dialler" : "acceptor"}});
    trace.enter("handshaking");
  }

  static std::string names_of(const std::vector<Target>& targets) {
    std::string names;
    for (const Target& target : targets) append_item(names, target.name, ",");
    return names;
  }

  [[nodiscard]] NodeImpl& node() const noexcept { return parts_.node; }

  template <class DiallingOrSecret>
  void start_control_plane(DiallingOrSecret&& argument) {
    SinkFactory& sinks = *this;
    parts_.control_plane.emplace(node(), parts_.tasks, parts_.rails, sinks,
                                 std::forward<DiallingOrSecret>(argument));
    parts_.failures.emplace(node(), parts_.tasks, parts_.rails, *parts_.control_plane, parts_.transfers,
                            parts_.sender, parts_.shutdown,
                            FailureDetector::OnEnd::to<&ChannelImpl::on_failure>(this));
  }

  RailSink& sink_for(Lane& lane) override {
    const auto found = std::find_if(sinks_.begin(), sinks_.end(),
                                    [&](const RailSink& sink) { return &sink.lane() == &lane; });
    return found != sinks_.end() ? *found : sinks_.emplace_front(parts_, lane);
  }

  void enter(Phase next) noexcept {
    HEADRACE_ASSERT(phase_ == (next == Phase::ended ? Phase::running : Phase::handshaking),
                    "a channel makes only legal transitions");
    phase_ = next;
    if (next == Phase::running) return parts_.tasks.trace().enter("running");
    parts_.tasks.trace().close({{"reason", error_.reason}});
  }

  [[gnu::noinline]] bool try_send_urgent_or_traced(std::uint64_t tag, ConstBytes bytes, Priority priority) {
    if (priority == Priority::urgent) parts_.rails.on_urgent();
    if (!parts_.sender.try_send(tag, bytes, priority)) return false;
    if (const auto& tracer = node().tracer()) trace_eager_send(*tracer, parts_.peer, tag, bytes.size());
    return true;
  }

  /// Sends whatever has been waiting. Acknowledgements go first, then frames, and then chunks.
  void transmit_pass() {
    if (phase_ != Phase::running) return;
    if (parts_.gpu.in_use()) progress_gpu_copies();
    parts_.monitor->send_due();
    parts_.rails.send_frames();
    parts_.sender.send_backlog();
    if (parts_.receiver.refuses_announcements()) parts_.sender.report_stopped_receiving();
    if (parts_.shutdown.has_begun()) send_shutdown_frames();
    parts_.rails.send_frames();
    if (parts_.rails.has_queued_payload()) {
      parts_.rails.send_chunks();
      parts_.control_plane->on_payload();
    }
    parts_.monitor->watch();
    if (parts_.shutdown.local() >= Shutdown::Local::drained) finish_close();
  }

  /// A GPU wakes nobody, so this keeps the transmit pass running while any copy does.
  void progress_gpu_copies() {
    bool copying = false;
    parts_.gpu.guard([&] {
      for (const auto& lane : parts_.rails.lanes()) copying |= lane->progress_staging();
      copying |= parts_.transfers.uploads.progress();
      if (parts_.ipc) copying |= parts_.ipc->progress();
    });
    if (copying) parts_.tasks.request_transmit("a GPU is copying");
  }

  void send_shutdown_frames() {
    Shutdown& shutdown = parts_.shutdown;
    parts_.direct.reports.send_now();
    // This goes unprompted, so that the peer's close ends even if this end stops polling after its last
    // message.
    const bool has_every_message =
        parts_.transfers.receiving() == 0 && !parts_.receiver.holds_announcements();
    if (shutdown.peer() == Shutdown::Peer::closing_received && has_every_message && !parts_.direct.busy()) {
      shutdown.on_drained_sent();
      parts_.rails.post(frame_header(FrameType::drained, 0));
    }
    if (shutdown.local() != Shutdown::Local::flushing || parts_.sender.has_backlog()) return;
    shutdown.on_closing_sent();
    parts_.rails.post(frame_header(FrameType::closing, 0));
  }

  void finish_close() {
    if (!parts_.transfers.empty() || parts_.control_plane->holds_up_close()) return;
    if (parts_.shutdown.local() == Shutdown::Local::finishing) {
      const Failure closed{Errc::closed, "the channel was closed"};
      return end(closed, closed, true);
    }
    parts_.shutdown.on_transfers_ended();
    parts_.tasks.request_transmit("the close is finishing");
  }

  /// Acts on faults, and on news of the set-up sockets and the rails.
  void control_pass() {
    if (has_ended()) return;
    if (parts_.failures->violation()) return on_failure(parts_.failures->violation(), false);
    if (parts_.gpu.fault()) return on_failure(parts_.gpu.fault(), false);
    if (const Lane* const lane = parts_.direct.lane_cut_short()) return abort(lane->failure());
    parts_.control_plane->progress();
    parts_.direct.review_rails();
    parts_.grants.review_rails();
    if (phase_ == Phase::handshaking && parts_.control_plane->started()) start();
    if (phase_ == Phase::running && parts_.failures->healthy()) parts_.monitor->probe_new_lanes();
    parts_.rails.request_acks_once_drained();
    parts_.failures->review();
  }

  void start() {
    enter(Phase::running);
    if (parts_.rails.striped()) parts_.monitor->start_acknowledging();
    peers_features_ = parts_.control_plane->peers_features();
    parts_.pacer.start();
    parts_.sender.start(parts_.control_plane->peers_terms());
    parts_.grants.start();
    waiters_.for_each([&](Op& op) {
      if (op.kind == Op::Kind::ready) node().end(op, success);
    });
    parts_.tasks.request_transmit("the channel opened");
    notify_listener();
  }

  void notify_listener() noexcept {
    if (on_handshake_over_ != nullptr) node().schedule(*on_handshake_over_);
    on_handshake_over_ = nullptr;
  }

  void cancel_unstarted(Op& op) {
    if (op.kind == Op::Kind::recv) return parts_.receiver.end_waiting(op, Errc::cancelled);
    parts_.sender.cancel(op);
  }

  void cancel_with_grace(Op& op) {
    // The peer may withdraw the message that a receive had matched, and a write's notice may have to wait.
    const auto waits_again = [&] { return op.kind != Op::Kind::close && op.state <= Op::State::announced; };
    node().wait_out_grace(op, [&] { return op.settled() || waits_again(); });
    if (waits_again()) cancel_unstarted(op);
    if (op.settled()) return;
    abort({Errc::aborted, "a request was cancelled after its transfer had begun"});
    if (op.error) op.error = Errc::cancelled;
  }

  void on_failure(Failure why, bool all_arrived) noexcept { end(why, why, all_arrived); }

  /// Runs when the channel's handle or its node is destroyed. The peer sees that as a close.
  void destroy() noexcept {
    on_handshake_over_ = nullptr;
    end({Errc::aborted, "the channel or its node was destroyed"}, {Errc::closed, ""}, false);
  }

  /// Ends the channel. With `all_arrived`, the peer has said that it has every message. The rails close
  /// before the requests end, which is why nothing touches a buffer after its request has ended.
  void end(const Failure& why, const Failure& for_peer, bool all_arrived) noexcept {
    if (has_ended()) return;
    finish_gpu_copies();
    parts_.control_plane->send_bye(for_peer, parts_.transfers.messages_received);
    std::string reason = parts_.peer + ": " + why.reason;
    if (!has_opened()) reason += std::string{", while "} + parts_.control_plane->handshake_step();
    close_transport();
    error_ = {why.code, std::move(reason)};
    enter(has_opened() ? Phase::ended : Phase::never_opened);
    end_requests(all_arrived);
    parts_.tasks.cancel();
    notify_listener();
  }

  /// What has left the rails counts as arrived, though a GPU has yet to take it.
  void finish_gpu_copies() {
    if (parts_.gpu.in_use()) {
      parts_.gpu.guard([&] {
        for (const auto& lane : parts_.rails.lanes()) lane->finish_uploads();
      });
    }
    parts_.transfers.uploads.finish();
    if (parts_.ipc) parts_.ipc->close_imports();
  }

  /// Closes the rails and the sockets, and lets go of all that refers to the node's poller.
  void close_transport() {
    parts_.rails.close();
    parts_.grants.stop();
    parts_.ipc.reset();
    last_fallbacks_ = parts_.control_plane->fallbacks();
    parts_.failures.reset();
    parts_.control_plane.reset();
    parts_.monitor.reset();
    parts_.pacer.stop();
    on_node_shutdown_.unlink();
  }

  void end_requests(bool all_arrived) {
    const std::error_code code = error_.code;
    parts_.sender.end_all(code, all_arrived);
    for (Op* const op : parts_.transfers.all()) parts_.transfers.end(*op, code);
    parts_.receiver.stop(code, code);
    parts_.receiver.refuse_announcements();
    parts_.windows.remove_all();
    flush_result_ = all_arrived && !parts_.sender.lost_any() ? success : code;
    waiters_.for_each([&](Op& op) { node().end(op, op.kind == Op::Kind::close ? flush_result_ : code); });
  }

  Phase phase_ = Phase::handshaking;
  ChannelParts parts_;
  /// Rails refer to these, so they must not move.
  std::forward_list<RailSink> sinks_;
  /// This holds the `ready` and `close` requests.
  List<Op, Queued> waiters_;
  Task on_node_shutdown_{Callback<>::to<&ChannelImpl::destroy>(this)};
  Task* on_handshake_over_ = nullptr;
  Failure error_;
  /// A flush or a close gives this once the channel has ended.
  std::error_code flush_result_;
  std::vector<Fallback> last_fallbacks_;
  std::string peers_features_;
};

}  // namespace headrace::detail
