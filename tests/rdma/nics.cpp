// Hosts with several NICs. tests/sim has the choice among their rails.
#include <sys/resource.h>

#include "rdma/harness/site.hpp"
#include "rdma/harness/soft_nics.hpp"
#include "support/catch.hpp"
#include "support/link.hpp"
#include "support/namespaces.hpp"

namespace test {
namespace {

Backend with_devices(const std::string& devices) {
  Backend chosen = backend();
  chosen.options.rdma.devices = devices;
  return chosen;
}

// Gives the device of each rail that is in service.
std::string devices_of(const hr::Channel& channel) {
  std::string names;
  for (const hr::RailStats& rail : channel.stats().rails) {
    if (rail.state == hr::RailState::active)
      hr::detail::append_item(names, rail.detail.substr(0, rail.detail.find(' ')), ",");
  }
  return names;
}

void await_devices(Link& link, const std::string& at_dialler, const std::string& at_acceptor) {
  link.poll_until([&] { return devices_of(link.tx) == at_dialler && devices_of(link.rx) == at_acceptor; });
}

// Enters a network in which the ends of a channel have different addresses, as on two hosts.
Backend as_between_hosts() {
  enter_empty_network();
  for (const std::string& host : {near_host, far_host}) ip({"address", "add", host, "dev", "lo"});
  ip({"route", "replace", "local", far_host, "dev", "lo", "src", near_host, "table", "local"});
  Backend chosen = backend();
  chosen.listen = far_host + ":0";
  chosen.options.trust_network = true;
  return chosen;
}

TEST_CASE("between two hosts, one address gives a rail on each NIC, and within one host a lone rail",
          "[soft]") {
  check_in_child([] {
    const SoftNics nics{"mlx5 mlx5 mlx5_roce"};
    EXPECT(devices_of(Link{backend()}.tx) == "mlx5_0");

    Backend chosen = as_between_hosts();
    Link link{chosen};
    await_devices(link, "mlx5_0,mlx5_1,mlx5_2", "mlx5_0,mlx5_1,mlx5_2");
    link.poll_until([&] {
      EXPECT(link.carries(4 * mib));
      return std::ranges::all_of(link.tx.stats().rails, &hr::RailStats::bytes_sent);
    });

    chosen.options.local_address = near_host;
    EXPECT(devices_of(Link{chosen}.tx) == "mlx5_0");
  });
}

TEST_CASE("under a tight memlock limit, a channel keeps to the rail of its address, and says why", "[soft]") {
  check_in_child([] {
    const SoftNics nics{"mlx5 mlx5"};
    const Backend chosen = as_between_hosts();
    const rlimit limit{.rlim_cur = 3584 * kib, .rlim_max = 3584 * kib};
    if (::setrlimit(RLIMIT_MEMLOCK, &limit) != 0) throw Unsupported{"the memlock limit is lower already"};
    // This process has CAP_IPC_LOCK only in its own user namespace, which does not lift the limit.
    Link link{chosen};
    EXPECT(link.carries(small) && devices_of(link.tx) == "mlx5_0");
    EXPECT(contains(fallback_about(link.tx.stats(), "rdma on mlx5_1").value_or(""), "ulimit -l"));
  });
}

TEST_CASE("named devices are the only ones used, and are paired by subnet", "[soft]") {
  const SoftNics nics{
      "mlx5_roce mlx5_roce,ip=198.18.1.1,subnet=1 mlx5_roce,ip=198.18.2.1,subnet=2 "
      "mlx5_roce,ip=198.18.2.2,subnet=2 mlx5_roce,ip=198.18.1.2,subnet=1"};
  Link link{with_devices("mlx5_1, mlx5_2:1"), with_devices("mlx5_3,mlx5_4")};
  await_devices(link, "mlx5_2,mlx5_1", "mlx5_3,mlx5_4");
  CHECK(link.carries(4 * mib));
  CHECK(link.tx_node.report().at(0).detail == "mlx5_1, mlx5_2");
  CHECK(devices_of(Link{with_devices("mlx5_3")}.tx) == "mlx5_3");
}

TEST_CASE("a channel opens on the NICs that reach each other, though the first do not", "[soft]") {
  const SoftNics nics{"mlx5 mlx5"};
  nics->set_link("mlx5_0", soft_verbs::Link::silent);
  Backend chosen = with_devices("mlx5_0,mlx5_1");
  // The retries of the silent NIC must not be what ends the wait.
  chosen.options.rdma.ack_timeout = 100s;
  Link link{chosen};
  await_devices(link, "mlx5_1", "mlx5_1");
  CHECK(link.carries(large));
}

TEST_CASE("a NIC whose port goes down leaves its work to the others, and comes back", "[soft]") {
  const SoftNics nics{"mlx5 mlx5"};
  Link link{with_devices("mlx5_0,mlx5_1")};
  await_devices(link, "mlx5_0,mlx5_1", "mlx5_0,mlx5_1");
  nics->set_link("mlx5_1", soft_verbs::Link::down);
  CHECK(link.carries(4 * mib));
  await_devices(link, "mlx5_0", "mlx5_0");
  CHECK(fallback_about(link.tx.stats(), "rdma on mlx5_1"));
  nics->set_link("mlx5_1", soft_verbs::Link::up);
  await_devices(link, "mlx5_0,mlx5_1", "mlx5_0,mlx5_1");
  CHECK(link.carries(4 * mib));
}

TEST_CASE("a list of devices that is wrong is refused in words that say why", "[soft]") {
  const SoftNics nics{"mlx5 mlx5"};
  const auto [devices, words] = GENERATE(table<std::string, std::string>(
      {{"mlx5_0,mlx5_9", "Options::rdma.devices names \"mlx5_9\", and this host has only mlx5_0, mlx5_1"},
       {"mlx5_0:2", "port 2 of mlx5_0, which has no such port"},
       {"mlx5_0:0", "neither DEVICE nor DEVICE:PORT"},
       {"mlx5_0:1:1", "neither DEVICE nor DEVICE:PORT"},
       {"mlx5_0,", "neither DEVICE nor DEVICE:PORT"}}));
  const Backend chosen = with_devices(devices);
  const std::string text = thrown_by([&] { return chosen.node(); }).text;
  CAPTURE(text);
  CHECK(contains(text, words));
}

TEST_CASE("HEADRACE_RDMA_DEVICES names the devices, unless the option does", "[soft]") {
  check_in_child([] {
    const SoftNics nics{"mlx5 mlx5"};
    ::setenv("HEADRACE_RDMA_DEVICES", "mlx5_1", 1);
    EXPECT(devices_of(Link{backend()}.tx) == "mlx5_1");
    EXPECT(devices_of(Link{with_devices("mlx5_0")}.tx) == "mlx5_0");
  });
}

TEST_CASE("Soft-RoCE devices that are named each get a rail", "[guest]") {
  Link link{with_devices("rxe0,rxe1")};
  link.poll_until([&] { return std::ranges::count(devices_of(link.tx), ',') == 2; });
  link.poll_until([&] {
    REQUIRE(link.carries(mib));
    return std::ranges::all_of(link.tx.stats().rails, &hr::RailStats::bytes_sent);
  });
}

}  // namespace
}  // namespace test
