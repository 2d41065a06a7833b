// The choice of NICs, on the PCI trees of real hosts. Each tree is built as sysfs would show it.
#include <filesystem>
#include <fstream>
#include <headrace/channel/wire/nic_list.hpp>
#include <headrace/topology/drawing.hpp>
#include <headrace/topology/nic_table.hpp>

#include "support/catch.hpp"
#include "support/link.hpp"
#include "support/trace.hpp"

namespace test::topology {
namespace {

namespace fs = std::filesystem;
using namespace hr::detail;
using hr::PciDistance;

std::string hex(int number, int digits = 2) {
  std::array<char, 16> text{};
  std::snprintf(text.data(), text.size(), "%0*x", digits, static_cast<unsigned>(number));
  return text.data();
}

std::string on_bus(int bus, int slot = 0) { return "0000:" + hex(bus) + ":" + hex(slot) + ".0"; }

// A made-up sysfs. A device is given by its path below /sys/devices.
class MadeUpHost {
 public:
  void add_gpu(const std::string& path, int numa_node) {
    gpus_.push_back(add_function(path, numa_node).filename());
  }

  void add_nic(const std::string& name, const std::string& path, int numa_node, std::uint32_t gbits = 100) {
    const fs::path folder = add_function(path, numa_node) / "infiniband" / name;
    fs::create_directories(folder);
    nics_.push_back({name, link("class/infiniband", folder), {LinkKind::infiniband, 0, gbits}});
  }

  void add_numa_node(int node, const std::string& distances) const {
    write("devices/system/node/node" + std::to_string(node) + "/distance", distances + "\n");
  }

  void use_file(const std::string& text) { options.topology_file = write("topology.xml", text); }

  [[nodiscard]] NicTable table() const {
    NicTable made{options, root_};
    made.add("rdma", nics_);
    return made;
  }

  [[nodiscard]] PciPlace gpu(std::size_t index) const { return table().host().place_of(gpus_.at(index)); }

  [[nodiscard]] std::string route_of(std::size_t index) const {
    return describe_gpu_route(table().all(), gpu(index), options.gpu.max_nic_distance);
  }

  [[nodiscard]] NicCosts costs_of(std::size_t index) const {
    return costs_to_gpu(table().all(), gpu(index), options.gpu.max_nic_distance);
  }

  // Gives a GPU's row of `nvidia-smi topo -m`.
  [[nodiscard]] std::string row_of(std::size_t index) const {
    constexpr std::array names{"PIX", "PXB", "PHB", "NODE", "SYS"};
    const NicTable nics = table();
    std::string row;
    for (const PlacedNic& nic : nics.all())
      append_item(row, names.at(static_cast<std::size_t>(pci_distance(gpu(index), nic.place))), " ");
    return row;
  }

  [[nodiscard]] std::string nics_of_numa_node(int node) const {
    const NicTable nics = table();
    return names_of(
        best_nics(nics.all(), costs_to_numa_node(nics.all(), node, nics.host().numa_distances())));
  }

  hr::Options options;

 private:
  fs::path write(const std::string& path, const std::string& text) const {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream{root_ / path} << text;
    return root_ / path;
  }

  fs::path link(const char* folder, const fs::path& target) const {
    fs::create_directories(root_ / folder);
    fs::create_directory_symlink(target, root_ / folder / target.filename());
    return root_ / folder / target.filename();
  }

  fs::path add_function(const std::string& path, int numa_node) const {
    fs::path folder = write("devices/" + path + "/numa_node", std::to_string(numa_node) + "\n").parent_path();
    link("bus/pci/devices", folder);
    return folder;
  }

  ScratchFile scratch_;
  fs::path root_{scratch_.path()};
  std::vector<std::string> gpus_;
  std::vector<Nic> nics_;
};

// Gives the path of the first switch below a root port.
std::string below_root_port(int bus) {
  return "pci0000:" + hex(bus) + "/" + on_bus(bus) + "/" + on_bus(bus + 1);
}

// Gives the path of what is plugged into a port of the switch at `path`, whose own bus is `bus`.
std::string below(const std::string& path, int bus, int port, int plugged_bus) {
  return path + "/" + on_bus(bus + 1, port) + "/" + on_bus(plugged_bus);
}

// The first board of an NVIDIA DGX-2, which has eight GPUs, and one NIC of the second. The GPUs and switches
// are as in hwloc's tests/hwloc/xml/nvidiaDGX2.xml. The NICs are where `nvidia-smi topo -m` puts them, in
// https://github.com/NVIDIA/nccl-tests/issues/78.
void build_dgx2(MadeUpHost& host) {
  int nic = 0;
  for (const auto& [root, first] : {std::pair{0x2b, 0x32}, std::pair{0x4e, 0x55}}) {
    for (const auto& [port, bus] : {std::pair{0x04, first}, std::pair{0x0c, first + 5}}) {
      const std::string leaf = below(below_root_port(root), root + 1, port, bus);
      host.add_gpu(below(leaf, bus, 0x00, bus + 2), 0);
      host.add_nic("mlx5_" + std::to_string(nic++), below(leaf, bus, 0x04, bus + 3), 0);
      host.add_gpu(below(leaf, bus, 0x10, bus + 4), 0);
    }
  }
  host.add_nic("mlx5_6", below(below_root_port(0xae), 0xaf, 0x04, 0xb8), 1);
}

// IBM Cloud's gx3d-160x1792x8h100, from the NCCL topology file in its "NVIDIA H100 cluster network profile".
// Its NICs are numbered against the order of its GPUs.
void build_ibm_h100(MadeUpHost& host) {
  for (int index = 0; index < 8; ++index) {
    const int bus = 0xa1 + 10 * index;
    const std::string path = below_root_port(bus - 1);
    host.add_gpu(below(path, bus, 1, bus + 3), index / 4);
    host.add_nic("mlx5_" + std::to_string(7 - index), below(path, bus, 0, bus + 2), index / 4, 200);
  }
}

// AWS's p4d.24xlarge, from tests/unit/fixtures/topology/p4d/topology.xml of aws/aws-ofi-nccl. The guest sees
// a host bridge in place of each switch.
void build_aws_p4d(MadeUpHost& host) {
  for (const int bus : {0x10, 0x20, 0x90, 0xa0}) {
    const std::string bridge = "pci0000:" + hex(bus) + "/";
    host.add_nic("rdmap" + std::to_string(bus) + "s27", bridge + on_bus(bus, 0x1b), bus / 0x80);
    host.add_gpu(bridge + on_bus(bus, 0x1c), bus / 0x80);
    host.add_gpu(bridge + on_bus(bus, 0x1d), bus / 0x80);
  }
}

// Azure's ND H100 v5, from topology/ndv5-topo.xml of Azure/azhpc-images. Hyper-V gives each device a PCI
// domain of its own. This returns a topology file with the switches that it hides.
std::string build_azure_ndv5(MadeUpHost& host) {
  const auto address = [](int domain) { return hex(domain, 4) + ":00:00.0"; };
  const auto path = [&](int domain) {
    return "LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00/" + std::to_string(domain) + "/pci" +
           hex(domain, 4) + ":00/" + address(domain);
  };
  std::string file = "<!-- It may say <pci> here. -->\n<system version=\"1\">";
  int index = 0;
  for (const int domain : {0x1, 0x2, 0x3, 0x8, 0x9, 0xa, 0xb, 0xc}) {
    host.add_gpu(path(domain), index / 4);
    host.add_nic("mlx5_ib" + std::to_string(index), path(0x101 + index), index / 4, 400);
    if (index % 4 == 0) file += "<cpu arch='x86_64' numaid = '" + std::to_string(index / 4) + "'>";
    file += "<pci\n  busid=\"FFFF:FF:" + hex(index + 1) + ".0\" link_speed=\"32.0 GT/s PCIe\"><pci busid=\"" +
            address(domain) + "\"/><pci busid=\"" + address(0x101 + index) + "\" /></pci>";
    if (++index % 4 == 0) file += "</cpu>";
  }
  return file + "</system>";
}

TEST_CASE("on a DGX-2, distances are as nvidia-smi gives them, and each GPU takes the NIC on its switch") {
  MadeUpHost host;
  build_dgx2(host);
  CHECK(host.row_of(0) == "PIX PXB NODE NODE SYS");
  CHECK(host.row_of(3) == "PXB PIX NODE NODE SYS");
  CHECK(host.row_of(4) == "NODE NODE PIX PXB SYS");
  for (std::size_t gpu = 0; gpu < 8; ++gpu)
    CHECK(host.route_of(gpu) == "direct by mlx5_" + std::to_string(gpu / 2) + ", on the same PCI switch");
  CHECK(host.nics_of_numa_node(0) == "mlx5_0, mlx5_1, mlx5_2, mlx5_3");
  CHECK(host.nics_of_numa_node(1) == "mlx5_6");
}

TEST_CASE("a GPU is staged on a NIC beyond the limit, which an option moves") {
  MadeUpHost host;
  build_dgx2(host);
  const auto costs = [&](std::optional<PciDistance> limit) {
    host.options.gpu.max_nic_distance = limit;
    const NicCosts found = host.costs_of(0);
    return std::vector{found.of(0), found.of(1), found.of(2), found.of(4)};
  };
  using enum NicCost;
  CHECK(costs({}) == std::vector{nearest, near, staged, staged});
  CHECK(costs(PciDistance::same_switch) == std::vector{nearest, staged, staged, staged});
  CHECK(costs(PciDistance::numa_node) == std::vector{nearest, near, near, staged});
  CHECK(costs(PciDistance::system) == std::vector{nearest, near, near, far});
}

TEST_CASE("NICs are listed by PCI address, whatever their names") {
  MadeUpHost host;
  build_ibm_h100(host);
  for (std::size_t gpu = 0; gpu < 8; ++gpu) {
    CHECK(host.route_of(gpu) == "direct by mlx5_" + std::to_string(7 - gpu) + ", on the same PCI switch");
    CHECK(host.costs_of(gpu).of(gpu) == NicCost::nearest);
  }
}

TEST_CASE("a virtual machine that hides its switches keeps direct RDMA within each NUMA node") {
  MadeUpHost host;
  SECTION("AWS p4d") {
    build_aws_p4d(host);
    CHECK(host.row_of(5) == "SYS SYS PHB NODE");
    CHECK(host.route_of(5) == "direct by rdmap144s27, across a host bridge");
    CHECK(host.costs_of(5).of(3) == NicCost::near);
    CHECK(host.costs_of(5).of(0) == NicCost::staged);
  }
  SECTION("Azure ND H100 v5, whose topology file then narrows the choice") {
    const std::string file = build_azure_ndv5(host);
    CHECK(host.route_of(5) ==
          "direct by mlx5_ib4, mlx5_ib5, mlx5_ib6, mlx5_ib7, across the host bridges of a NUMA node");
    host.use_file(file);
    CHECK(host.row_of(5) == "SYS SYS SYS SYS NODE PIX NODE NODE");
    CHECK(host.route_of(5) == "direct by mlx5_ib5, on the same PCI switch");
  }
  SECTION("one that shows no NUMA nodes either") {
    host.add_gpu("pci0000:00/0000:00:05.0", -1);
    host.add_nic("mlx5_0", "pci0000:00/0000:00:06.0", -1);
    host.add_nic("mlx5_1", "pci0000:00/0000:00:07.0", -1);
    CHECK(host.route_of(0) == "direct by mlx5_0, mlx5_1, across a host bridge");
  }
}

TEST_CASE("a device whose place is not known is never staged for its distance") {
  MadeUpHost host;
  build_dgx2(host);
  NicTable table = host.table();
  CHECK(costs_to_gpu(table.all(), table.host().place_of("0000:ff:00.0"), {}) == NicCosts{});
  table.add("fabric", {{"rxe0", "/no/such/folder", {}}});
  CHECK_FALSE(must_stage(host.gpu(0), table.all().back().place, PciDistance::same_switch));
}

TEST_CASE("host memory takes the NICs of its socket if its NUMA node has none, and passes over a slow one") {
  MadeUpHost host;
  host.add_numa_node(0, "10 12 32 32");
  host.add_numa_node(1, "12 10 32 32");
  host.add_numa_node(2, "32 32 10 12");
  host.add_numa_node(3, "32 32 12 10");
  host.add_nic("fast1", "pci0000:10/0000:10:01.0/0000:11:00.0", 1, 400);
  host.add_nic("slow2", "pci0000:80/0000:80:01.0/0000:81:00.0", 2, 25);
  host.add_nic("fast3", "pci0000:c0/0000:c0:01.0/0000:c1:00.0", 3, 400);
  CHECK(host.nics_of_numa_node(0) == "fast1");
  CHECK(host.nics_of_numa_node(2) == "fast3");
}

TEST_CASE("a region's NUMA node is looked for until a page is resident, and then kept") {
  const BlockRef block = whole_block(Region::allocate(mib, hr::Memory::host, false));
  const Piece piece{block.get()->bytes.data(), mib, block.get()};
  CHECK_FALSE(numa_node_of(piece));
  // A container's filter may forbid the question, which is then not repeated.
  const bool forbidden = piece.region()->found_numa_node() == Region::no_numa_node;
  *piece.data = std::byte{1};
  CHECK(numa_node_of(piece).has_value() != forbidden);
  CHECK(piece.region()->found_numa_node());
  piece.region()->set_found_numa_node(7);
  CHECK(numa_node_of(piece) == 7);
  CHECK_FALSE(numa_node_of({piece.data, mib, nullptr}));
}

TEST_CASE("an unusable topology file is refused in words that say why") {
  MadeUpHost host;
  const auto [text, words] = GENERATE(table<std::string, std::string>(
      {{"", "has no <pci> element"},
       {"<topology version=\"2.0\"></topology>", "is no NCCL topology file"},
       {"<cpu><pci busid=\"0000:01:00.0\"/></cpu>", "has a <cpu> element with no numaid"},
       {"<pci busid=\"01:00\"/>", "has the busid \"01:00\", which is no PCI address"},
       {"<pci busid=\"0000:01:00.0/>", "no closing quote"},
       {"<pci busid=\"0000:01:00.0\">", "does not close the <pci> element of 0000:01:00.0"},
       {"</pci>", "is not open"},
       {"<pci busid", "ends inside a tag"}}));
  host.use_file(text);
  const Thrown thrown = thrown_by([&] { return host.table(); });
  CAPTURE(thrown.text);
  CHECK(thrown.code == hr::Errc::bad_option);
  CHECK(contains(thrown.text, host.options.topology_file));
  CHECK(contains(thrown.text, words));

  host.options.topology_file += ".missing";
  CHECK(contains(thrown_by([&] { return host.table(); }).text, "No such file"));
}

// Each NIC is written as its subnet, and its speed if that matters.
std::vector<ListedNic> roce(std::initializer_list<std::array<std::uint32_t, 2>> nics) {
  std::vector<ListedNic> list;
  for (const auto& [subnet, gbits] : nics) list.push_back({"rdma", {LinkKind::roce, subnet, gbits}});
  return list;
}

std::string text_of(std::vector<NicPair> pairs) {
  std::ranges::sort(pairs, {}, word_of);
  std::string text;
  for (const NicPair pair : pairs)
    append_item(text, std::to_string(pair.own) + std::to_string(pair.peers), " ");
  return text;
}

std::string paired(NicList own, NicList peers) { return text_of(NicPairing{own, peers}.pairs()); }

TEST_CASE("NICs are paired by subnet, then by speed, and then in order") {
  CHECK(paired(roce({{1}, {1}, {1}}), roce({{1}, {1}, {1}})) == "00 11 22");
  CHECK(paired(roce({{1}, {2}, {3}}), roce({{3}, {1}, {2}})) == "20 01 12");
  // In a routed network, each port has a subnet of its own.
  CHECK(paired(roce({{1}, {2}, {3}}), roce({{4}, {5}, {6}})) == "00 11 22");
  CHECK(paired(roce({{1, 25}, {2, 400}, {3, 400}}), roce({{4, 400}, {5, 400}, {6, 25}})) == "10 21 02");
}

TEST_CASE("where one end has more NICs, each still gets a rail") {
  CHECK(paired(roce({{1}}), roce({{1}, {1}, {1}})) == "00 01 02");
  CHECK(paired(roce({{1}, {1}, {1}, {1}}), roce({{1}, {1}})) == "00 20 11 31");
  CHECK(paired(roce({{1}, {1}, {2}}), roce({{2}, {1}})) == "20 01 11");
}

TEST_CASE("NICs of different kinds or transports are never paired") {
  std::vector<ListedNic> own = roce({{1}, {1}, {1}});
  own[0].link.kind = LinkKind::infiniband;
  own[2].transport = "fabric";
  CHECK(paired(own, roce({{1}})) == "10");
  CHECK(paired(own, {}).empty());
}

TEST_CASE("a crossing pair is wanted only where it spares staging") {
  MadeUpHost host;
  build_ibm_h100(host);
  const NicTable table = host.table();
  const auto wanted = [&](const Affinity& affinity) {
    const NicPairing aligned{table.listed(), table.listed()};
    unsigned least = UINT_MAX;
    for (const NicPair pair : aligned.pairs()) least = std::min(least, affinity.cost(pair));
    return text_of(crossing_pairs(table.listed(), table.listed(), affinity, least));
  };
  CHECK(wanted({host.costs_of(2), host.costs_of(5)}) == "25");
  CHECK(wanted({host.costs_of(2), host.costs_of(2)}).empty());
  CHECK(wanted({host.costs_of(2), costs_to_numa_node(table.all(), 1, {})}).empty());
  CHECK(wanted({host.costs_of(2), NicCosts{UINT64_MAX}}).empty());
}

TEST_CASE("a list of NICs is read back, and a malformed one keeps its indices") {
  std::vector<ListedNic> sent(max_nics, {"fabric", {LinkKind::other, UINT32_MAX, 1600}});
  sent.front() = {"rdma", {LinkKind::roce, 7, 400}};
  std::string text;
  append_nic_items(text, sent);
  // The rest of the terms takes about 200 bytes.
  CHECK(text.size() < ControlMessage::max_text - 300);
  std::vector<ListedNic> read;
  for (const std::string_view item : split_list(text)) take_nic_item(item.substr(feature::nics.size()), read);
  std::string again;
  append_nic_items(again, read);
  CHECK(again == text);
  take_nic_item("rdma/1.1.1", read);
  CHECK(read.size() == max_nics);

  read.clear();
  take_nic_item("rdma//x.-1/2.5.100.9", read);
  REQUIRE(read.size() == 3);
  CHECK(read[2].link.subnet == 5);
  CHECK(nic_pair_in(word_of({0, 2}), read, sent) == NicPair{2, 0});
  for (const std::uint64_t bad : {word_of({0, 3}), word_of({32, 2}), word_of({1, 2}), std::uint64_t{1} << 16})
    CHECK_FALSE(nic_pair_in(bad, read, sent));
}

TEST_CASE("the drawing nests devices below their switches") {
  MadeUpHost host;
  build_dgx2(host);
  const NicTable table = host.table();
  PciDrawing drawing{2};
  drawing.add(table.all()[1]);
  drawing.add(host.gpu(2), "GPU 2");
  drawing.add(host.gpu(0), "GPU 0");
  drawing.add({}, "rxe0");
  CHECK(drawing.lines() == std::vector<std::string>{
                               "NUMA node 0",
                               "`- host bridge 0000:2b",
                               "   `- switch 0000:2c:00.0",
                               "      |- switch 0000:32:00.0",
                               "      |  `- GPU 0 at 0000:34:00.0",
                               "      `- switch 0000:37:00.0",
                               "         |- GPU 2 at 0000:39:00.0",
                               "         `- mlx5_1 at 0000:3a:00.0: rdma on InfiniBand, 100 Gbit/s",
                               "NUMA node 1",
                               "no PCI place",
                               "`- rxe0",
                           });
  CHECK(describe_gpu_route(table.all().last(1), host.gpu(0), {}) ==
        "staged through host memory, since the nearest NIC, mlx5_6, is on another NUMA node");
}

}  // namespace
}  // namespace test::topology
