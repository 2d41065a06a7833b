#pragma once

#include <memory>
#include <string>

#include "headrace/transport/rdma/rail.hpp"

namespace headrace::detail::rdma {

/// A node's devices, its rdma_cm channel, and the polling of its rails.
template <class Sink>
class Driver {
 public:
  using Rail = rdma::Rail<Sink>;

  explicit Driver(DriverContext context)
      : options_{context.options},
        devices_{context.poller},
        events_{context.poller},
        scanner_{context.poller} {}

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& plan, std::string& offer) {
    auto rail = std::make_unique<Rail>(*this, sink, plan.secret);
    offer = rail->connector().offer(plan.local);
    return rail;
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& plan) {
    auto rail = std::make_unique<Rail>(*this, sink, plan.secret);
    rail->connector().dial(plan);
    return rail;
  }

  void flush() {
    while (Rail* const rail = unrung_.pop_front()) rail->ring_doorbell();
  }

  bool poll() {
    const bool worked = scanner_.poll();
    flush();
    return worked;
  }

  bool arm() {
    const bool idle = scanner_.arm();
    flush();
    return idle;
  }

  [[nodiscard]] std::string describe() const { return devices_.summary(); }

 private:
  friend Rail;

  void want_doorbell(Rail& rail) noexcept {
    if (!rail.Hook<Unrung>::linked()) unrung_.push_back(rail);
  }

  const Options& options_;
  Devices devices_;
  Events events_;
  Scanner<Rail> scanner_;
  List<Rail, Unrung> unrung_;
};

}  // namespace headrace::detail::rdma
