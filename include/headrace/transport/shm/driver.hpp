#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "headrace/core/cpu.hpp"
#include "headrace/core/list.hpp"
#include "headrace/seam/rail.hpp"
#include "headrace/transport/shm/rail.hpp"

namespace headrace::detail::shm {

/// Polls the rings of a node's rails, and wakes the peers that sleep.
template <class Sink>
class Driver {
 public:
  using Rail = shm::Rail<Sink>;

  explicit Driver(DriverContext context) : poller_{context.poller} {
    if (!SealedMemory::create(page_size()))
      throw system_failure("cannot make a sealed memfd (Linux 5.1 or later)");
  }

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& plan, std::string& offer) {
    auto rail = std::make_unique<Rail>(*this, sink, plan.secret);
    offer = rail->attachment().offer();
    return rail;
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& plan) {
    auto rail = std::make_unique<Rail>(*this, sink, plan.secret);
    rail->attachment().dial(plan.offer);
    return rail;
  }

  void flush() noexcept {
    if (!written_.empty()) ring_doorbells();
  }

  [[gnu::flatten]] bool poll() {
    rouse_lenders();
    const bool worked = scanner_.poll();
    flush();
    return worked;
  }

  bool arm() {
    rouse_lenders();
    const bool idle = scanner_.arm();
    flush();
    return idle;
  }

  [[nodiscard]] std::string describe() const { return "sealed memfd"; }

 private:
  friend Rail;

  [[gnu::noinline]] void ring_doorbells() noexcept {
    written_.for_each([](Rail& rail) { rail.end_burst(); });
    // Either the peer sees the records before it sleeps, or this end sees it asleep.
    full_fence();
    while (Rail* const rail = written_.pop_front()) rail->ring_doorbell(false);
  }

  void want_doorbell(Rail& rail) noexcept {
    if (!rail.Hook<Written>::linked()) written_.push_back(rail);
  }

  /// A rail that rests must still tell its peer when a lent buffer is freed.
  void rouse_lenders() noexcept {
    const std::uint64_t count = caches_to_sweep.load(std::memory_order_acquire);
    if (count != swept_) rouse_lenders(count);
  }

  [[gnu::noinline]] void rouse_lenders(std::uint64_t count) noexcept {
    swept_ = count;
    lenders_.for_each([&](Rail& rail) {
      if (rail.lent_.has_gone()) scanner_.scan(rail);
    });
  }

  Poller& poller_;
  Scanner<Rail> scanner_{poller_};
  List<Rail, Written> written_;
  List<Rail, Lending> lenders_;
  std::uint64_t swept_ = 0;
};

}  // namespace headrace::detail::shm
