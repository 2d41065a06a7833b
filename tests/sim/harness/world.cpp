#include "sim/harness/world.hpp"

#include <poll.h>

#include <cstring>

namespace test::sim {

using hr::detail::Internals;

bool Pair::in_service(std::size_t index) const {
  return std::ranges::all_of(ends, [&](const hr::Channel& end) {
    const std::vector<hr::RailStats> rails = end.stats().rails;
    return index < rails.size() && rails[index].state <= hr::RailState::standby;
  });
}

std::uint64_t Pair::failovers() const {
  std::uint64_t count = 0;
  for (const hr::Channel& end : ends) {
    for (const hr::RailStats& each : end.stats().rails) count += each.failovers;
  }
  return count;
}

void Pair::reset_sockets() const {
  const std::string addresses = listener.address();
  for (const std::string_view address : hr::detail::split_list(addresses))
    reset_connections(address, Connections::set_up);
}

// Thousands of worlds on one loopback address would use up its ports.
World::World(std::uint64_t seed) : network{seed}, subnet_{"127.0." + std::to_string(seed % 250) + "."} {}

Host& World::add_host(hr::Options options, Transports transports, std::vector<hr::detail::Nic> nics) {
  options.cancel_grace = 0s;  // the clock stands still in a blocking call
  options.local_address = subnet_ + "250";
  Host& host = hosts_.emplace_back();
  host.machine.network = &network;
  host.machine.now = now_;
  host.machine.host_timeout = options.host_timeout;
  host.machine.nics = std::move(nics);
  host.transports = transports;
  Machine::being_built = &host.machine;
  host.node = transports == Transports::cpu ? make_node<hr::Node<Cpu>>(options)
                                            : make_node<hr::Node<Offload, Cpu>>(options);
  Internals::of(host.node)->timers().use_virtual_time(&host.machine.now);
  return host;
}

Pair& World::connect(Host& from, Host& to, const Cables& cables, LastRail last) {
  Pair& pair = pairs_.emplace_back();
  pair.hosts = {&from, &to};
  std::string addresses;
  for (std::size_t index = 0; index < cables.size();) {
    const std::string address = subnet_ + std::to_string(++addresses_);
    if (from.transports == Transports::offload_and_cpu)
      pair.cables.push_back(&network.add_cable(address + "offload", cables.at(index++)));
    pair.cables.push_back(&network.add_cable(address + "cpu", cables.at(index++)));
    if (last == LastRail::refuses && index == cables.size()) {
      pair.closed_port = Socket::bound(address);
    } else {
      addresses += (addresses.empty() ? "" : ",") + address + ":0";
    }
  }
  if (last == LastRail::silent) pair.cables.back()->cut();
  pair.listener = to.node.listen(addresses);
  pair.ends[dialler] = from.node.connect(pair.listener.address() +
                                         (pair.closed_port ? "," + pair.closed_port->address() : ""));
  shake_hands(pair);
  return pair;
}

Pair& World::connect(const Cables& cables, const hr::Options& options, Transports transports) {
  Host& from = add_host(options, transports);
  return connect(from, add_host(options, transports), cables);
}

void World::shake_hands(Pair& pair) {
  const Instant limit = now_ + 5s;
  for (;;) {
    settle();
    if (std::optional<hr::Channel> accepted = pair.listener.try_accept()) {
      pair.ends[acceptor] = std::move(*accepted);
      return;
    }
    EXPECT(now_ < limit);
    const bool quiet = next_wire() == nullptr && std::ranges::all_of(hosts_, [&](const Host& host) {
                         return next_turn(host) > now_ + 1s;
                       });
    if (!quiet || !await_sockets()) advance(limit);
  }
}

bool World::await_sockets() {
  std::vector<pollfd> nodes;
  nodes.reserve(hosts_.size());
  for (const Host& host : hosts_) nodes.push_back({host.node.fd(), POLLIN, 0});
  return ::poll(nodes.data(), nodes.size(), 100) > 0;
}

void World::run_for(Duration length) {
  run_until([] { return false; }, length);
}

bool World::run_until(const std::function<bool()>& done, Duration limit) {
  for (const Instant end = now_ + limit;; advance(end)) {
    settle();
    if (done()) return true;
    if (now_ >= end) return false;
  }
}

bool World::take_turn(Host& host) {
  if (std::max(host.machine.now, host.away_until) > now_) return false;
  if (++turns_at_once_ > 100'000) throw std::runtime_error{"a node spins, and time stands still"};
  Internals::of(host.node)->poller().request_dispatch();
  bool worked = host.node.poll();
  for (const auto& program : host.programs) worked |= program();
  host.away_until = std::max(host.away_until, now_ + host.poll_interval);
  return worked;
}

void World::settle() {
  for (bool worked = true; std::exchange(worked, false);) {
    for (Host& host : hosts_) worked |= take_turn(host);
  }
}

Instant World::next_turn(const Host& host) const {
  if (const Instant back = std::max(host.machine.now, host.away_until); back > now_) return back;
  Instant next = Internals::of(host.node)->timers().earliest();
  for (const Rail* const rail : host.machine.rails) next = std::min(next, rail->next_work());
  return next;
}

Wire* World::next_wire() {
  Wire* first = nullptr;
  for (auto& [number, both] : network.wires) {
    for (Wire& wire : both) {
      if (!wire.queue.empty() && (first == nullptr || wire.next_departure() < first->next_departure()))
        first = &wire;
    }
  }
  return first;
}

void World::advance(Instant limit) {
  for (;;) {
    for (const Host& host : hosts_) limit = std::min(limit, next_turn(host));
    Wire* const wire = next_wire();
    if (wire == nullptr || wire->next_departure() > limit) break;
    wire->depart(network.random);
  }
  if (limit > now_) turns_at_once_ = 0;
  now_ = std::max(now_, limit);
  for (Host& host : hosts_) host.machine.now = std::max(host.machine.now, now_);
  for (auto& late = network.late_writes; !late.empty() && late.front().due <= now_; late.pop_front())
    std::memset(late.front().piece.data, 0xBA, late.front().piece.size);
}

}  // namespace test::sim
