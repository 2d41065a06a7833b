// Hosts with several NICs: which rails a channel opens, and which of them a transfer takes.
#include <fstream>

#include "sim/harness/stream.hpp"
#include "sim/harness/traffic.hpp"
#include "support/catch.hpp"
#include "support/link.hpp"
#include "support/trace.hpp"

namespace test::sim {
namespace {

// Two hosts that dial one address. Each NIC is given by its NUMA node, and moves 1 Gbit/s. The CPU rail is
// kept for failover.
class NicWorld : public World {
 public:
  using Nodes = std::vector<int>;

  NicWorld(const Nodes& at_dialler, const Nodes& at_acceptor, std::uint64_t seed = 1) : World{seed} {
    hosts_ = {&add(files_[dialler], at_dialler), &add(files_[acceptor], at_acceptor)};
  }

  // The first NICs are joined by the address's own cable.
  Pair& open() { return connect(*hosts_[dialler], *hosts_[acceptor], {nic_cable, {}}); }

  // Gives the acceptor's NICs that carry a message between memory on these NUMA nodes. A negative node stands
  // for memory that lies on several.
  std::string nics_of_send(Pair& pair, int from, int to) {
    hr::Buffer source = allocate(dialler, from);
    hr::Buffer destination = allocate(acceptor, to);
    return nics_of(pair, [&] {
      return std::array{pair.ends[dialler].send(hr::Tag{3}, source),
                        pair.ends[acceptor].recv(hr::Tag{3}, destination)};
    });
  }

  // Gives the acceptor's NICs that carry the payload of the two requests.
  template <class Start>
  std::string nics_of(Pair& pair, Start start) {
    const auto before = bytes_by_nic(pair);
    std::array<hr::Request, 2> requests = start();
    EXPECT(run_until([&] { return requests[0].test() && requests[1].test(); }, 5s));
    for (hr::Request& request : requests) EXPECT_OK(request.wait(0s));
    std::string nics;
    for (const auto& [nic, bytes] : bytes_by_nic(pair)) {
      if (!before.contains(nic) || bytes != before.at(nic)) hr::detail::append_item(nics, nic, " ");
    }
    return nics;
  }

  hr::Buffer allocate(std::size_t side, int numa_node) {
    hr::Buffer buffer = hosts_.at(side)->node.allocate(4 * mib);
    const hr::Slice all = buffer;
    hr::detail::Internals::of(all).region()->set_found_numa_node(numa_node);
    return buffer;
  }

 private:
  static std::map<std::string, std::uint64_t> bytes_by_nic(const Pair& pair) {
    std::map<std::string, std::uint64_t> bytes;
    for (const hr::RailStats& rail : pair.ends[acceptor].stats().rails) {
      if (const std::uint64_t moved = rail.bytes_sent + rail.bytes_received) bytes[rail.detail] += moved;
    }
    return bytes;
  }

  Host& add(const ScratchFile& file, const Nodes& numa_nodes) {
    std::vector<hr::detail::Nic> nics;
    std::ofstream text{file.path()};
    for (const int node : numa_nodes) {
      const std::string index = std::to_string(nics.size());
      nics.push_back({.name = "nic" + index, .sysfs_path = {}, .link = {}, .named = true});
      text << "<cpu numaid='" << node << "'><pci busid='0000:0" << index << ":00.0'><net name='nic" << index
           << "'/></pci></cpu>";
    }
    text.close();
    return add_host({.schedule = {.mode = hr::ScheduleMode::offload_first, .cpu_budget = 0},
                     .topology_file = file.path()},
                    Transports::offload_and_cpu, nics);
  }

  std::array<ScratchFile, 2> files_;
  std::array<Host*, 2> hosts_{};
};

const NicWorld::Nodes two_sockets{0, 0, 1, 1};

TEST_CASE("one address gives a rail for each pair of NICs, and memory on no one node takes them all") {
  NicWorld world{two_sockets, two_sockets};
  Pair& pair = world.open();
  for (const hr::Channel& end : pair.ends) {
    CHECK(end.stats().rails.size() == 5);
    CHECK(end.stats().fallbacks.empty());
  }
  Stream stream{world, pair};
  world.run_for(200ms);
  CHECK(stream.rate_over(500ms) / gbit(4) >= 0.97);
}

TEST_CASE("a transfer takes the rails nearest to its memory at both ends") {
  NicWorld world{two_sockets, {0, 1, 0, 1}};
  Pair& pair = world.open();
  CHECK(world.nics_of_send(pair, 0, -1) == "nic0 nic1");
  CHECK(world.nics_of_send(pair, 1, -1) == "nic2 nic3");
  CHECK(world.nics_of_send(pair, -1, 1) == "nic1 nic3");
  CHECK(world.nics_of_send(pair, 1, 0) == "nic2");
  CHECK(world.nics_of_send(pair, -1, -1) == "nic0 nic1 nic2 nic3");

  hr::Buffer local = world.allocate(dialler, 0);
  hr::Buffer remote = world.allocate(acceptor, 1);
  const hr::Window window = pair.ends[acceptor].expose(remote, hr::Access::read_write);
  hr::Channel& channel = pair.ends[dialler];
  CHECK(world.nics_of(pair, [&] {
    return std::array{channel.read(window.token(), 0, local), channel.write(window.token(), 0, local)};
  }) == "nic1");
}

TEST_CASE("transfers of different NUMA nodes run side by side, each at the speed of its own NICs") {
  NicWorld world{two_sockets, two_sockets};
  Pair& pair = world.open();
  std::array sources{world.allocate(dialler, 0), world.allocate(dialler, 1)};
  std::array destinations{world.allocate(acceptor, 0), world.allocate(acceptor, 1)};
  const Instant start = world.now();
  std::vector<hr::Request> receives;
  std::vector<hr::Request> sends;
  // All those of the first node are queued ahead of the others.
  const std::size_t count = GENERATE(16U, 256U);
  CAPTURE(count);
  const std::size_t size = 64 * mib / count;
  for (std::size_t index = 0; index < 2 * count; ++index) {
    receives.push_back(pair.ends[acceptor].recv(hr::Tag{1}, destinations.at(index / count)));
    sends.push_back(pair.ends[dialler].send(hr::Tag{1}, sources.at(index / count).slice(0, size)));
  }
  REQUIRE(world.run_until([&] { return receives[count - 1].test() && receives.back().test(); }, 5s));
  CHECK(128.0 * mib / hr::detail::in_seconds(world.now() - start) / gbit(4) >= 0.95);
  world.run_for(100ms);
}

TEST_CASE("when the near rails fail a transfer takes the far ones, and returns when they heal") {
  NicWorld world{two_sockets, two_sockets};
  Pair& pair = world.open();
  world.network.cable_between(2, 2).cut();
  world.nics_of_send(pair, 1, 1);
  CHECK(world.nics_of_send(pair, 1, 1) == "nic3");
  world.network.cable_between(3, 3).cut();
  CHECK(world.nics_of_send(pair, 1, 1) == "nic0 nic1");
  CHECK(contains(fallback_about(pair.ends[dialler].stats(), "offload on nic3").value_or(""), "failed"));
  world.network.cable_between(2, 2).heal();
  world.run_for(4s);
  CHECK(world.nics_of_send(pair, 1, 1) == "nic2");
}

TEST_CASE("a host with one NIC reaches each NIC of a host with more") {
  const bool dialler_has_more = GENERATE(false, true);
  NicWorld world{dialler_has_more ? two_sockets : NicWorld::Nodes{0},
                 dialler_has_more ? NicWorld::Nodes{0} : two_sockets};
  Pair& pair = world.open();
  CHECK(pair.ends[dialler].stats().rails.size() == 5);
  CHECK(world.nics_of_send(pair, 1, 1) == (dialler_has_more ? "nic0" : "nic2 nic3"));
}

TEST_CASE("NICs that cannot reach each other delay the start only briefly, and join if they ever can") {
  NicWorld world{two_sockets, two_sockets};
  world.network.cable_between(3, 3).cut();
  const Instant start = world.now();
  Pair& pair = world.open();
  CHECK(world.now() - start < 250ms);
  CHECK(world.nics_of_send(pair, 1, 1) == "nic2");
  world.run_for(3s);
  CHECK(contains(fallback_about(pair.ends[dialler].stats(), "offload on nic3").value_or(""),
                 "did not connect"));
  world.network.cable_between(3, 3).heal();
  world.run_for(5s);
  CHECK(world.nics_of_send(pair, 1, 1) == "nic2 nic3");
}

TEST_CASE("two hosts with one NIC each get no further rail") {
  NicWorld world{{0}, {1}};
  Pair& pair = world.open();
  CHECK(pair.ends[dialler].stats().rails.size() == 2);
  CHECK(world.nics_of_send(pair, 1, 0) == "nic0");
}

TEST_CASE("random traffic arrives whole while the rails between NICs break and heal") {
  for (std::uint64_t seed = 1; seed <= 30; ++seed) {
    CAPTURE(seed);
    NicWorld world{two_sockets, {0, 1, 1}, seed};
    world.network.moves_payload = true;
    Random random{seed};
    Pair& pair = world.open();
    Traffic traffic{world, pair, random, 500ms, false};
    std::vector<Cable*> cables;
    cables.reserve(world.network.cables.size());
    for (auto& [name, cable] : world.network.cables) cables.push_back(&cable);
    const auto run_to = [&](Instant end) {
      while (world.now() < end && !traffic.over())
        world.run_until([&] { return traffic.over(); }, std::min(end, traffic.next_call()) - world.now());
    };
    for (int step = 0; step < 20; ++step) {
      Cable& cable = *cables[random.below(cables.size())];
      random.one_in(2) ? world.network.break_cable(cable, world.now(), 5ms) : cable.heal();
      run_to(world.now() + random.up_to(50ms));
    }
    for (Cable* const cable : cables) cable->heal();
    run_to(world.now() + 20s);
    REQUIRE(traffic.over());
    traffic.check_memory();
  }
}

}  // namespace
}  // namespace test::sim
