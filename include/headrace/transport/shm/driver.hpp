#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "headrace/core/cpu.hpp"
#include "headrace/core/list.hpp"
#include "headrace/transport/seam.hpp"
#include "headrace/transport/shm/rail.hpp"

namespace headrace::detail::shm {

/// Scans the rings of a node's rails. When there are many, the idle ones wait for a doorbell instead.
template <class Sink>
class Driver {
 public:
  using Rail = shm::Rail<Sink>;

  explicit Driver(DriverContext context) : poller_{context.poller} {
    if (!SealedMemory::create(page_size()))
      throw system_failure("cannot make a sealed memfd (Linux 5.1 or later)");
  }

  std::unique_ptr<Rail> offer(Sink& sink, const RailPlan& plan, std::string& offer) {
    auto rail = std::make_unique<Rail>(*this, sink, plan.secret);
    offer = rail->attachment().offer();
    return rail;
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailPlan& plan) {
    auto rail = std::make_unique<Rail>(*this, sink, plan.secret);
    rail->attachment().dial(plan.offer);
    return rail;
  }

  void flush() noexcept {
    if (written_.empty()) return;
    // Either the peer sees the records before it sleeps, or this end sees it asleep.
    full_fence();
    while (Rail* const rail = written_.pop_front()) rail->ring_doorbell(false);
  }

  bool poll() {
    bool worked = false;
    std::size_t count = 0;
    for (Rail* rail = scanned_.front(); rail != nullptr; rail = scanned_.next(*rail), ++count) {
      if (rail->poll()) worked = rail->busy_ = true;
    }
    flush();
    if (rails_ > always_scanned) [[unlikely]] {
      if (++polls_ % 4096 == 0) rest_idle_rails();
      if (count < rails_ && !worked && polls_ % 64 == 0) poller_.check_soon();
    }
    return worked;
  }

  bool arm() {
    bool idle = true;
    scanned_.for_each([&](Rail& rail) { idle &= rails_ > always_scanned ? rest(rail) : rail.arm(); });
    flush();
    return idle;
  }

  [[nodiscard]] std::string describe() const { return "sealed memfd"; }

 private:
  friend Rail;

  static constexpr std::size_t always_scanned = 8;

  [[nodiscard]] Poller& poller() const noexcept { return poller_; }

  void scan(Rail& rail) noexcept {
    if (!rail.Hook<Scanned>::linked()) scanned_.push_back(rail);
  }

  void want_doorbell(Rail& rail) noexcept {
    if (!rail.Hook<Written>::linked()) written_.push_back(rail);
  }

  bool rest(Rail& rail) {
    if (!rail.arm()) return false;
    // One that has lent buffers stays, to tell the peer promptly when they are freed.
    if (rail.lent_count_ == 0) rail.Hook<Scanned>::unlink();
    return true;
  }

  void rest_idle_rails() {
    scanned_.for_each([&](Rail& rail) {
      if (!std::exchange(rail.busy_, false) && rail.lent_count_ == 0) rest(rail);
    });
  }

  Poller& poller_;
  List<Rail, Scanned> scanned_;
  List<Rail, Written> written_;
  std::size_t rails_ = 0;
  unsigned polls_ = 0;
};

}  // namespace headrace::detail::shm
