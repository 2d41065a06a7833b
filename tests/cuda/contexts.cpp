// Each buffer is used in its own context, whatever the thread, and the caller's is left as it was.
#include <future>

#include "cuda/harness/backends.hpp"
#include "cuda/harness/cases.hpp"

namespace test {
namespace {

TEST_CASE("memory is allocated on one thread, used on a fresh one and freed on a third") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    hr::AnyNode node = chosen.node();
    hr::Buffer source = node.allocate(2 * large, gpu);
    hr::Buffer destination = node.allocate(2 * large, gpu);
    EXPECT(current_context() == nullptr);
    std::async(std::launch::async, [&] {
      Link link{chosen};
      pass(link, source, destination, 1);
      pass(link, source.slice(0, small), destination.slice(0, small), 2);
      EXPECT(current_context() == nullptr);
    }).get();
    std::async(std::launch::async, [&] {
      destroy(source);
      EXPECT(current_context() == nullptr);
    }).get();
  });
}

TEST_CASE("no context appears on another GPU", "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    Link link{chosen};
    hr::Buffer device = link.tx_node.allocate(large, hr::Memory::cuda(1));
    hr::Buffer pinned = link.rx_node.allocate(large, hr::Memory::pinned);
    pass(link, device, pinned, 1);
    pass(link, pinned, device, 2);
    pass(link, device.slice(0, small), pinned.slice(0, small), 3);
    EXPECT(counters().contexts == 0b10);
  });
}

TEST_CASE("one channel serves two GPUs, in one message too, and restores the caller's context",
          "[stand-in]") {
  const Backend chosen = each_backend();
  check_with_driver([&] {
    const InContext callers{0};
    CUcontext before = current_context();
    Link link{chosen};
    for (const std::size_t size : {small, 5 * large}) {
      hr::Buffer first = link.tx_node.allocate(size, gpu);
      hr::Buffer second = link.tx_node.allocate(size, hr::Memory::cuda(1));
      pass(link, first, second, 1);
      pass(link, second, first, 2);

      fill(second, 3);
      hr::Buffer to_first = link.rx_node.allocate(size, gpu);
      hr::Buffer to_second = link.rx_node.allocate(size, hr::Memory::cuda(1));
      std::array requests{link.tx.send(tag, {first, second}), link.rx.recv(tag, {to_second, to_first})};
      EXPECT_CODE(link.finish_all(requests), success);
      EXPECT(matches(to_second, 2) && matches(to_first, 3));
    }
    destroy(link.tx);
    EXPECT(current_context() == before);
  });
}

}  // namespace
}  // namespace test
