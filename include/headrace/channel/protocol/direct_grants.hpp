#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/channel/protocol/window_impl.hpp"
#include "headrace/channel/rails/pacer.hpp"
#include "headrace/channel/wire/direct.hpp"

namespace headrace::detail {

class DirectGrants;

/// Records what one channel's peer may do to one direct window. It sits in the window's list.
struct DirectGrant : Hook<> {
  enum class State : std::uint8_t { granted, withdrawing };

  DirectGrant(DirectGrants& of_channel, WindowImpl& of_window) noexcept
      : channel{of_channel}, window{of_window} {}

  DirectGrants& channel;
  WindowImpl& window;
  State state = State::granted;
  /// The peer has been given keys for the rails with these serials. Some may have failed since.
  std::vector<std::uint32_t> rails;
  /// This says why the peer has keys for no rail that works.
  std::string why_served;
};

/// Gives a channel's peer the NIC's keys to direct windows, and takes them back. To take them back it sends a
/// withdrawal, which the peer answers when its transfers are over. It sits in its node's list while it runs.
class DirectGrants : public Hook<> {
 public:
  DirectGrants(NodeImpl& node, RailSet& rails, const Pacer& pacer, GpuAccess& gpu) noexcept
      : node_{node}, rails_{rails}, pacer_{pacer}, gpu_{gpu} {}

  /// Counts the frames of keys, which a flush must follow.
  [[nodiscard]] std::uint64_t key_frames_sent() const noexcept { return key_frames_sent_; }

  /// Call this when the channel opens.
  void start() {
    node_.direct_windows.for_each([&](WindowImpl& window) { add(window); });
    node_.direct_grants.push_back(*this);
    review_all();
  }

  /// Call this once the rails are closed.
  void stop() noexcept {
    unlink();
    add_reasons(last_reasons_);
    grants_.clear();
  }

  void add(WindowImpl& window) {
    DirectGrant& grant = grants_.try_emplace(window.key, *this, window).first->second;
    window.grants.push_back(grant);
    review(grant);
  }

  /// Makes a window of the node direct, for its present channels and for later ones.
  static void add_to_all(NodeImpl& node, WindowImpl& window) {
    node.direct_windows.push_back(window);
    node.direct_grants.for_each([&](DirectGrants& channel) { channel.add(window); });
  }

  /// Runs the node until each peer has answered the withdrawal of a window, or has had its grace. A peer that
  /// owes an earlier answer has started no direct transfer since, so windows that are revoked during one
  /// silence share a grace.
  static void await_answers(NodeImpl& node, WindowImpl& window, Instant closed_at) {
    const auto grace_left = [&] {
      Instant start{};
      window.grants.for_each([&](DirectGrant& grant) {
        start = std::max(start, grant.channel.grace_start_.value_or(closed_at));
      });
      const Instant deadline = after(std::min(start, closed_at), node.options.cancel_grace);
      return std::max(deadline - node.timers().now(), Duration{});
    };
    // The wait may bring an earlier answer, and the peer may have started a transfer since it gave that.
    // It may lie behind other frames, so some rounds run even when no grace is left.
    for (int rounds_left = max_rounds_to_catch_up; !window.grants.empty(); --rounds_left) {
      node.wait([&](bool) { return window.grants.empty(); }, grace_left(), false);
      const bool may_have_input = rounds_left > 0 && node.poll();
      if (!may_have_input && grace_left() == Duration{}) break;
    }
    window.grants.for_each([](DirectGrant& grant) { grant.channel.release(grant); });
  }

  /// Gives keys for the rails that have come into service.
  void review_rails() {
    if (!grants_.empty() && direct_rails() != reviewed_rails_) review_all();
  }

  /// Call this when the channel opens, and when its `Flow` changes.
  void review_all() {
    if (grants_.empty()) return;
    reviewed_rails_ = direct_rails();
    for (auto& [key, grant] : grants_) review(grant);
  }

  /// Begins to end a grant whose window has closed. It may destroy the grant.
  void end(DirectGrant& grant) {
    if (grant.rails.empty()) return release(grant);
    if (!grace_start_) grace_start_ = node_.timers().now();
    withdraw(grant);
  }

  /// Destroys a grant, with or without the peer's answer. The NIC then leaves the window alone.
  void release(DirectGrant& grant) noexcept {
    close_ports(grant);
    const std::uint64_t key = grant.window.key;
    grants_.erase(key);
  }

  void add_to(ChannelStats& stats) const {
    add_reasons(stats.fallbacks);
    for (const Fallback& reason : last_reasons_) add_fallback(stats.fallbacks, reason);
  }

  // The next two give false for an invalid frame.

  bool on_withdrawn(std::uint64_t window) {
    if (unanswered_ == 0) return false;
    --unanswered_;
    grace_start_.reset();
    settle();
    const auto found = grants_.find(window);
    if (found == grants_.end()) return true;
    DirectGrant& grant = found->second;
    if (grant.state != DirectGrant::State::withdrawing) return false;
    if (grant.window.table == nullptr) {
      release(grant);
      return true;
    }
    close_ports(grant);
    grant.state = DirectGrant::State::granted;
    review(grant);
    return true;
  }

  bool on_report(ConstBytes body) {
    const auto report = body_as<DirectReport>(body);
    if (!report) return false;
    if (Lane* const lane = rails_.find(report->rail)) {
      lane->count_unchunked(report->bytes_read, Direction::send);
      lane->count_unchunked(report->bytes_written, Direction::receive);
    }
    if (report->wants_answer != 0) rails_.post(frame_header(FrameType::direct_counted, 0));
    return true;
  }

  /// Makes the peer's writes visible to the GPU, ahead of their notice.
  void on_written(std::uint64_t window) {
    const auto found = grants_.find(window);
    if (found == grants_.end()) return;
    const Segments& memory = found->second.window.memory;
    gpu_.flush_nic_writes(memory, memory.size());
  }

 private:
  static constexpr int max_rounds_to_catch_up = 64;

  void add_reasons(std::vector<Fallback>& reasons) const {
    for (const auto& [key, grant] : grants_) {
      if (!grant.why_served.empty()) add_fallback(reasons, {"direct exposure", grant.why_served});
    }
  }

  /// Serials only grow, so the sum and the count together change whenever the rails do.
  [[nodiscard]] std::pair<std::uint64_t, std::size_t> direct_rails() const noexcept {
    std::pair<std::uint64_t, std::size_t> digest;
    for (const auto& lane : rails_.lanes()) {
      if (lane->direct_port() != nullptr) digest = {digest.first + lane->setup.serial, digest.second + 1};
    }
    return digest;
  }

  [[nodiscard]] const char* reason_to_serve(const WindowImpl& window) const noexcept {
    if (pacer_.shapes_traffic()) return shaped_traffic_reason;
    if (!window.readable) return "the window is write-only, and a direct write ends with a read behind it";
    if (window.memory.count() > max_direct_segments) return "the window has more than 65,536 slices";
    return nullptr;
  }

  void review(DirectGrant& grant) {
    if (!linked() || grant.state != DirectGrant::State::granted || grant.window.memory.size() == 0) return;
    const char* const reason = reason_to_serve(grant.window);
    if (reason == nullptr) return open_on_all_rails(grant);
    grant.why_served = reason;
    if (!grant.rails.empty()) withdraw(grant);
  }

  /// A rail that is far from the window may be the only one that reaches the peer's GPU, so each gets keys.
  void open_on_all_rails(DirectGrant& grant) {
    grant.why_served = "it needs an Rdma rail on InfiniBand or RoCE, to a peer that has direct exposures";
    bool any_open = false;
    for (const auto& lane : rails_.lanes()) {
      if (lane->direct_port() == nullptr) continue;
      any_open |= std::ranges::count(grant.rails, lane->setup.serial) != 0 || open(grant, *lane);
    }
    if (any_open) grant.why_served.clear();
  }

  bool open(DirectGrant& grant, Lane& lane) {
    const WindowImpl& window = grant.window;
    DirectKeys keys{window.memory.size(), 0, node_.nics.costs_to(window.memory.first()), lane.setup.serial,
                    window.writable ? DirectWrites::all : DirectWrites::none};
    std::vector<RemoteSegment> segments;
    std::vector<const Device*> devices{nullptr};
    try {
      window.memory.all_of(0, keys.window_size, [&](const Piece& piece) {
        RemoteSegment segment =
            lane.direct_port()->open(window.key, piece, route_to(piece, lane), window.writable);
        segment.end = piece.size + (segments.empty() ? 0 : segments.back().end);
        segment.device = index_of(piece.device(), devices);
        segments.push_back(segment);
        if (window.writable && piece.device() != nullptr && piece.device()->needs_nic_flush())
          keys.writes = DirectWrites::with_notice;
        return true;
      });
    } catch (const Error& error) {
      lane.direct_port()->close(window.key);
      grant.why_served = error.what();
      return false;
    }
    grant.rails.push_back(keys.rail);
    send_keys(window.key, keys, segments);
    return true;
  }

  /// Throws if the piece is on a GPU that the lane's NIC does not reach. Host memory has no route.
  static GpuRoute route_to(const Piece& piece, Lane& lane) {
    if (piece.device() == nullptr) return {};
    const DeviceRoute found = lane.device_route(whole_block_of(piece), false);
    if (found.route == GpuRoute::staged) throw Error{Errc::gpu_failure, std::string{found.reason}};
    return found.route;
  }

  /// Adds the device if it is new.
  static std::uint32_t index_of(const Device* device, std::vector<const Device*>& devices) {
    auto found = std::ranges::find(devices, device);
    if (found == devices.end()) found = devices.insert(found, device);
    return static_cast<std::uint32_t>(found - devices.begin());
  }

  void send_keys(std::uint64_t window, DirectKeys keys, std::span<const RemoteSegment> segments) {
    const std::size_t per_frame = rails_.eager_limit() / sizeof(RemoteSegment);
    ByteQueue body;
    while (!segments.empty()) {
      const std::size_t count = std::min(segments.size(), per_frame);
      body.clear();
      body.append(bytes_of(keys));
      body.append(std::as_bytes(segments.first(count)));
      rails_.post(frame_header(FrameType::direct_keys, window), body.content());
      ++key_frames_sent_;
      keys.first_offset = segments[count - 1].end;
      segments = segments.subspan(count);
    }
  }

  void withdraw(DirectGrant& grant) {
    if (grant.state == DirectGrant::State::withdrawing) return;
    grant.state = DirectGrant::State::withdrawing;
    rails_.post(frame_header(FrameType::direct_withdraw, grant.window.key));
    ++unanswered_;
    if (unanswered_ > max_signalled_withdrawals) return;
    ++signalled_;
    for (const auto& lane : rails_.lanes()) {
      if (DirectPort* const port = lane->direct_port()) port->signal_withdrawal(signalled_);
    }
    settle();
  }

  /// The last signal that the peer has room for stays unsettled, and so covers the withdrawals that get none.
  void settle() {
    if (settled_ == signalled_ || unanswered_ >= max_signalled_withdrawals) return;
    settled_ = signalled_;
    rails_.post(frame_header(FrameType::direct_settled, settled_));
  }

  /// A rail that has failed keeps its registrations until it is closed.
  void close_ports(DirectGrant& grant) noexcept {
    for (const std::uint32_t serial : grant.rails) {
      if (Lane* const lane = rails_.find(serial)) lane->close_window(grant.window.key);
    }
    grant.rails.clear();
  }

  NodeImpl& node_;
  RailSet& rails_;
  const Pacer& pacer_;
  GpuAccess& gpu_;
  /// Each is found by its window's key.
  std::unordered_map<std::uint64_t, DirectGrant> grants_;
  std::pair<std::uint64_t, std::size_t> reviewed_rails_;
  std::uint64_t key_frames_sent_ = 0;
  /// These outlast the channel, which may have ended because a window was served.
  std::vector<Fallback> last_reasons_;
  /// These two number the signals, and wrap.
  std::uint32_t signalled_ = 0;
  std::uint32_t settled_ = 0;
  std::size_t unanswered_ = 0;
  /// A window was revoked then, and the peer has given no answer since.
  std::optional<Instant> grace_start_;
};

}  // namespace headrace::detail
