#pragma once

#include <memory>
#include <string>
#include <vector>

#include "headrace/transport/rdma/port_chooser.hpp"
#include "headrace/transport/rdma/rail.hpp"

namespace headrace::detail::rdma {

/// Owns a node's devices, and polls its rails.
template <class Sink>
class Driver {
 public:
  using Rail = rdma::Rail<Sink>;
  static_assert(AnsweringRail<Rail> && DeviceRail<Rail> && DirectRail<Rail> && GatheringRail<Rail> &&
                LingeringRail<Rail> && NicRail<Rail>);

  explicit Driver(DriverContext context)
      : options_{context.options},
        poller_{context.poller},
        devices_{context.poller, options_.rdma},
        cm_events_{context.poller},
        poll_set_{context.poller} {}

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& params, std::string& offer) {
    auto rail = std::make_unique<Rail>(*this, sink, ports_.choose(params, nullptr), params.secret);
    offer = rail->connector().offer();
    return rail;
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& params) {
    const Handshake offer = Handshake::decode(params.offer);
    auto rail = std::make_unique<Rail>(*this, sink, ports_.choose(params, &offer.header.port), params.secret);
    rail->connector().dial(offer, params);
    return rail;
  }

  void flush() {
    while (Rail* const rail = doorbell_list_.pop_front()) rail->ring_doorbell();
  }

  bool poll() {
    const bool worked = poll_set_.poll();
    flush();
    return worked;
  }

  [[nodiscard]] bool behind() const noexcept { return poll_set_.behind(); }

  bool arm() {
    const bool idle = poll_set_.arm();
    flush();
    return idle;
  }

  [[nodiscard]] std::string describe() const { return devices_.summary(); }
  [[nodiscard]] std::vector<Nic> nics() const { return ports_.nics(); }

 private:
  friend Rail;

  void schedule_doorbell(Rail& rail) noexcept {
    if (!rail.Hook<InDoorbellList>::linked()) doorbell_list_.push_back(rail);
  }

  const Options& options_;
  Poller& poller_;
  DeviceTable devices_;
  CmEvents cm_events_;
  PortChooser ports_{devices_, cm_events_};
  PollSet<Rail> poll_set_;
  List<Rail, InDoorbellList> doorbell_list_;
};

}  // namespace headrace::detail::rdma
