#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "headrace/transport/fabric/rail.hpp"

namespace headrace::detail::fabric {

/// Owns a node's provider and the devices that it has opened, and polls its rails.
template <class Sink>
class Driver {
 public:
  using Rail = fabric::Rail<Sink>;
  static_assert(AnsweringRail<Rail> && DeviceRail<Rail> && LingeringRail<Rail> && NicRail<Rail>);

  explicit Driver(DriverContext context)
      : options_{context.options}, poller_{context.poller}, provider_{options_}, poll_set_{poller_} {}

  std::unique_ptr<Rail> offer(Sink& sink, const RailParams& params, std::string& offer) {
    auto rail = std::make_unique<Rail>(*this, sink, domain_for(params), params, End::acceptor);
    offer = rail->answer();
    return rail;
  }

  std::unique_ptr<Rail> dial(Sink& sink, const RailParams& params) {
    return std::make_unique<Rail>(*this, sink, domain_for(params), params, End::dialler);
  }

  void flush() {
    while (Rail* const rail = doorbell_list_.pop_front()) {
      rail->ring_doorbell();
      had_traffic_ = true;
    }
  }

  bool poll() {
    const bool worked = poll_set_.poll();
    flush();
    return worked;
  }

  [[nodiscard]] bool behind() const noexcept { return poll_set_.behind(); }
  [[nodiscard]] bool offloads() const noexcept { return provider_.medium() == Medium::nic; }

  [[nodiscard]] std::vector<Nic> nics() const {
    return offloads() ? provider_.devices() : std::vector<Nic>{};
  }

  bool arm() {
    const bool idle = poll_set_.arm();
    flush();
    if (rail_count_ != 0) limit_sleep();
    return idle;
  }

  [[nodiscard]] std::string describe() const { return provider_.summary(); }

 private:
  friend Rail;

  /// Nothing wakes the node for a completion. The longer the rails have been quiet, the longer it sleeps.
  void limit_sleep() noexcept {
    using std::chrono::microseconds;
    const Instant now = poller_.timers().now();
    if (std::exchange(had_traffic_, false)) quiet_since_ = now;
    poller_.limit_sleep(now +
                        std::clamp<Duration>((now - quiet_since_) / 8, microseconds{20}, microseconds{1000}));
  }

  void schedule_doorbell(Rail& rail) noexcept {
    if (!rail.Hook<InDoorbellList>::linked()) doorbell_list_.push_back(rail);
  }

  std::shared_ptr<Domain> domain_for(const RailParams& params) {
    const std::string place = provider_.uses_ip()  ? params.local.host()
                              : params.nic.empty() ? provider_.devices().front().name
                                                   : params.nic;
    std::shared_ptr<Domain>& domain = domains_[place];
    if (!domain) {
      domain = std::make_shared<Domain>(provider_, provider_.uses_ip() ? provider_.find_address(params.local)
                                                                       : provider_.find_device(place));
    }
    return domain;
  }

  const Options& options_;
  Poller& poller_;
  Provider provider_;
  /// The key is a device's name, or the IP address that its endpoints bind to.
  std::map<std::string, std::shared_ptr<Domain>> domains_;
  /// It is not told the number of rails, since it would then skip idle ones, which nothing would wake.
  PollSet<Rail> poll_set_;
  List<Rail, InDoorbellList> doorbell_list_;
  std::size_t rail_count_ = 0;
  bool had_traffic_ = false;
  Instant quiet_since_;
};

}  // namespace headrace::detail::fabric
