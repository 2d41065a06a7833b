#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "headrace/core/cpu.hpp"
#include "headrace/core/list.hpp"
#include "headrace/seam/poll_set.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/rail.hpp"

namespace headrace::detail::shm {

/// Polls the rings of a node's rails, and wakes the peers that sleep.
template <class Sink>
class Driver {
 public:
  using Rail = shm::Rail<Sink>;
  static_assert(SharedMemoryRail<Rail>);

  explicit Driver(DriverContext context) : poller_{context.poller} {
    if (!SealedMemory::create(page_size()))
      throw system_failure("cannot make a sealed memfd (Linux 5.1 or later)");
  }

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& params, std::string& offer) {
    auto rail = std::make_unique<Rail>(*this, sink, params.secret);
    offer = rail->connector().offer();
    return rail;
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& params) {
    auto rail = std::make_unique<Rail>(*this, sink, params.secret);
    rail->connector().dial(params.offer);
    return rail;
  }

  void flush() noexcept {
    if (!doorbell_list_.empty()) ring_doorbells();
  }

  [[gnu::flatten]] bool poll() {
    check_for_freed_regions();
    const bool worked = poll_set_.poll();
    flush();
    return worked;
  }

  [[nodiscard]] bool behind() const noexcept { return poll_set_.behind(); }

  bool arm() {
    check_for_freed_regions();
    const bool idle = poll_set_.arm();
    flush();
    return idle;
  }

  [[nodiscard]] std::string describe() const { return "sealed memfd"; }

 private:
  friend Rail;

  [[gnu::noinline]] void ring_doorbells() noexcept {
    doorbell_list_.for_each([](Rail& rail) { rail.end_burst(); });
    // Either the peer sees the records before it sleeps, or this end sees it asleep.
    full_fence();
    while (Rail* const rail = doorbell_list_.pop_front()) rail->ring_doorbell(false);
  }

  void schedule_doorbell(Rail& rail) noexcept {
    if (!rail.Hook<InDoorbellList>::linked()) doorbell_list_.push_back(rail);
  }

  /// A rail that is not being polled must still tell its peer when an exported region is freed.
  void check_for_freed_regions() noexcept {
    const std::uint64_t count = caches_to_sweep.load(std::memory_order_acquire);
    if (count != seen_sweep_count_) activate_exporters(count);
  }

  [[gnu::noinline]] void activate_exporters(std::uint64_t count) noexcept {
    seen_sweep_count_ = count;
    exporters_.for_each([&](Rail& rail) {
      if (rail.exported_.any_freed()) poll_set_.activate(rail);
    });
  }

  Poller& poller_;
  PollSet<Rail> poll_set_{poller_};
  List<Rail, InDoorbellList> doorbell_list_;
  List<Rail, InExporterList> exporters_;
  /// `caches_to_sweep` had this value at the last check.
  std::uint64_t seen_sweep_count_ = 0;
};

}  // namespace headrace::detail::shm
