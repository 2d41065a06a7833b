#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "headrace/channel/rails/rail_set.hpp"
#include "headrace/channel/wire/direct.hpp"

namespace headrace::detail {

/// Holds the keys to one of the peer's direct windows.
struct DirectWindow {
  struct RailKeys {
    std::uint32_t rail = 0;
    std::vector<RemoteSegment> segments;

    /// The keys are of use only once this is the window's size.
    [[nodiscard]] std::uint64_t end() const noexcept { return segments.empty() ? 0 : segments.back().end; }
  };

  enum class State : std::uint8_t { granted, withdrawn };

  std::uint64_t key = 0;
  std::uint64_t size = 0;
  NicCosts costs;
  DirectWrites writes = DirectWrites::none;
  State state = State::granted;
  std::vector<RailKeys> rails;
  /// This counts the transfers that have begun.
  std::size_t users = 0;
};

/// Keeps the keys that the peer has given, until it withdraws them.
class DirectWindows {
 public:
  DirectWindows(ChannelTasks& tasks, RailSet& rails) noexcept : tasks_{tasks}, rails_{rails} {}

  /// It is null unless a new transfer may use the window.
  [[nodiscard]] DirectWindow* find(std::uint64_t key) noexcept {
    const auto found = windows_.find(key);
    if (found == windows_.end() || found->second.state != DirectWindow::State::granted) return nullptr;
    return &found->second;
  }

  /// Tells whether the port has heard of a withdrawal whose frame has yet to come. Any key may then be stale,
  /// and a NIC that refuses a key ends the connection.
  [[nodiscard]] bool awaits_withdrawal(DirectPort& port) const {
    const auto latest = port.latest_withdrawal();
    return latest && static_cast<std::int32_t>(*latest - settled_) > 0;
  }

  /// Call this when a transfer that had begun is over.
  void release(DirectWindow& window) {
    --window.users;
    if (window.users == 0 && window.state == DirectWindow::State::withdrawn) forget(window);
  }

  void clear() noexcept { windows_.clear(); }

  void on_settled(std::uint64_t signal) {
    settled_ = static_cast<std::uint32_t>(signal);
    tasks_.request_transmit("the withdrawals have come");
  }

  // The next two give false for an invalid frame.

  bool on_keys(std::uint64_t key, ConstBytes body) {
    if (body.size() <= sizeof(DirectKeys)) return false;
    const auto header = load_once<DirectKeys>(body.data());
    const ConstBytes segments = body.subspan(sizeof header);
    if (segments.size() % sizeof(RemoteSegment) != 0 || header.writes > DirectWrites::with_notice)
      return false;
    if (rails_.find(header.rail) == nullptr) return true;
    // The owner serves a window whose keys there is no room for.
    if (windows_.size() >= max_windows || segments_ >= max_segments) return true;
    if (header.first_offset != 0 && !windows_.contains(key)) return true;
    DirectWindow& window =
        windows_.try_emplace(key, DirectWindow{key, header.window_size, header.costs, header.writes, {}, {}})
            .first->second;
    if (window.size != header.window_size || window.state != DirectWindow::State::granted) return false;
    DirectWindow::RailKeys& keys = keys_for(window, header.rail);
    // If an earlier frame was left out, the keys stay incomplete.
    return header.first_offset != keys.end() || append(keys, segments, window.size);
  }

  bool on_withdraw(std::uint64_t key) {
    const auto found = windows_.find(key);
    if (found == windows_.end()) {
      answer(key);
      return true;
    }
    DirectWindow& window = found->second;
    if (window.state != DirectWindow::State::granted) return false;
    window.state = DirectWindow::State::withdrawn;
    if (window.users == 0) forget(window);
    return true;
  }

 private:
  /// These bound the memory that a peer can make this end hold, at some tens of megabytes.
  static constexpr std::size_t max_windows = 65536;
  static constexpr std::size_t max_segments = std::size_t{1} << 20;

  DirectWindow::RailKeys& keys_for(DirectWindow& window, std::uint32_t rail) {
    const auto found = std::ranges::find(window.rails, rail, &DirectWindow::RailKeys::rail);
    if (found != window.rails.end()) return *found;
    std::erase_if(window.rails, [&](const DirectWindow::RailKeys& keys) {
      const bool gone = rails_.find(keys.rail) == nullptr;
      if (gone) segments_ -= keys.segments.size();
      return gone;
    });
    return window.rails.emplace_back(DirectWindow::RailKeys{rail, {}});
  }

  bool append(DirectWindow::RailKeys& keys, ConstBytes added, std::uint64_t window_size) {
    for (; !added.empty(); added = added.subspan(sizeof(RemoteSegment))) {
      const auto segment = load_once<RemoteSegment>(added.data());
      if (segment.end <= keys.end() || segment.end > window_size) return false;
      keys.segments.push_back(segment);
      ++segments_;
    }
    return true;
  }

  void forget(DirectWindow& window) {
    for (const DirectWindow::RailKeys& keys : window.rails) segments_ -= keys.segments.size();
    const std::uint64_t key = window.key;
    windows_.erase(key);
    answer(key);
  }

  /// The answer lets the owner signal again, so each port first takes the signals that it has.
  void answer(std::uint64_t key) {
    for (const auto& lane : rails_.lanes()) {
      if (DirectPort* const port = lane->direct_port()) port->latest_withdrawal();
    }
    rails_.post(frame_header(FrameType::direct_withdrawn, key));
  }

  ChannelTasks& tasks_;
  RailSet& rails_;
  /// The peer chooses the keys, and could make those of a hash table collide.
  std::map<std::uint64_t, DirectWindow> windows_;
  std::size_t segments_ = 0;
  /// This is the latest signal whose withdrawals have all come. It wraps.
  std::uint32_t settled_ = 0;
};

}  // namespace headrace::detail
