// A publisher of weights and its subscribers, in virtual time.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <headrace/weights/distribution.hpp>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "support/catch.hpp"

namespace test::weights {

using namespace std::chrono_literals;
using namespace headrace::detail::weights;
using headrace::detail::Duration;
using headrace::detail::Instant;

/// In one tick a link carries one chunk each way, and a message arrives.
inline constexpr Duration tick = 10ms;
inline constexpr int timeout_ticks = 40;

/// A subscriber's process. It does what python/headrace/_weights_fetch.py does.
struct Host {
  /// The version that each chunk of its parameters is of, or 0.
  std::vector<Version> memory;
  std::optional<Version> wanted;
  /// Counts its fetches, so that an order for an earlier one is ignored.
  int fetch = 0;
  Order order;
  std::uint64_t failed_assignment = 0;
  std::uint64_t checked = 0;
  /// What its last fetch returned.
  Version fetched = 0;
  bool stopped = false;
  /// A firewall drops all that it sends to other subscribers.
  bool isolated = false;
  double speed = 1;
  double credit = 0;
  std::deque<std::pair<int, Order>> inbox;
  std::deque<std::function<void()>> outbox;
};

class Cluster {
 public:
  explicit Cluster(std::uint64_t chunks) : chunks_{chunks} {}

  SubscriberId join(bool listens = true) {
    const SubscriberId id = ++last_id_;
    hosts[id].memory.resize(chunks_);
    policy.on_joined(id, listens, now_);
    return id;
  }

  void kill(SubscriberId id) {
    hosts.erase(id);
    fetches_.erase(id);
    policy.on_left(id);
  }

  void publish() {
    snapshots_.at(policy.withdraw_snapshot()) = ++newest;
    policy.on_published(newest, chunks_);
  }

  void fetch(SubscriberId id, Version oldest = 0) {
    Host& host = hosts.at(id);
    host.wanted = oldest;
    host.order = {};
    host.outbox.emplace_back([this, id, oldest, number = ++host.fetch] {
      fetches_[id] = number;
      policy.on_fetch_began(id, oldest);
    });
  }

  void end_fetch(SubscriberId id) {
    hosts.at(id).wanted.reset();
    hosts.at(id).outbox.emplace_back([this, id] { policy.on_fetch_ended(id); });
  }

  void run(int ticks) {
    for (int i = 0; i < ticks; ++i) step();
  }

  /// Runs until no host that is running is in a fetch, and gives the ticks that it took.
  int finish() {
    const auto is_busy = [](const auto& entry) { return entry.second.wanted && !entry.second.stopped; };
    int ticks = 0;
    for (; std::ranges::any_of(hosts, is_busy); ++ticks) {
      if (ticks == 5000) FAIL("a fetch never ends");
      step();
    }
    return ticks;
  }

  /// Gives the subscribers in the order in which the chunks pass them.
  [[nodiscard]] std::vector<SubscriberId> chain() const {
    std::vector<SubscriberId> found;
    for (SubscriberId parent = source;; parent = found.back()) {
      const auto child = std::ranges::find_if(hosts, [&](const auto& entry) {
        const std::optional<Order> order = policy.order_of(entry.first);
        return order && order->parent == parent;
      });
      if (child == hosts.end()) return found;
      found.push_back(child->first);
    }
  }

  Distribution policy{timeout_ticks * tick};
  std::map<SubscriberId, Host> hosts;
  Version newest = 0;
  std::uint64_t sent_by_source = 0;

 private:
  void step() {
    now_ += tick;
    std::map<SubscriberId, int> readers;
    for (auto& [id, host] : hosts) {
      take_orders(host);
      if (can_read(host)) ++readers[host.order.parent];
    }
    for (auto& [id, host] : hosts) report(id, host);
    for (auto& [id, host] : hosts)
      if (can_read(host)) read(id, host, 1.0 / readers[host.order.parent]);
    for (const SubscriberId id : policy.plan(now_)) {
      check_order(id);
      hosts.at(id).inbox.emplace_back(fetches_.at(id), *policy.order_of(id));
    }
  }

  static void take_orders(Host& host) {
    for (; !host.stopped && !host.inbox.empty(); host.inbox.pop_front()) {
      const auto& [fetch, order] = host.inbox.front();
      if (fetch != host.fetch) continue;
      if (order.version != host.order.version) host.checked = 0;
      host.order = order;
    }
  }

  void report(SubscriberId id, Host& host) {
    if (host.stopped) return;
    policy.on_heard(id, now_);
    for (; !host.outbox.empty(); host.outbox.pop_front()) host.outbox.front()();
  }

  [[nodiscard]] bool can_read(const Host& host) const {
    if (host.stopped || !host.wanted || host.checked >= host.order.limit) return false;
    if (host.order.assignment == host.failed_assignment) return false;
    if (host.order.parent == source) return true;
    const auto parent = hosts.find(host.order.parent);
    return !host.isolated && parent != hosts.end() && !parent->second.stopped;
  }

  void read(SubscriberId id, Host& host, double share) {
    const Order order = host.order;
    const double parent_speed = order.parent == source ? 1 : hosts.at(order.parent).speed;
    host.credit += std::min(host.speed, parent_speed * share);
    if (host.credit < 1) return;
    host.credit -= 1;
    host.memory[host.checked] = chunk_from(order, host.checked);
    if (host.memory[host.checked] != order.version) {
      host.failed_assignment = order.assignment;
      host.outbox.emplace_back([this, id, order] { policy.on_altered(id, order.assignment); });
      return;
    }
    host.outbox.emplace_back([this, id, order, checked = ++host.checked] {
      policy.on_progress(id, order.version, checked, now_);
    });
    if (host.checked < chunks_) return;
    if (order.version < *host.wanted) FAIL("a fetch was given too old a version");
    host.fetched = order.version;
    end_fetch(id);
  }

  Version chunk_from(const Order& order, std::uint64_t chunk) {
    if (order.parent != source) return hosts.at(order.parent).memory[chunk];
    ++sent_by_source;
    return std::ranges::count(snapshots_, order.version) != 0 ? order.version : 0;
  }

  void check_order(SubscriberId id) const {
    const Version version = policy.order_of(id)->version;
    if (std::ranges::count(snapshots_, version) == 0) FAIL("an order is for a version that is overwritten");
    std::set<SubscriberId> seen;
    for (auto order = policy.order_of(id); order && order->parent != source;
         order = policy.order_of(order->parent)) {
      if (!seen.insert(order->parent).second) FAIL("subscribers wait for each other");
      if (order->version != version) FAIL("a parent is fetching another version");
    }
  }

  std::uint64_t chunks_;
  Instant now_{1h};
  SubscriberId last_id_ = source;
  std::array<Version, Distribution::snapshots> snapshots_{};
  /// The number of each subscriber's fetch, as the publisher last heard it.
  std::map<SubscriberId, int> fetches_;
};

}  // namespace test::weights
