// The split among a channel's rails, shown while a stream runs.
#pragma once

#include <cstddef>
#include <vector>

#include "link.hpp"
#include "report.hpp"
#include "settings.hpp"

namespace bench {

/// What each rail carried, in both directions, between two readings of one channel's stats.
std::vector<RailShare> rail_shares(const hr::ChannelStats& before, const hr::ChannelStats& after);

/// It reads no clock of its own per message, so it costs a comparison until a line is due.
class Progress {
 public:
  /// Shows nothing.
  Progress() = default;
  Progress(const Settings& settings, Link& link, std::size_t size);

  void tick(Clock::time_point now) {
    if (now >= due_) [[unlikely]]
      show(now);
  }

  /// Waits for the request to end. Lines keep coming during a stall, which is when they matter.
  template <class Request>
  hr::Result wait(Request& request) {
    for (;;) {
      hr::Result result = request.wait(patience_);
      if (!result.error || result.error != hr::Errc::timed_out) return result;
      tick(Clock::now());
    }
  }

 private:
  void show(Clock::time_point now);

  Clock::time_point due_ = Clock::time_point::max();
  hr::Timeout patience_ = hr::forever;
  const Settings* settings_ = nullptr;
  Link* link_ = nullptr;
  std::size_t size_ = 0;
  Clock::duration interval_{};
  Clock::time_point start_;
  Clock::time_point shown_;
  hr::ChannelStats stats_;
};

}  // namespace bench
