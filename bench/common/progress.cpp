#include "progress.hpp"

#include <algorithm>
#include <utility>

namespace bench {

std::vector<RailShare> rail_shares(const hr::ChannelStats& before, const hr::ChannelStats& after) {
  std::vector<RailShare> shares;
  shares.reserve(after.rails.size());
  // Rails keep their order, but one that was unreachable at first joins the list in its place.
  std::size_t joined = after.rails.size() - std::min(before.rails.size(), after.rails.size());
  auto old = before.rails.begin();
  for (const hr::RailStats& rail : after.rails) {
    RailShare& share = shares.emplace_back(RailShare{rail.transport, rail.address, rail.detail,
                                                     rail.bytes_sent + rail.bytes_received, rail.state,
                                                     rail.failovers, rail.connections});
    if (old == before.rails.end()) continue;
    if (joined != 0 && (old->transport != rail.transport || old->address != rail.address)) {
      --joined;
    } else {
      share.bytes -= old->bytes_sent + old->bytes_received;
      ++old;
    }
  }
  return shares;
}

Progress::Progress(const Settings& settings, Link& link, std::size_t size)
    : settings_{&settings},
      link_{&link},
      size_{size},
      interval_{std::chrono::duration_cast<Clock::duration>(Seconds{settings.progress_seconds})},
      start_{Clock::now()},
      shown_{start_},
      stats_{link.stats()} {
  if (interval_ == Clock::duration::zero()) return;
  due_ = start_ + interval_;
  patience_ = interval_ / 10;
}

void Progress::show(Clock::time_point now) {
  hr::ChannelStats stats = link_->stats();
  if (settings_->progress_asked || stats.rails.size() > 1) {
    print_progress(*settings_, {.size = size_,
                                .monotonic_s = Seconds{now.time_since_epoch()}.count(),
                                .elapsed_s = Seconds{now - start_}.count(),
                                .length_s = Seconds{now - shown_}.count(),
                                .rails = rail_shares(stats_, stats)});
  }
  stats_ = std::move(stats);
  shown_ = now;
  due_ = now + interval_;
}

}  // namespace bench
