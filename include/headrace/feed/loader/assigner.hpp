#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "headrace/feed/loader/window.hpp"
#include "headrace/feed/loader/worker_table.hpp"

// Which worker is asked for a step, and when a second one is. No I/O and no clock.
namespace headrace::detail::feed {

struct Choice {
  RemoteWorker* supplier = nullptr;
  Duration forecast = Duration::max();
};

/// The eligible worker that would deliver first. With `explore`, an idle one whose pace is not known comes
/// before it. While there is a sound one, a worker whose code throws gets only a batch now and then: it would
/// otherwise look the fastest.
template <class Eligible>
Choice choose_supplier(WorkerTable::Suppliers& suppliers, Instant now, bool explore, Eligible eligible) {
  const bool any_sound = std::ranges::any_of(suppliers, [&](const auto& entry) {
    return entry.second.usable() && entry.second.failures == 0 && eligible(entry.second);
  });
  Choice best;
  for (auto& [address, supplier] : suppliers) {
    if (!supplier.usable() || !eligible(supplier)) continue;
    if (any_sound && supplier.shunned(now)) continue;
    const std::size_t threads = supplier.stats.threads;
    Duration forecast = supplier.pace.forecast(now, supplier.load, threads);
    if (!supplier.pace.measured()) {
      // Others may be about to answer, and this one may be the slowest.
      if (supplier.load.requests > threads) continue;
      const auto queue = static_cast<Duration::rep>(supplier.load.requests);
      forecast = explore && supplier.load.requests < threads ? Duration{queue}
                                                             : forecast + std::chrono::milliseconds{100};
    } else if (explore && supplier.load.requests == 0 && supplier.pace.stale(now)) {
      forecast = {};
    }
    if (forecast < best.forecast) best = {&supplier, forecast};
  }
  return best;
}

/// Whether a step has taken so much longer than another worker would, that it should be asked of that one
/// too. Some batches are slow everywhere, so each further copy waits twice as long.
inline bool straggles(const StepWindow::Want& want, Instant now, Duration elsewhere) noexcept {
  const Duration patience = 3 * elsewhere + std::chrono::milliseconds{50};
  return now - want.stirred >
         patience * (Duration::rep{1} << std::min<std::size_t>(want.live.size() - 1, 10));
}

}  // namespace headrace::detail::feed
