// RoCE rails whose next hop is slow to answer ARP, or never does. The software NICs reach each other whatever
// the kernel knows, and their `ibv_modify_qp` never blocks. So these show that a rail waits for the kernel
// before it makes that call.
#include <headrace/transport/rdma/next_hop.hpp>

#include "rdma/harness/site.hpp"
#include "rdma/harness/soft_nics.hpp"
#include "support/catch.hpp"
#include "support/link.hpp"
#include "support/namespaces.hpp"

namespace test {
namespace {

struct VethEnd {
  std::string device;
  std::string index;
  std::string host;
  std::string nic;

  [[nodiscard]] std::string description() const {
    return "mlx5_roce,name=" + nic + ",ip=" + host + ",interface=" + index;
  }

  void learn_of(const std::string& other_host) const {
    ip({"neighbour", "replace", other_host, "lladdr", "02:00:00:00:00:01", "dev", device});
  }
};

const VethEnd dialling_end{"near", "11", "198.18.1.1", "near_nic"};
const VethEnd accepting_end{"far", "12", "198.18.1.2", "far_nic"};

// Neither end answers ARP, since the kernel ignores a request from one of its own addresses.
void enter_network_with_mute_veth() {
  enter_empty_network();
  ip({"link", "add", dialling_end.device, "index", dialling_end.index, "type", "veth", "peer", "name",
      accepting_end.device, "index", accepting_end.index});
  for (const VethEnd* const end : {&dialling_end, &accepting_end}) {
    ip({"address", "add", end->host + "/24", "dev", end->device});
    ip({"link", "set", end->device, "up"});
  }
}

void resolve_next_hop(bool at_dialler) {
  if (at_dialler) return dialling_end.learn_of(accepting_end.host);
  accepting_end.learn_of(dialling_end.host);
}

Backend backend_on(const std::string& devices) {
  Backend chosen = backend();
  chosen.options.rdma.devices = devices;
  return chosen;
}

TEST_CASE("RoCE packets fit the interface of the GID, whatever the port allows", "[soft]") {
  using Row = std::pair<int, std::size_t>;
  const Row row = GENERATE(Row{1500, 1024}, Row{4096, 2048}, Row{4192, 4096});
  CAPTURE(row.first);
  check_in_child([&] {
    enter_network_with_mute_veth();
    ip({"link", "set", dialling_end.device, "mtu", "9000"});
    ip({"link", "set", accepting_end.device, "mtu", std::to_string(row.first)});
    const SoftNics nics{dialling_end.description() + " " + accepting_end.description()};
    resolve_next_hop(true);
    resolve_next_hop(false);
    hr::AnyNode dialler = backend_on(dialling_end.nic).node();
    hr::AnyNode acceptor = backend_on(accepting_end.nic).node();
    const hr::Listener listener = acceptor.listen("127.0.0.1:0");
    hr::Channel channel = dialler.connect(listener.address());
    hr::Request ready = channel.ready();
    repeat_until([&] {
      acceptor.poll();
      return ready.test();
    });
    EXPECT_OK(ready.wait(0s));
    EXPECT(nics->queue_pairs().front().path_mtu == row.second);
  });
}

TEST_CASE("a RoCE rail connects once its next hop is known, and the nodes run meanwhile", "[soft]") {
  const bool dialler_waits = GENERATE(false, true);
  check_in_child([&] {
    enter_network_with_mute_veth();
    const SoftNics nics{dialling_end.description() + " " + accepting_end.description()};
    resolve_next_hop(!dialler_waits);
    hr::AnyNode dialler = backend_on(dialling_end.nic).node();
    hr::AnyNode acceptor = backend_on(accepting_end.nic).node();
    const hr::Listener listener = acceptor.listen("127.0.0.1:0");
    hr::Channel channel = dialler.connect(listener.address());
    hr::Request ready = channel.ready();
    const auto has_ended = [&] {
      acceptor.poll();
      return ready.test();
    };
    repeat_until([&] { return has_ended() || contains(channel.stats().reason, "setting up the rails"); });
    for (const Stopwatch watch; watch.elapsed() < 100ms;) EXPECT(!has_ended());
    resolve_next_hop(dialler_waits);
    repeat_until(has_ended);
    EXPECT_OK(ready.wait(0s));
  });
}

TEST_CASE("a NIC whose next hop does not answer says so, and joins the channel once it does", "[soft]") {
  const bool dialler_waits = GENERATE(false, true);
  check_in_child([&] {
    enter_network_with_mute_veth();
    const SoftNics nics{"mlx5 " + dialling_end.description() + " " + accepting_end.description()};
    resolve_next_hop(!dialler_waits);
    Link link{backend_on("mlx5_0," + dialling_end.nic), backend_on("mlx5_0," + accepting_end.nic)};
    link.poll_until([&] {
      EXPECT(link.carries(small));
      return fallback_about(link.tx.stats(), "does not answer ARP").has_value();
    });
    resolve_next_hop(dialler_waits);
    link.poll_until([&] { return link.tx.stats().rails.size() == 2; });
    EXPECT(link.carries(4 * mib));
  });
}

// The software NICs have no routable GID of IPv6, so this uses none. Its tag keeps it out of the guest, which
// allows no namespaces.
TEST_CASE("the next hop to a GID of IPv6 is looked up too", "[soft]") {
  namespace rdma = hr::detail::rdma;
  const std::string prefix = GENERATE("2001:db8::", "fe80::");
  check_in_child([&] {
    enter_network_with_mute_veth();
    ip({"address", "add", prefix + "1/64", "dev", dialling_end.device, "nodad"});
    const auto gid_at = [&](const std::string& suffix) {
      rdma::Gid gid{};
      EXPECT(::inet_pton(AF_INET6, (prefix + suffix).c_str(), gid.data()) == 1);
      return gid;
    };
    rdma::Port port;
    port.interface = static_cast<std::uint32_t>(std::stoul(dialling_end.index));
    port.address = {.gid = gid_at("1"), .protocol = rdma::Protocol::roce_v2};
    struct Outcome {
      void set(bool value) { answered = value; }
      std::optional<bool> answered;
    } outcome;
    hr::detail::Poller poller;
    rdma::NextHopLookup lookup{poller, hr::detail::Callback<bool>::to<&Outcome::set>(&outcome)};
    // The link takes a moment to come up.
    repeat_until([&] { return lookup.start(port, gid_at("2")); });
    dialling_end.learn_of(prefix + "2");
    repeat_until([&] { return poller.dispatch(); });
    EXPECT(outcome.answered == true);
    EXPECT(!lookup.start(port, gid_at("2")));
  });
}

}  // namespace
}  // namespace test
