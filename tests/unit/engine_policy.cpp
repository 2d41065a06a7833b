// How an engine cuts transfers, wakes its callers, finds its peer's threads, and places its own.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <headrace/engine/impl/cut.hpp>
#include <headrace/engine/impl/features.hpp>
#include <headrace/engine/impl/placement.hpp>
#include <headrace/engine/impl/wake_batch.hpp>

#include "support/catch.hpp"
#include "support/link.hpp"

namespace test {
namespace {

// Stands in for /sys.
class FakeSysfs {
 public:
  FakeSysfs() {
    add("class/net/eth0/device", "2-3,6");
    add("class/infiniband/mlx5_0/device", "8-15");
    add("pci", "1");
    std::filesystem::create_directories(root_ / "pci/virtio0");
    std::filesystem::create_directories(root_ / "class/net/ens3");
    std::filesystem::create_directory_symlink(root_ / "pci/virtio0", root_ / "class/net/ens3/device");
    std::filesystem::create_directories(root_ / "class/net/lo");
  }
  FakeSysfs(const FakeSysfs&) = delete;
  FakeSysfs& operator=(const FakeSysfs&) = delete;

  ~FakeSysfs() {
    std::error_code ignored;
    std::filesystem::remove_all(root_, ignored);
  }

  [[nodiscard]] std::vector<hr::detail::Cpus> place(const hr::EngineOptions& options) const {
    return hr::detail::place_threads(options, {0, 1, 3, 5, 6}, root_);
  }

 private:
  void add(const char* folder, const char* cpus) const {
    std::filesystem::create_directories(root_ / folder);
    std::ofstream{root_ / folder / "local_cpulist"} << cpus << '\n';
  }

  std::filesystem::path root_ =
      std::filesystem::temp_directory_path() / ("headrace-sysfs-" + std::to_string(::getpid()));
};

}  // namespace

TEST_CASE("the parts of a transfer cover it once, and none is short") {
  using hr::detail::min_part_size;
  const std::uint64_t size = GENERATE(as<std::uint64_t>{}, 0, 2 * min_part_size - 1, 2 * min_part_size,
                                      7 * min_part_size + 4097, UINT64_MAX);
  for (const unsigned threads : {1U, 2U, 3U, 64U}) {
    const unsigned parts = hr::detail::count_parts(size, threads);
    CHECK(parts <= threads);
    CHECK((parts == threads || size / (parts + 1) < min_part_size));
    std::uint64_t covered = 0;
    for (unsigned index = 0; index < parts; ++index) {
      const hr::detail::PartRange range = hr::detail::part_range(size, parts, index);
      CHECK(range.first_byte == covered);
      CHECK((parts == 1 || range.length >= min_part_size));
      covered += range.length;
    }
    CHECK(covered == size);
  }
}

TEST_CASE("waiters are woken at once, except in a stream of requests") {
  hr::detail::WakeBatch batch;
  hr::detail::Instant now{1s};
  const auto is_due = [&](std::chrono::microseconds later, std::size_t ended, std::size_t running = 1000) {
    now += later;
    return batch.is_due(now, ended, running);
  };
  for (int lone = 0; lone < 20; ++lone) CHECK(is_due(21us, 1));
  for (int early = 0; early < 6; ++early) CHECK(is_due(5us, 1));
  CHECK_FALSE(is_due(5us, 1));

  SECTION("until half have ended") {
    CHECK_FALSE(is_due(5us, 15, 17));
    CHECK(is_due(5us, 16, 16));
  }
  SECTION("until the stream pauses") {
    CHECK_FALSE(is_due(20us, 1));
    CHECK(is_due(1us, 1));
  }
  SECTION("until the first has waited long enough") {
    for (std::size_t ended = 2; ended <= 10; ++ended) CHECK_FALSE(is_due(10us, ended));
    CHECK(is_due(10us, 11));
    CHECK_FALSE(is_due(10us, 1));
  }
}

TEST_CASE("an engine's features are read back, and malformed ones are ignored") {
  using hr::detail::find_feature;
  const std::string text = hr::detail::format_feature("+member=", {3, {UINT64_MAX, 7}});
  const auto found = find_feature("tcp, +resume, " + text + ", +other", "+member=");
  REQUIRE(found);
  CHECK(found->number == 3);
  CHECK(found->secret == hr::detail::Secret{UINT64_MAX, 7});
  for (const char* const bad :
       {"", "+member=", "+member=1:2", "+member=-1:2:3", "+member=1::3", "+member=1:2:3:4"})
    CHECK_FALSE(find_feature(bad, "+member="));
}

TEST_CASE("an engine's threads are placed by number, or near a device") {
  using Placed = std::vector<hr::detail::Cpus>;
  const FakeSysfs sysfs;
  CHECK(sysfs.place({.threads = 2}) == Placed(2));
  CHECK(sysfs.place({.threads = 3, .cpus = {5, 1}}) == Placed{{5}, {1}, {5}});
  CHECK(sysfs.place({.threads = 2, .near = "eth0"}) == Placed{{3, 6}, {3, 6}});
  CHECK(sysfs.place({.near = "ens3"}) == Placed(1, {1}));

  const auto refuses = [&](const hr::EngineOptions& options, const char* words) {
    const Thrown thrown = thrown_by([&] { return sysfs.place(options); });
    return thrown.code == hr::Errc::bad_option && contains(thrown.text, words);
  };
  CHECK(refuses({.threads = 65}, "from 1 to 64"));
  CHECK(refuses({.cpus = {-1}}, "CPU -1, and the process may run only on 0,1,3,5,6"));
  CHECK(refuses({.cpus = {0}, .near = "eth0"}, "cannot both be set"));
  CHECK(refuses({.near = "mlx5_0"}, "is near CPUs 8-15"));
  CHECK(refuses({.near = "lo"}, "on no PCI device"));
  CHECK(refuses({.near = "eth9"}, "no network interface"));
  CHECK(refuses({.near = "../net/eth0"}, "no network interface"));
}

}  // namespace test
