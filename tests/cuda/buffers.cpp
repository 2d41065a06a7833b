// Device memory: allocated, leased and adopted.
#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

std::size_t distance(const void* from, const void* to) {
  return reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
}

TEST_CASE("a device buffer is zeroed, says where it is, and gives the CPU no bytes") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    for (const std::size_t size : {std::size_t{1}, small + 1, 3 * large + 1}) {
      hr::Buffer buffer = node.allocate(size, gpu);
      EXPECT(buffer.size() == size && all_zero(buffer));
      EXPECT(buffer.memory() == gpu && buffer.memory().cuda_device() == 0);
      EXPECT(buffer.slice(1).memory() == gpu);
      EXPECT(distance(buffer.device_data(), buffer.slice(size - 1).device_data()) == size - 1);
      EXPECT_CODE(thrown_by([&] { return buffer.bytes(); }).code, hr::Errc::wrong_memory);
      EXPECT_CODE(thrown_by([&] { return buffer.slice(0, 1).bytes(); }).code, hr::Errc::wrong_memory);
    }
    EXPECT(node.allocate(0, gpu).size() == 0);
    EXPECT(node.allocate(small).device_data() == nullptr);
    EXPECT(!hr::Memory::pinned.cuda_device() && gpu != hr::Memory::cuda(1));
  });
}

TEST_CASE("device memory is freed with its last lease, and a channel leaves nothing behind", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    const auto use_and_drop = [&] {
      Link link{chosen};
      hr::Pool pool{link.rx_node.allocate(4 * large, gpu)};
      hr::Request send = link.tx.send(tag, filled(link.tx_node, large, 1, gpu));
      hr::Buffer lease = link.finish(link.rx.recv(tag, pool)).buffer;
      EXPECT_OK(link.finish(send));
      return lease;
    };
    hr::Buffer lease = use_and_drop();
    EXPECT(counters().allocations == 1 && matches(lease, 1));
    destroy(lease);
    EXPECT(counters().allocations == 0 && counters().registered_bytes == 0);

    const stand_in::Counters before = counters();
    use_and_drop();
    EXPECT(counters().streams == before.streams && counters().events == before.events);
  });
}

TEST_CASE("an unaligned slice of another allocator's memory is used, and nothing beside it") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    constexpr std::size_t margin = 777;
    Link link{chosen};
    for (const std::size_t size : {std::size_t{3}, 2 * large + 1}) {
      const DeviceMemory block{size + 2 * margin};
      hr::Buffer whole = link.rx_node.adopt(block.span(), gpu);
      zero(whole);
      hr::Buffer part = link.rx_node.adopt(block.span().subspan(margin, size), gpu);
      EXPECT(part.device_data() == block.span().data() + margin && part.size() == size);
      Bytes host(size);
      pass(link, part, host, 1);
      pass(link, host, part, 2);
      destroy(part);
      EXPECT(matches(whole.slice(margin, size), 2));
      EXPECT(all_zero(whole.slice(0, margin)) && all_zero(whole.slice(margin + size)));
    }
  });
}

TEST_CASE("adopt refuses what is not that device's memory") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    const auto refusal = [&](std::span<std::byte> memory) {
      return thrown_by([&] { return node.adopt(memory, gpu); }).code;
    };
    const DeviceMemory block{2 * large};
    Bytes host(small);
    hr::Buffer pinned = node.allocate(small, hr::Memory::pinned);
    EXPECT_CODE(refusal(host), hr::Errc::wrong_memory);
    EXPECT_CODE(refusal(pinned.bytes()), hr::Errc::wrong_memory);
    EXPECT_CODE(refusal({block.span().data() + 1, 2 * large}), hr::Errc::wrong_memory);
    EXPECT_CODE(thrown_by([&] { return node.adopt(block.span()); }).code, hr::Errc::wrong_memory);
    EXPECT_CODE(refusal(block.span()), success);
    EXPECT_CODE(refusal({}), success);
  });
}

TEST_CASE("adopt refuses another device's memory", "[stand-in]") {
  check_with_driver([] {
    hr::AnyNode node = tcp_backend().node();
    const DeviceMemory block{large};
    EXPECT_CODE(thrown_by([&] { return node.adopt(block.span(), hr::Memory::cuda(1)); }).code,
                hr::Errc::wrong_memory);
  });
}

TEST_CASE("a tensor that spans growable segments is adopted whole", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    control().abilities.growable_segments = true;
    Link link{chosen};
    const DeviceMemory block{3 * stand_in::segment_size};
    hr::Buffer tensor = link.rx_node.adopt(block.span().subspan(512, 2 * stand_in::segment_size), gpu);
    Bytes host(tensor.size());
    pass(link, host, tensor, 1);
    pass(link, tensor, host, 2);
  });
}

TEST_CASE("a list may mix host and device memory, and the ends may cut it differently") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    Link link{chosen};
    for (const std::size_t part : {std::size_t{96}, 5 * kib, large + 8}) {
      const hr::Buffer device = filled(link.tx_node, 4 * part, 1, gpu);
      const hr::Buffer pinned = filled(link.tx_node, 4 * part, 1, hr::Memory::pinned);
      const Bytes raw = pattern(4 * part, 1);
      hr::Request send =
          link.tx.send(tag, {device.slice(0, part), pinned.slice(part, part), device.slice(0, 0),
                             device.slice(2 * part, part), std::span{raw}.last(part)});
      hr::Buffer on_gpu = link.rx_node.allocate(4 * part, gpu);
      Bytes on_host(4 * part);
      const std::size_t first = part / 3;
      const std::size_t second = 2 * part + 7;
      EXPECT_OK(
          link.finish(link.rx.recv(tag, {std::span{on_host}.first(first), on_gpu.slice(first, second - first),
                                         std::span{on_host}.subspan(second, 1), on_gpu.slice(second + 1)})));
      EXPECT(all_zero(on_gpu.slice(0, first)) && all_zero(on_gpu.slice(second, 1)));
      device_access.download(on_gpu, first, std::span{on_host}.subspan(first, second - first));
      device_access.download(on_gpu, second + 1, std::span{on_host}.subspan(second + 1));
      EXPECT(on_host == raw);
      EXPECT_OK(link.finish(send));
    }
  });
}

}  // namespace
}  // namespace test
