// What is checked of the host before a PCI device is opened.
#include <filesystem>
#include <headrace/transport/dpdk/host_checks.hpp>
#include <sstream>

#include "dpdk/harness/bridge.hpp"
#include "dpdk/harness/refusal.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/namespaces.hpp"

namespace test {
namespace {

// A PCI device's folder in sysfs, whose interface is a veth in an empty network.
class SharedNic {
 public:
  SharedNic() {
    enter_empty_network();
    network_shell("ip link add nic up type veth peer name wire; ip link set wire up");
    EXPECT(::mkdtemp(folder_.data()) != nullptr);
    std::filesystem::create_directories(folder_ + "/net/nic");
  }
  SharedNic(const SharedNic&) = delete;
  SharedNic& operator=(const SharedNic&) = delete;
  ~SharedNic() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  void join_bridge() const {
    network_shell("ip link add switch up type bridge; ip link set nic master switch");
    std::filesystem::create_symlink("../switch", folder_ + "/net/nic/upper_switch");
  }

  // Returns why DPDK may not have it, or nothing.
  [[nodiscard]] std::string refusal() const {
    try {
      hr::detail::dpdk::require_unused_by_kernel("0000:3b:00.0", folder_);
      return {};
    } catch (const hr::Error& error) {
      return error.what();
    }
  }

 private:
  std::string folder_ = (std::filesystem::temp_directory_path() / "headrace-nic-XXXXXX").string();
};

TEST_CASE("a NIC that has an address of the kernel's is refused, unless that is link-local") {
  check_in_child([] {
    const SharedNic nic;
    network_shell("ip address add fe80::7/64 dev nic");
    EXPECT(nic.refusal().empty());
    for (const std::string address :
         {"192.0.2.7/24 dev nic", "192.0.2.7/24 dev nic label nic:1", "2001:db8::7/64 dev nic"}) {
      network_shell("ip address add " + address);
      expect_mentions(nic.refusal(), {"0000:3b:00.0 is nic", "address", "virtual function"});
      network_shell("ip address del " + address);
    }
  });
}

TEST_CASE("a NIC that carries another interface is refused, unless both are down") {
  check_in_child([] {
    const SharedNic nic;
    nic.join_bridge();
    expect_mentions(nic.refusal(), {"is nic", "switch"});
    network_shell("ip link set switch down");
    expect_mentions(nic.refusal(), {"switch"});
    network_shell("ip link set nic down");
    EXPECT(nic.refusal().empty());
    network_shell("ip link set switch up");
    expect_mentions(nic.refusal(), {"switch"});
  });
}

TEST_CASE("the remedy for hugepages adds 512 MiB, in pages of the host's size") {
  const auto remedy = [](const std::string& reserved, const std::string& size) {
    return hr::detail::dpdk::hugepage_remedy(
        std::istringstream{"MemTotal: 9000 kB\nHugePages_Total: " + reserved +
                           "\nHugePages_Free: 0\nHugepagesize: " + size + " kB\n"});
  };
  CHECK(remedy("0", "2048") == "`sysctl vm.nr_hugepages=256`");
  CHECK(remedy("1000", "2048") == "`sysctl vm.nr_hugepages=1256`");
  CHECK(remedy("0", "524288") == "`sysctl vm.nr_hugepages=1`");
  CHECK(remedy("2", "1048576") == "`sysctl vm.nr_hugepages=3`");
}

}  // namespace
}  // namespace test
